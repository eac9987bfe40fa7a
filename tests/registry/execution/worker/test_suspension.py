"""A run that is suspended or blocked for longer than its lease continues, unless another run took its job."""

import os
import signal
import time
from unittest import mock

import pytest

from registry.attempts import lifecycle
from registry.db import ledger
from registry.db.attempts.leases import list_leases
from registry.execution.worker import supervisor
from tests.lab import wait_until
from tests.registry import toy
from tests.registry.execution.worker.test_failures import pause_outside_a_transaction
from tests.registry.hosts.job_gate import Gate, wait_for_exit
from tests.registry.inline import SimulatedCrash, run_jobs_inline

pytestmark = pytest.mark.slow


def list_attempt_statuses(lab):
    return lab.column("SELECT status FROM attempts WHERE study = 'one' ORDER BY attempt_id")


def test_a_run_suspended_past_its_lease_and_timeout_finishes_after_another_study_has_run(lab):
    lab.env["SEALBOOK_LEASE"] = "1"
    gate = Gate(lab.directory)
    protocol = toy.write_one_stage(lab, gate.code + 'job.snapshot()\njob.log({"x": 1})', "timeout = 4")
    other_protocol = toy.write_one_stage(lab, "pass", name="other")
    run = lab.spawn("run", protocol)
    gate.wait_for_blocked_jobs(1)
    pause_outside_a_transaction(lab, run.pid)
    try:
        time.sleep(2 * supervisor.SUSPENSION_SECONDS)
        with run_jobs_inline():
            lab.ok("run", other_protocol)
        assert list_attempt_statuses(lab) == ["lost"]
    finally:
        os.kill(run.pid, signal.SIGCONT)
    wait_until(lambda: list_attempt_statuses(lab) == ["running"] or run.poll() is not None)
    time.sleep(0.5)
    gate.open()
    wait_for_exit(run)
    assert (list_attempt_statuses(lab), lab.column("SELECT value FROM metrics")) == (["done"], [1])


@pytest.fixture
def expired_lease_lab(any_lab):
    """A registry in which this process holds a lease that has just expired."""
    with run_jobs_inline(crash_at=1), pytest.raises(SimulatedCrash):
        any_lab.call("run", toy.write_one_stage(any_lab, "pass"))
    expire_leases(any_lab)
    return any_lab


def expire_leases(lab):
    with lab.client() as client:
        client.execute("UPDATE lease SET expires_at = (SELECT now FROM clock) - 0.01")


def count_live_attempts(lab, requested_job_ids=None):
    with lab.open_registry() as registry, registry.db.write() as connection:
        return len(lifecycle.record_lost_attempts(connection, requested_job_ids))


def renew_first_lease(lab):
    with lab.open_registry() as registry, registry.db.write() as connection:
        return lifecycle.renew_leases(connection, [1])


def test_an_expired_lease_of_a_live_process_is_extended_once(expired_lease_lab):
    assert count_live_attempts(expired_lease_lab) == 1 and list_attempt_statuses(expired_lease_lab) == [
        "running"
    ]
    assert renew_first_lease(expired_lease_lab) == {1}
    expire_leases(expired_lease_lab)
    assert count_live_attempts(expired_lease_lab) == 1
    expire_leases(expired_lease_lab)
    assert count_live_attempts(expired_lease_lab) == 0 and renew_first_lease(expired_lease_lab) == set()


def test_another_hosts_attempt_is_lost_only_once_its_job_is_requested(expired_lease_lab):
    with mock.patch.object(lifecycle, "get_machine_id", return_value="elsewhere"):
        assert count_live_attempts(expired_lease_lab, [2]) == 0 and renew_first_lease(expired_lease_lab) == {
            1
        }
        expire_leases(expired_lease_lab)
        assert (
            count_live_attempts(expired_lease_lab, [1]) == 0 and renew_first_lease(expired_lease_lab) == set()
        )


def test_a_long_commit_does_not_expire_the_leases_of_other_jobs(expired_lease_lab, monkeypatch):
    """On the mocked clock the commit takes 1,000 s, against an estimate of 300 s."""
    with expired_lease_lab.client() as client:
        client.execute("UPDATE lease SET machine = 'elsewhere'")
    renew_first_lease(expired_lease_lab)
    clock, seconds_left_at_commit = mock.Mock(wraps=time, monotonic=mock.Mock(return_value=0)), []

    def get_seconds_left():
        with expired_lease_lab.open_registry() as registry, registry.db.read() as connection:
            return list_leases(connection)[0].seconds_left

    def append_event_slowly(connection, kind, *arguments, append=ledger.append_event):
        if kind == "commit":
            seconds_left_at_commit.append(get_seconds_left())
            clock.monotonic.return_value = 1000
        append(connection, kind, *arguments)

    monkeypatch.setattr(lifecycle, "time", clock)
    monkeypatch.setattr(lifecycle, "_ROWS_PER_SECOND", 1 / 300)
    monkeypatch.setattr(ledger, "append_event", append_event_slowly)
    with run_jobs_inline():
        expired_lease_lab.ok("run", toy.write_one_stage(expired_lease_lab, 'job.log({"x": 1})', name="long"))
    renew_first_lease(expired_lease_lab)
    assert seconds_left_at_commit[0] > 300 and get_seconds_left() > 1300


def test_a_job_that_ends_before_its_timeout_commits_though_its_supervisor_is_blocked(lab):
    lab.ok("budget", "set", "cloud", "--cap", "30", "--hourly", "1", "--allowance", "600")
    gate = Gate(lab.directory)
    body = gate.code + "time.sleep(0.5)\npathlib.Path('ended').touch()"
    run = lab.spawn("run", toy.write_one_stage(lab, body, "timeout = 5"), "--budget", "cloud")
    gate.wait_for_blocked_jobs(1)
    with lab.open_registry() as registry, registry.db.write():  # hold the write lock, as a long commit would
        time.sleep(supervisor.HEARTBEAT_SECONDS)
        gate.open()
        wait_until((lab.directory / "ended").exists)
        time.sleep(4)
    wait_for_exit(run)
    assert list_attempt_statuses(lab) == ["done"]
