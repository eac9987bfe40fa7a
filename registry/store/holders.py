"""Holder IDs: strings that name the attempt or process that owns a pin or a temporary file in a store.

A job's processes use the ID of the job's attempt, because the attempt's results are committed only after
those processes exit. Any other process uses an ID made from its machine and its PID.
"""

import os
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from registry.formats.hashing import hash_bytes

HOLDER_PATTERN = re.compile(
    r"attempt-(?P<attempt>\d{1,18})|process-(?P<machine>[0-9a-f]{16})-(?P<pid>\d{1,9})"
)
PARTIAL_NAME_PATTERN = re.compile(rf"\.partial-[0-9a-f]{{32}}(?:-(?P<holder>{HOLDER_PATTERN.pattern}))?")

_attempt_ids: list[int] = []  # a process in a long-lived pool may serve several attempts


@cache
def get_machine_id() -> str:
    """Return a string that identifies this machine, so that PIDs from the same machine can be compared.

    Besides the host name, it includes the boot ID and the PID namespace, because containers may share a host
    name but not their PIDs.
    """
    boot_id_path, namespace_path = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    parts = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these, and a restricted /proc may hide either
        parts.append(boot_id_path.read_text().strip())
    with suppress(OSError):
        parts.append(str(namespace_path.stat().st_ino))
    return " ".join(parts)


def get_process_holder() -> str:
    """Return the string "process-MACHINE-PID", which identifies this process as an owner (holder).

    The string is part of the paths of the pins and temporary files that the process owns in a file store.
    """
    return f"process-{_hash_machine_id()}-{os.getpid()}"


def get_attempt_holder(first_attempt_id: int) -> str:
    """Return the string "attempt-ID", which identifies an attempt as an owner (holder).

    The string is part of the paths of the pins and temporary files that the attempt owns in a file store.

    Args:
        first_attempt_id: The attempt's ID. If several attempts run in one process, this is the first one's
            ID.
    """
    return f"attempt-{first_attempt_id}"


def list_current_holders() -> list[str]:
    """Return the IDs of the owners (holders) of the pins and temporary files that this process creates.

    The owners are the attempts that this process is running. If there are none, the owner is the process
    itself. Attempt ID 0, which `sealbook debug` uses, is skipped because such an attempt saves no results in
    the database.
    """
    return [get_attempt_holder(attempt_id) for attempt_id in _attempt_ids if attempt_id] or [
        get_process_holder()
    ]


def add_attempt_holder(first_attempt_id: int) -> None:
    """Make an attempt an owner of all the pins that this process creates from now on.

    Args:
        first_attempt_id: The attempt's ID. If several attempts run in one process, this is the first one's
            ID.
    """
    _attempt_ids.append(first_attempt_id)


@contextmanager
def use_attempt_holder(first_attempt_id: int) -> Iterator[None]:
    """Make an attempt an owner of the pins that this process creates within the `with` block.

    Args:
        first_attempt_id: The attempt's ID. If several attempts run in one process, this is the first one's
            ID.
    """
    add_attempt_holder(first_attempt_id)
    try:
        yield
    finally:
        _attempt_ids.remove(first_attempt_id)


def generate_partial_file_name() -> str:
    """Return a unique temporary name for a file that is being written.

    The name ends with the ID of the attempt or process that writes the file.
    """
    return f".partial-{uuid.uuid4().hex}-{list_current_holders()[-1]}"


def parse_attempt_id(holder: str) -> int | None:
    """Return the attempt ID in `holder`, the ID of a pin's owner, such as 7 for "attempt-7".

    Return None if the owner is not an attempt.
    """
    match = HOLDER_PATTERN.fullmatch(holder)
    return int(match["attempt"]) if match and match["attempt"] else None


def parse_local_pid(holder: str) -> int | None:
    """Return the PID in `holder`, an owner ID of the form "process-MACHINE-PID".

    Return None if `holder` has another form, or names a process on another machine.
    """
    match = HOLDER_PATTERN.fullmatch(holder)
    return int(match["pid"]) if match and match["machine"] == _hash_machine_id() else None


def is_dead_local_process(holder: str) -> bool:
    """Return whether `holder`, the ID of a pin's or file's owner, names an exited process on this machine."""
    if (pid := parse_local_pid(holder)) is None:
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:  # PermissionError means that another user's process has that ID
        return isinstance(error, ProcessLookupError)
    return False


def _hash_machine_id() -> str:
    return hash_bytes(get_machine_id().encode())[:16]
