"""Where /proc hides another user's process, its lease decides whether its attempt is lost."""

import os
import subprocess
from unittest import mock

import psutil
import pytest

from registry.attempts import lifecycle
from registry.attempts.liveness import Liveness, get_liveness
from registry.execution.worker import descendants
from registry.store import holders
from tests.registry import toy
from tests.registry.inline import SimulatedCrash, run_jobs_inline


@pytest.fixture(params=[psutil.AccessDenied, psutil.NoSuchProcess], ids=["hidepid=1", "hidepid=2"])
def hidden_process(request, monkeypatch):
    """This process looks like another user's."""
    monkeypatch.setattr(psutil, "Process", mock.Mock(side_effect=request.param(os.getpid())))
    monkeypatch.setattr(os, "kill", mock.Mock(side_effect=PermissionError))


@pytest.fixture
def leased_lab(lab):
    with run_jobs_inline(crash_at=1), pytest.raises(SimulatedCrash):
        lab.call("run", toy.write_one_stage(lab, "pass"))
    set_seconds_left(lab, 600)
    return lab


def set_seconds_left(lab, seconds):
    with lab.client() as client:
        client.execute("UPDATE lease SET expires_at = (SELECT now FROM clock) + ?", [seconds])


def record_losses_and_get_status(lab):
    with lab.open_registry() as registry, registry.db.write() as connection:
        lifecycle.record_lost_attempts(connection)
    return lab.column("SELECT status FROM attempts")


def test_a_hidden_holder_keeps_its_attempt_until_its_lease_expires(leased_lab, hidden_process):
    assert record_losses_and_get_status(leased_lab) == ["running"]
    leased_lab.ok("status", "one")
    set_seconds_left(leased_lab, -1)
    assert record_losses_and_get_status(leased_lab) == ["lost"]


def test_gc_keeps_the_files_of_a_hidden_holder(leased_lab, hidden_process):
    with leased_lab.open_registry() as registry:
        registry.store.put(b"pinned by a process")
        with holders.use_attempt_holder(1):
            registry.store.put(b"pinned by an attempt")
    assert "Kept 2 files" in leased_lab.ok("gc")
    assert leased_lab.column("SELECT status FROM attempts") == ["running"]


def test_a_process_that_has_exited_or_whose_id_was_reused_is_dead():
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert get_liveness(process.pid) is Liveness.DEAD
    assert get_liveness(process.pid) is Liveness.DEAD
    assert get_liveness(os.getpid()) is Liveness.RUNNING
    assert get_liveness(os.getpid(), started_before=0) is Liveness.DEAD


def test_child_processes_are_listed_when_another_process_cannot_be_inspected(monkeypatch):
    open_binary = psutil._psplatform.open_binary

    def deny_init(path):
        if path.startswith("/proc/1/"):
            raise PermissionError
        return open_binary(path)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child, monkeypatch.context() as patch:
        patch.setattr(psutil._psplatform, "open_binary", deny_init)
        patch.setattr(os, "waitpid", lambda *_: (0, 0))  # other tests' children are not reaped
        pids = [process.pid for process in descendants._list_children()]
    assert child.pid in pids
