import os
import signal

import psutil
import pytest

from registry.execution.devices import discovery
from tests.lab import Lab
from tests.registry import toy
from tests.registry.execution.worker.test_live_output import read_until
from tests.registry.execution.worker.test_metric_recovery import (
    EXPECTED_CURVE,
    LOG_50_POINTS,
    list_attempt_points,
)
from tests.registry.hosts.job_gate import Gate, strip_job_keys, wait_for_exit
from tests.registry.hosts.servers import Cluster, create_fake_gpus, create_fake_torch, reserve_closed_port

CANARY = "canary-7Q"


def list_attempt_statuses(lab):
    return sorted(lab.column("SELECT status FROM attempts"))


def test_two_workers_match_single_host_results_and_no_log_has_the_password(
    remote_lab, cluster, restartable_postgres, single_host_results
):
    restartable_postgres.execute(f"CREATE ROLE canary LOGIN SUPERUSER PASSWORD '{CANARY}'")
    remote_lab.env["SEALBOOK_DB"] = remote_lab.db.replace("sealbook@", f"canary:{CANARY}@")
    workers = cluster.add(count=2, nanny=True)
    gate = Gate(remote_lab.directory)
    gate.write_gated_toy_study(remote_lab)
    process = remote_lab.spawn("run", "toy.toml", "--open", "--scheduler", cluster.address)
    jobs = gate.wait_for_blocked_jobs(2)
    assert len({parent for _, parent in jobs}) == 2

    from distributed import Client

    with Client(cluster.address, set_as_default=False) as client:
        client.dump_cluster_state(str(remote_lab.directory / "state"), exclude=(), format="yaml")
    gate.open()
    output = wait_for_exit(process)

    state = (remote_lab.directory / "state.yaml").read_text()
    assert "toy.train-" in state
    assert CANARY not in "".join([output, state, cluster.scheduler.log, *(w.log for w in workers)])
    assert strip_job_keys(toy.read_deterministic_rows(remote_lab)) == strip_job_keys(single_host_results)
    assert list_attempt_statuses(remote_lab) == ["done"] * 7
    assert not any(psutil.pid_exists(pid) for pid, _ in jobs)
    remote_lab.ok("audit")


@pytest.mark.extended
def test_a_killed_worker_and_a_postgres_restart_lose_and_duplicate_nothing(
    remote_lab, cluster, restartable_postgres, single_host_results
):
    workers = cluster.add(count=2)
    gate = Gate(remote_lab.directory)
    gate.write_gated_toy_study(remote_lab)
    remote_lab.ok("budget", "set", "cloud", "--cap", "30", "--hourly", "20")  # $1 for each try of 180 s
    process = remote_lab.spawn(
        "run", "toy.toml", "--open", "--budget", "cloud", "--scheduler", cluster.address
    )
    gate.wait_for_blocked_jobs(2)
    workers[0].kill()
    restartable_postgres.stop()
    gate.open()
    restartable_postgres.start()
    wait_for_exit(process)

    assert strip_job_keys(toy.read_deterministic_rows(remote_lab)) == strip_job_keys(single_host_results)
    assert list_attempt_statuses(remote_lab) == ["done"] * 7 + ["lost"]
    assert remote_lab.column("SELECT reserved FROM spend") == [8]
    remote_lab.ok("audit")


def test_interrupted_jobs_are_dispatched_again_and_ctrl_c_is_recorded_immediately(lab, cluster):
    first, second = cluster.add(count=2)
    gate = Gate(lab.directory)
    study = toy.write_one_stage(lab, gate.code, "grid = { seed = [1, 2, 3] }")
    process = lab.spawn("run", study, "--scheduler", cluster.address, "--max-jobs", "1")
    ((job, _),) = gate.wait_for_blocked_jobs(1)
    os.kill(job, signal.SIGKILL)
    ((_, worker),) = (pair for pair in gate.wait_for_blocked_jobs(2) if pair[0] != job)
    {first.process.pid: first, second.process.pid: second}[worker].process.terminate()
    gate.wait_for_blocked_jobs(3)
    process.send_signal(signal.SIGINT)
    wait_for_exit(process, 130)

    assert len(list_attempt_statuses(lab)) == 3
    assert lab.column("SELECT status FROM attempts ORDER BY attempt_id")[::2] == ["interrupted"] * 2
    assert lab.column("SELECT status FROM jobs") == ["pending"] * 3


def test_gpu_jobs_go_to_gpu_workers_one_per_gpu(lab, cluster, tmp_path):
    cluster.add(threads=4)
    (worker,) = cluster.add("--resources", "GPU=2", threads=4, env=create_fake_gpus(tmp_path / "bin", 2))
    gate = Gate(lab.directory)
    study = toy.write_one_stage(
        lab, gate.code + "job.policy('device', {'is': job.device})", "grid = { seed = [1, 2, 3, 4] }"
    )
    process = lab.spawn("run", study, "--scheduler", cluster.address)
    gate.wait_for_blocked_jobs(2)
    running_attempts = lab.sql("SELECT device, hardware FROM attempts ORDER BY device")
    gate.open()
    wait_for_exit(process)

    assert [tuple(row.values()) for row in running_attempts] == [
        ("cuda:0", "Fake H000"),
        ("cuda:1", "Fake H100"),
    ]
    assert [parent for _, parent in gate.wait_for_blocked_jobs(4)] == [worker.process.pid] * 4
    assert set(lab.column("SELECT spec ->> 'is' FROM policies")) == {"cuda:0", "cuda:1"}

    lab.ok("run", study, "--set", "work.seed=[5]", "--scheduler", cluster.address, "--device", "cpu")
    assert lab.column("SELECT device FROM jobs WHERE study = 'one'") == ["cpu"]


def test_the_guard_and_the_runs_thread_count_hold_on_a_cluster(lab, cluster):
    cluster.add(threads=2, env={"OMP_NUM_THREADS": "1"})  # as Dask's nanny sets it
    lab.ok("budget", "set", "cloud", "--cap", "2", "--hourly", "20")
    body = "job.log({'threads': int(os.environ['MKL_NUM_THREADS'])})"
    study = toy.write_one_stage(lab, body, "grid = { seed = [1, 2, 3, 4] }\ntimeout = 180")
    result = lab.call("run", study, "--budget", "cloud", "--threads", "2", "--scheduler", cluster.address)
    assert result.code == 3 and "$2.00 reserved of its $2.00 guard" in result.err
    assert list_attempt_statuses(lab) == ["done"] * 2
    assert lab.column("SELECT value FROM metrics") == [min(2, discovery.count_available_cores())] * 2


@pytest.mark.parametrize(
    ("variable", "reason"),
    [("SEALBOOK_STORE", "does not belong to this registry"), ("SEALBOOK_DB", "does not hold the registry")],
)
def test_a_worker_with_another_store_or_database_is_refused_by_name(lab, cluster, tmp_path, variable, reason):
    other = Lab(tmp_path / "other")
    other.ok("budget", "set", "cloud", "--cap", "2", "--hourly", "20")
    (worker,) = cluster.add(env={variable: str(other.store if variable == "SEALBOOK_STORE" else other.db)})
    result = lab.call("run", toy.write_one_stage(lab, "pass"), "--scheduler", cluster.address)
    assert result.code == 3 and reason in result.err and worker.directory.name in result.err
    assert list_attempt_statuses(lab) == []


def test_a_worker_without_the_installed_source_is_refused(lab, cluster, tmp_path):
    for host, number in (("here", 1), ("there", 2)):
        lab.write(f"{host}/shipped.py", f"def work(job):\n    job.log({{'x': {number}}})\n")
    lab.write("s.toml", 'name = "s"\n[[stage]]\nname = "work"\nrun = "shipped:work"\n')
    cluster.add(env={"PYTHONPATH": str(tmp_path / "there")})
    lab.env["PYTHONPATH"] = str(tmp_path / "here")
    assert "shipped.py differs on this host" in wait_for_exit(
        lab.spawn("run", "s.toml", "--scheduler", cluster.address), 3
    )
    assert list_attempt_statuses(lab) == []


@pytest.mark.extended
def test_a_worker_whose_torch_cannot_use_its_gpu_refuses_before_any_job_fails(lab, cluster, tmp_path):
    broken_env = create_fake_gpus(tmp_path / "bin", 1) | create_fake_torch(
        tmp_path / "site", {"GPU-00aa": "no kernel image"}
    )
    cluster.add("--resources", "GPU=1", env=broken_env)
    command = ["run", toy.write_one_stage(lab, "import torch"), "--scheduler", cluster.address]
    output = wait_for_exit(lab.spawn(*command), 3)
    assert "no kernel image" in output and "--device cpu" in output
    assert list_attempt_statuses(lab) == []
    wait_for_exit(lab.spawn(*command, "--device", "cpu"))


def test_a_run_waits_for_workers_and_reports_a_lost_scheduler(lab, scheduler, tmp_path):
    lab.env["DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"] = "1s"
    with Cluster(tmp_path / "dask") as cluster:
        process = lab.spawn(
            "run", toy.write_one_stage(lab, "pass"), "--scheduler", cluster.address, "--device", "cuda"
        )
        assert any("waiting for a worker with --resources GPU" in line for line in process.stdout)
    output = wait_for_exit(process, 1)
    assert "lost the Dask scheduler" in output and "Traceback" not in output


def test_bad_cluster_options_are_refused_before_any_write(lab, scheduler, monkeypatch):
    monkeypatch.setattr("registry.execution.scheduler.cluster.CONNECT_SECONDS", 0.2)
    study = toy.write_one_stage(lab, "pass")
    with reserve_closed_port() as bound_socket:
        unreachable_address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        assert (
            "Cannot reach a Dask scheduler" in lab.call("run", study, "--scheduler", unreachable_address).err
        )
        lab.ok("plan", study, "--scheduler", unreachable_address)
    assert lab.call("run", study, "--scheduler", scheduler.address, "--device", "cuda:1").code == 2
    assert lab.call("run", study, "--scheduler", "").code == 2
    assert not (lab.directory / ".sealbook").exists()


@pytest.mark.extended
def test_a_remote_jobs_log_can_be_followed_and_its_metrics_survive_a_failure(remote_lab, cluster):
    cluster.add(count=1)
    gate = Gate(remote_lab.directory)
    crash = 'job.log({"loss": float("nan")}, step=0)\nprint("last")\nraise ValueError'
    protocol = toy.write_one_stage(remote_lab, LOG_50_POINTS + 'print("first")' + gate.code + crash)
    process = remote_lab.spawn("run", protocol, "--scheduler", cluster.address)
    gate.wait_for_blocked_jobs(1)
    follower = remote_lab.spawn("logs", 1, "--follow")
    try:
        initial_output = read_until(follower, "first")
    finally:
        gate.open()
    assert "running\nfirst\nlast\nAttempt 1 ended: failed\n" in initial_output + wait_for_exit(follower)
    wait_for_exit(process, 1)
    assert list_attempt_points(remote_lab) == [*EXPECTED_CURVE, (0, None, "nan")]
