"""Determines whether a local process is alive, even where /proc hides other users' processes."""

import math
import os
from enum import Enum, auto

import psutil


class Liveness(Enum):
    """Whether a process is running, stopped by a signal, dead, or impossible to inspect."""

    RUNNING = auto()
    STOPPED = auto()
    DEAD = auto()
    UNKNOWN = auto()  # the process cannot be inspected from here, so its lease decides


def get_liveness(pid: int, started_before: float = math.inf) -> Liveness:
    """Return whether the local process `pid` is running, stopped, dead or impossible to inspect.

    Args:
        started_before: A Unix time by which the process of interest had started. A process that started later
            has merely reused `pid`, so the result is `DEAD`.
    """
    try:
        process = psutil.Process(pid)
        status = process.status()
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) or process.create_time() > started_before:
            return Liveness.DEAD
    except psutil.ZombieProcess:
        return Liveness.DEAD
    except psutil.Error:
        return Liveness.UNKNOWN if _is_pid_in_use(pid) else Liveness.DEAD
    return Liveness.STOPPED if status == psutil.STATUS_STOPPED else Liveness.RUNNING


def _is_pid_in_use(pid: int) -> bool:
    """Return whether a process with the ID `pid` exists, by sending it signal 0.

    `psutil.pid_exists` is unsuitable because it also consults /proc, which may hide other users' processes.
    """
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
