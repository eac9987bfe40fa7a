"""Jobs that fail, are stopped, stall or run out of disk, with real worker processes."""

import errno
import os
import signal

import psutil
import pytest

from registry.db import schema
from registry.db.engine import bulk
from tests.lab import wait_until
from tests.registry import toy
from tests.registry.inline import run_jobs_inline

# Logs a point, writes its PID to the file "pid", and blocks until the file "go" exists.
BLOCKING_BODY = """
    job.log({"loss": 1.0}, step=0)
    job.progress(0.5)
    pathlib.Path("pid.partial").write_text(str(os.getpid()))
    pathlib.Path("pid.partial").rename("pid")
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    job.log({"loss": 0.5}, step=1)
    """


def start_blocking_job(lab):
    lab.ok("budget", "set", "cloud", "--cap", "30", "--hourly", "1", "--allowance", "600")
    process = lab.spawn("run", toy.write_one_stage(lab, BLOCKING_BODY, "timeout = 3000"), "--budget", "cloud")
    wait_until((lab.directory / "pid").exists)
    return process, int((lab.directory / "pid").read_text())


def list_attempt_statuses(lab):
    return lab.column("SELECT status FROM attempts ORDER BY attempt_id")


def has_process_exited(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def assert_resumes_without_duplicates(lab, first_status):
    lab.write("go", "")
    with run_jobs_inline():
        lab.ok("run", "one")
    assert list_attempt_statuses(lab) == [first_status, "done"]
    assert lab.column("SELECT value FROM metrics ORDER BY step") == [1.0, 0.5]
    assert lab.column("SELECT reserved FROM spend") == [2]


def pause_outside_a_transaction(lab, pid):
    with lab.open_registry() as registry, registry.db.write():
        os.kill(pid, signal.SIGSTOP)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_run_is_recorded_at_once(lab, signal_number):
    process, worker_pid = start_blocking_job(lab)
    # metrics are visible while the job runs
    wait_until(lambda: lab.column("SELECT value FROM metrics") == [1.0])
    assert "50%" in lab.ok("status")
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[0]
    assert (process.returncode, list_attempt_statuses(lab), has_process_exited(worker_pid)) == (
        128 + signal_number,
        ["interrupted"],
        True,
    )
    assert lab.sql("SELECT * FROM metrics") == []
    assert_resumes_without_duplicates(lab, "interrupted")


def test_killing_a_run_ends_its_worker_and_is_detected_before_the_lease_expires(lab):
    lab.env["SEALBOOK_LEASE"] = "3600"
    process, worker_pid = start_blocking_job(lab)
    process.kill()
    process.communicate()
    wait_until(lambda: has_process_exited(worker_pid))
    assert "lost" in lab.ok("status")
    assert_resumes_without_duplicates(lab, "lost")


def test_a_killed_worker_leaves_its_job_to_be_resumed(lab):
    process, worker_pid = start_blocking_job(lab)
    os.kill(worker_pid, signal.SIGKILL)
    assert "SIGKILL" in process.communicate()[0]
    assert process.returncode == 1
    assert_resumes_without_duplicates(lab, "interrupted")


def test_a_run_paused_past_its_lease_cannot_commit_a_job_that_another_run_finished(any_lab):
    any_lab.env["SEALBOOK_LEASE"] = "2"
    process, worker_pid = start_blocking_job(any_lab)
    pause_outside_a_transaction(any_lab, process.pid)
    os.kill(worker_pid, signal.SIGSTOP)
    try:
        wait_until(lambda: list_attempt_statuses(any_lab) == ["lost"])
        assert any_lab.column("SELECT status FROM jobs") == ["pending"]
        any_lab.env["SEALBOOK_LEASE"] = "60"
        assert_resumes_without_duplicates(any_lab, "lost")
    finally:
        os.kill(worker_pid, signal.SIGCONT)
        process.send_signal(signal.SIGCONT)
        process.communicate()
    assert any_lab.column("SELECT count(*) FROM metric") == [2]
    any_lab.ok("audit")


def test_an_attempt_with_an_expired_lease_commits_if_no_other_run_took_its_job(lab):
    process, _ = start_blocking_job(lab)
    with lab.client() as client:
        client.execute("UPDATE lease SET expires_at = 0")
    lab.write("go", "")
    process.communicate()
    assert (process.returncode, list_attempt_statuses(lab)) == (0, ["done"])
    assert lab.column("SELECT count(*) FROM metric") == [2]


@pytest.mark.usefixtures("inline_jobs")
def test_a_failed_job_shows_the_users_traceback_and_other_jobs_continue(lab):
    toy.write_study(lab).edit(
        "train.py",
        "    validation =",
        '    1 / (job.params["seed"] != 2 or os.path.exists("ok"))\n    validation =',
    )
    lab.edit("train.py", "import numpy", "import os, numpy")
    result = lab.call("run", "toy.toml", "--open")
    assert result.code == 1
    assert f'File "{lab.directory}/train.py", line 6, in train\n    1 / (job.params' in result.err
    assert result.err.count("ZeroDivisionError") == 1
    assert "registry/execution" not in result.err
    assert "2 run, 2 failed or interrupted, 1 waiting on those" in result.out
    assert lab.sql("SELECT frozen_at, opened_at FROM studies") == [{"frozen_at": None, "opened_at": None}]
    assert "ZeroDivisionError" in lab.ok("status", "toy")

    lab.write("ok", "")
    assert lab.call("run", "toy").code == 1
    assert len(list_attempt_statuses(lab)) == 4
    lab.ok("run", "toy", "--retry", "--open")
    assert lab.column("SELECT attempts FROM jobs WHERE stage = 'train' ORDER BY seed") == [1, 1, 2, 2]


def test_a_job_that_crashes_or_exits_its_process_does_not_fail_other_jobs(lab):
    body = """
        import ctypes, sys
        [ctypes.string_at, os._exit, sys.exit, print][job.params["seed"]](0)
        """
    assert lab.call("run", toy.write_one_stage(lab, body, "grid.seed = [0, 1, 2, 3]")).code == 1
    assert lab.column("SELECT status FROM jobs ORDER BY seed") == ["failed", "failed", "failed", "done"]


def test_a_stage_may_fork_data_loading_workers(lab):
    body = """
        import torch
        x = torch.as_tensor(job.split("train")["y"])
        loader = torch.utils.data.DataLoader(x, batch_size=10, num_workers=2, multiprocessing_context="fork")
        for epoch in range(2):
            job.log({"batches": sum(1 for _ in loader)}, step=epoch)
        if child := os.fork():  # and a child that carelessly returns through the stage
            os.waitpid(child, 0)
            job.log({"batches": 0}, step=2)
        """
    lab.ok("run", toy.write_one_stage(lab, body, data=True))
    assert lab.column("SELECT value FROM metrics ORDER BY step") == [6, 6, 0]
    assert list_attempt_statuses(lab) == ["done"]


def test_a_timed_job_has_exclusive_use_of_the_device(lab):
    body = """
        began = time.monotonic()
        time.sleep(0.2)
        job.log({"began": began, "ended": time.monotonic()})
        """
    untimed_stage = '[[stage]]\nname = "others"\nrun = "one.py:work"\ngrid.seed = [3, 4, 5]'
    lab.ok(
        "run",
        toy.write_one_stage(lab, body, "grid.seed = [1, 2]\ntimed = true", more=untimed_stage),
        "--max-jobs",
        3,
    )
    spans = lab.sql("SELECT seed, min(value) AS a, max(value) AS b FROM metrics GROUP BY seed ORDER BY seed")
    for timed_span in spans[:2]:
        assert [
            span["seed"] for span in spans if span["a"] < timed_span["b"] and timed_span["a"] < span["b"]
        ] == [timed_span["seed"]]


def test_a_disk_that_fills_during_a_checkpoint_leaves_no_partial_file(lab):
    body = """
        import resource
        if not pathlib.Path("room").exists():  # writing past this size fails halfway, as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, resource.RLIM_INFINITY))
        job.checkpoint("final", {"w": np.ones(1_000_000)})
        """
    result = lab.call("run", toy.write_one_stage(lab, body))
    assert (result.code, "cannot write to the store" in result.err) == (1, True)
    assert [path for path in lab.store.rglob("*") if path.stat().st_size > 100_000] == []
    assert lab.sql("SELECT * FROM checkpoints") == []
    lab.write("room", "")
    with run_jobs_inline():
        lab.ok("run", "one")
    assert list_attempt_statuses(lab) == ["interrupted", "done"]


def test_enospc_while_syncing_an_artifact_leaves_no_file(sqlite_study, monkeypatch):
    def list_stored_files():
        return {path for path in sqlite_study.store.rglob("*") if path.is_file()} - {
            *sqlite_study.store.glob("heads/*/*")
        }

    def raise_enospc(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sqlite_study.ok("run", "toy.toml")
    files_before = list_stored_files()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_enospc)
        assert "No space left" in sqlite_study.call("run", "toy", "--open").err
    assert list_stored_files() == files_before
    sqlite_study.ok("run", "toy")


def test_a_database_that_fills_during_a_commit_rolls_it_back(any_lab, inline_jobs, monkeypatch):
    def insert_until_disk_full(connection, table, columns):
        if table is not schema.metric:
            return original_insert(connection, table, columns)
        original_insert(connection, table, [column[:2500] for column in columns])
        if any_lab.is_postgres:
            connection.exec_driver_sql("DO $$BEGIN RAISE disk_full USING MESSAGE = 'the disk is full'; END$$")
        try:
            # limits the database to its current size
            connection.exec_driver_sql("PRAGMA max_page_count = 1")
            return original_insert(connection, table, [column[2500:] for column in columns])
        finally:
            connection.exec_driver_sql("PRAGMA max_page_count = 1000000")

    original_insert = bulk.insert_columns
    protocol = toy.write_one_stage(any_lab, 'for step in range(5000): job.log({"loss": step}, step)')
    with monkeypatch.context() as patch:
        patch.setattr(bulk, "insert_columns", insert_until_disk_full)
        result = any_lab.call("run", protocol)
    assert (result.code, "disk is full" in result.err) == (1, True)
    assert any_lab.column("SELECT count(*) FROM metric") == [0]
    any_lab.ok("run", protocol)
    assert any_lab.column("SELECT count(*) FROM metrics") == [5000]
