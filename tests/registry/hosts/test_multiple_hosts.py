"""`run` started on several hosts, each simulated by a separate directory and environment."""

import os
import sys
import time
from pathlib import Path

import pytest

from registry.execution.devices import discovery
from tests.lab import Lab, wait_until
from tests.registry import toy
from tests.registry.hosts.job_gate import Gate, strip_job_keys, wait_for_exit
from tests.registry.hosts.servers import create_fake_gpus


@pytest.fixture
def first_host(restartable_postgres, tmp_path):
    return Lab(tmp_path / "first", restartable_postgres.create())


def create_other_host(lab, name):
    """Another host, which knows only the database's address."""
    host = Lab(lab.directory.parent / name, lab.db)
    del host.env["SEALBOOK_STORE"]
    return host


@pytest.mark.parametrize("run_count", [2, pytest.param(4, marks=pytest.mark.extended)])
def test_concurrent_runs_do_each_job_once_with_one_freeze_and_one_opening(
    first_host, single_host_results, run_count
):
    gate = Gate(first_host.directory)
    gate.write_gated_toy_study(first_host)
    runs = [first_host.spawn("run", "toy.toml", "--open", "--max-jobs", "1")]
    gate.wait_for_blocked_jobs(1)
    (first_host.directory / "toy.toml").unlink()  # the other hosts have nothing but the registry
    runs += [
        create_other_host(first_host, f"host{i}").spawn("run", "toy", "--open", "--max-jobs", "1")
        for i in range(1, run_count)
    ]
    assert {parent for _, parent in gate.wait_for_blocked_jobs(run_count)} == {run.pid for run in runs}
    gate.open()
    for run in runs:
        wait_for_exit(run)

    assert first_host.column("SELECT status FROM attempts") == ["done"] * 7
    assert first_host.column("SELECT kind FROM events WHERE kind IN ('freeze', 'open') ORDER BY 1") == [
        "freeze",
        "open",
    ]
    assert strip_job_keys(toy.read_deterministic_rows(first_host)) == strip_job_keys(single_host_results)


def test_every_database_step_survives_a_dropped_connection(first_host, single_host_results, tmp_path):
    toy.write_study(first_host, certified=True)
    first_host.write("site/sitecustomize.py", "from tests.registry.hosts import outages\noutages.install()\n")
    paths = os.pathsep.join([str(first_host.directory / "site"), str(Path(__file__).parents[3])])
    first_host.env |= {"PYTHONPATH": paths, "OUTAGE_LOG": str(tmp_path / "outages")}
    wait_for_exit(first_host.spawn("run", "toy.toml", "--open", "--max-jobs", "1"))

    dropped = (tmp_path / "outages").read_text()
    for step in (
        "begin_creation",
        "register_draft",
        "_start_attempts",
        "_commit_job",
        "certify",
        "freeze_version",
        "open_held_out_splits",
        "run_audit",
    ):
        assert f"'{step}'" in dropped
    assert first_host.sql("SELECT status, reason FROM attempts") == [{"status": "done", "reason": None}] * 10
    assert toy.read_deterministic_rows(first_host)["mask_outcomes"] == single_host_results["mask_outcomes"]
    assert toy.read_deterministic_rows(first_host)["results"] == single_host_results["results"]
    first_host.ok("audit")


def test_an_outage_longer_than_the_lease_loses_no_work(first_host, restartable_postgres):
    gate = Gate(first_host.directory)
    first_host.env["SEALBOOK_LEASE"] = "3"
    process = first_host.spawn("run", toy.write_one_stage(first_host, gate.code + "job.log({'x': 1})"))
    gate.wait_for_blocked_jobs(1)
    restartable_postgres.stop()
    time.sleep(3)
    restartable_postgres.start()
    gate.open()
    wait_for_exit(process)
    assert first_host.column("SELECT status FROM attempts ORDER BY attempt_id") == ["done"]
    assert first_host.column("SELECT value FROM metrics") == [1]


def test_a_host_with_the_wrong_store_is_refused_even_with_nothing_to_do(first_host, inline_jobs, tmp_path):
    toy.write_study(first_host).ok("run", "toy.toml")
    events = first_host.column("SELECT count(*) FROM events")
    second = toy.write_study(Lab(tmp_path / "second", first_host.db))
    result = second.call("run", "toy.toml", "--open")
    assert result.code == 3 and f"the store {second.store} does not belong to this registry" in result.err
    assert first_host.column("SELECT count(*) FROM events") == events


@pytest.fixture
def host_runner(first_host, inline_jobs, monkeypatch):
    """Calls a command as a host of that name, whose installed package logs `number`."""

    def call_as_host(name, number, *command, directory="site", rate=1):
        first_host.write(f"{directory}/shipped.py", f"def work(job):\n    job.log({{'x': {number}}})\n")
        stage = f'[[stage]]\nname = "work"\nrun = "shipped:work"\nparams = {{ rate = {rate} }}\n'
        protocol = first_host.write(f"{directory}/protocols/shipped.toml", f'name = "shipped"\n{stage}')
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: name)
            patch.setattr(
                "registry.protocol.toml_files.find_built_in_protocols", lambda: {"shipped": protocol}
            )
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.syspath_prepend(first_host.directory / directory)
            try:
                return first_host.call(*(command or ["run"]), "shipped")
            finally:
                sys.modules.pop("shipped", None)

    return call_as_host


@pytest.mark.parametrize(
    ("host", "change", "expected_message"),
    [
        ("gpu2", {"number": 2}, "source shipped.py changed"),
        ("gpu1", {"number": 2, "directory": "another"}, "source shipped.py changed"),
        ("gpu2", {"number": 1, "rate": 2}, "rate: 1 -> 2"),
    ],
)
def test_another_release_on_an_idle_study_is_refused_with_the_reason(
    first_host, host_runner, host, change, expected_message
):
    assert host_runner("gpu1", 1).code == 0
    assert host_runner("gpu2", 1).code == 0
    result = host_runner(host, **change)
    assert (
        result.code == 3
        and expected_message in result.err
        and "gpu1:" in result.err
        and "--amend" in result.err
    )
    assert first_host.column("SELECT version FROM studies") == [1]


def test_a_local_edit_an_override_and_an_amendment_each_create_a_version(first_host, host_runner):
    assert host_runner("gpu1", 1).code == 0
    assert host_runner("gpu1", 2).code == 0
    assert "`run` will refuse" in host_runner("gpu2", 1, "plan").out
    assert host_runner("gpu2", 2, "run", "--set", "work.rate=5").code == 0
    assert host_runner("gpu1", 3, "run", "--amend", "the new release").code == 0
    assert first_host.column("SELECT value FROM metrics ORDER BY version") == [1, 2, 2, 3]


def test_all_gpus_are_used_and_watching_shows_them(lab, tmp_path):
    lab.env |= create_fake_gpus(tmp_path / "bin", 3)
    gate = Gate(lab.directory)
    logs = "job.log({'loss': 0.5}, step=1); job.log({'loss': 0.25}, step=2); job.progress(0.4)\n"
    study = toy.write_one_stage(lab, logs + gate.code, "grid = { seed = [1, 2, 3, 4] }\ntimeout = 180")
    lab.ok("budget", "set", "cloud", "--cap", "30", "--hourly", "20")
    run = lab.spawn("run", study, "--budget", "cloud")
    gate.wait_for_blocked_jobs(3)
    wait_until(lambda: lab.column("SELECT count(*) FROM metrics") == [6])
    status_rows = [line.split() for line in lab.ok("status", "one").splitlines()]
    for i in range(3):
        assert [f"cuda:{i}", "Fake", f"H{i}00", "1", "0", "0"] in [line[1:] for line in status_rows]
        assert [f"cuda:{i}", "40%", "loss", "0.25", "@2"] in [line[3:] for line in status_rows]
    assert ["cloud", "$3.00", "-", "$30.00", "$30.00"] in status_rows

    with lab.spawn("status", "--watch") as watcher:
        try:
            assert any("loss 0.25 @2" in line for line in watcher.stdout)
            run.kill()
            wait_for_exit(run, -9)
            assert any("its process died" in line for line in watcher.stdout)
        finally:
            watcher.terminate()
            watcher.communicate()  # closing its pipe first would break its last write
    assert watcher.returncode == 0

    gate.open()
    wait_for_exit(lab.spawn("run", study, "--max-jobs", "1"))
    assert lab.column("SELECT DISTINCT device FROM jobs") == ["cuda:0"]
    assert lab.ok("status").count("its process died") == 3
    assert lab.call("status", "--watch", "--format", "json").code == 2


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("2,0", [2, 0]), ("GPU-11", [1]), ("", []), ("-1", []), ("1,7,2", [1]), ("NoDevFiles", [])],
)
def test_gpus_are_numbered_as_cuda_numbers_them(tmp_path, monkeypatch, visible, expected):
    monkeypatch.setenv("PATH", create_fake_gpus(tmp_path, 3)["PATH"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.name for gpu in discovery.list_gpus.__wrapped__()] == [f"Fake H{i}00" for i in expected]


@pytest.mark.parametrize(
    ("options", "grid_threads", "single_job_threads"),
    [((), 1, 6), (("--max-jobs", "1"), 1, 6), (("--threads", "3"), 3, 3)],
)
def test_thread_count_depends_on_the_stage_and_not_on_max_jobs(
    lab, monkeypatch, options, grid_threads, single_job_threads
):
    monkeypatch.setattr(discovery, "count_job_cores", lambda: 6)
    extra_stage = '[[stage]]\nname = "lone"\nrun = "one.py:work"\nneeds = ["work"]'
    body = "job.log({'threads': int(os.environ['MKL_NUM_THREADS'])})"
    lab.ok("run", toy.write_one_stage(lab, body, "grid = { seed = [1, 2] }", more=extra_stage), *options)
    assert lab.column("SELECT value FROM metrics ORDER BY job_id") == [
        grid_threads,
        grid_threads,
        single_job_threads,
    ]
