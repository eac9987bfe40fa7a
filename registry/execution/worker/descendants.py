"""Killing the processes that a job leaves behind, without leaking their semaphores and shared memory."""

import os
import time
from contextlib import suppress

import psutil

# The trackers of multiprocessing, joblib and torch. Each unlinks what its clients leaked once they are dead,
# and then exits.
_TRACKER_COMMANDS = ("resource_tracker import main", "torch_shm_manager")
_TRACKER_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.005


def kill_descendants(group_id: int) -> None:
    """Kill this process's children and the process group `group_id`, and return once they have exited.

    A resource tracker, such as that of `multiprocessing`, is first given time to free shared memory and exit
    by itself. A process that this user has no permission to kill is left running.
    """
    deadline = time.monotonic() + _TRACKER_TIMEOUT_SECONDS
    unkillable: set[psutil.Process] = set()
    while remaining := {*_list_children(), *_list_group_members(group_id)} - unkillable:
        for process in remaining:
            try:
                if time.monotonic() > deadline or not _is_resource_tracker(process):
                    process.kill()
            except psutil.AccessDenied:
                unkillable.add(process)
            except psutil.NoSuchProcess:
                pass
        time.sleep(_POLL_SECONDS)


def _list_children() -> list[psutil.Process]:
    """Reap the children that have exited, and list the others."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return []
    # `Process.children` raises AccessDenied if /proc lists any process that this user may not inspect.
    children = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).ppid() == os.getpid():
                children.append(process)
    return children


def _list_group_members(group_id: int) -> list[psutil.Process]:
    """Return the live members of the process group `group_id`.

    Where orphaned processes cannot be reparented to this one (outside Linux), only their group identifies
    them.
    """
    try:
        os.killpg(group_id, 0)
    except (ProcessLookupError, PermissionError):
        return []
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if (
                os.getpgid(pid) == group_id
                and (member := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE
            ):
                members.append(member)
    return members


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(marker in argument for argument in process.cmdline() for marker in _TRACKER_COMMANDS)
    return False
