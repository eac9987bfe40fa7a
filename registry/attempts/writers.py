"""Determines which recorded attempt, if any, wrote a project file's current content."""

import socket
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from sqlalchemy import Connection

from registry.db.attempts.traces import (
    AttemptPeriod,
    AttemptWrite,
    get_attempt_traces,
    iter_path_writes,
    list_attempt_time_ranges,
    list_file_reads,
)
from registry.formats.project_files import hash_file_name
from registry.model.project import DEPENDENCY_READ_KINDS, ReadKind
from registry.project.boundary import is_source_or_config
from registry.project.tracing import CLOCK_TOLERANCE_SECONDS, NATIVE_WRITE_SUFFIXES


class FileWriterIndex:
    """An index of the attempts' recorded writes to a given set of project files."""

    def __init__(self, connection: Connection, names: Iterable[str]) -> None:
        """Load the recorded writes to the files `names`. No other file can be queried."""
        self._connection = connection
        by_key = {hash_file_name(name): name for name in names}
        self._writes: dict[str, list[AttemptWrite]] = defaultdict(list)
        for write in iter_path_writes(connection, by_key):
            self._writes[by_key[write.path_key]].append(write)

    def has_any_write(self, name: str) -> bool:
        """Return whether any attempt wrote the file `name`."""
        return name in self._writes

    def has_matching_write(self, name: str, sha256: str) -> bool:
        """Return whether an attempt wrote the file `name` with the hash `sha256`, or with an unknown hash."""
        return any(write.sha256 in (sha256, None) for write in self._writes.get(name, ()))

    def find_writer(self, name: str, sha256: str, modified_time: float, read_kind: ReadKind) -> int | None:
        """Return the ID of the attempt that wrote, or may have written, the file `name`, or None.

        Writes by native libraries are not recorded. So if no recorded write has the hash `sha256`, a file
        with a suffix that such libraries write, such as ".arrow" or ".bin", is attributed to the attempt that
        was running at `modified_time`.

        Args:
            sha256: The hash of the file's content.
            modified_time: The file's modification time.
            read_kind: How the file was read. A file that a stage declares as an input is never attributed to
                an attempt just because that attempt was running at `modified_time`.
        """
        writes = self._writes.get(name, ())
        if exact := [write.attempt_id for write in writes if write.sha256 == sha256]:
            return max(exact)
        if name.endswith(NATIVE_WRITE_SUFFIXES) and read_kind is not ReadKind.DECLARED:
            for period in reversed(self._attempt_time_ranges):
                if period.began - CLOCK_TOLERANCE_SECONDS <= modified_time <= period.ended:
                    return period.attempt_id
        unhashed = [write.attempt_id for write in writes if write.sha256 is None]
        if unhashed and is_source_or_config(name):  # a person may have edited it since
            unhashed = [
                attempt_id
                for attempt_id, row in get_attempt_traces(self._connection, unhashed).items()
                if modified_time <= row.ended
            ]
        return max(unhashed, default=None)

    def get_user_edit_hash(self, name: str, sha256: str) -> str | None:
        """Return the hash that the source or config file `name` had before an attempt rewrote it.

        That earlier content is what the user last saved.

        Args:
            sha256: The hash of the content that the attempt wrote.

        Returns:
            The earlier hash, or None if no attempt both read the file and wrote that content, or if `name` is
            not a source or config file.
        """
        exact = [write.attempt_id for write in self._writes.get(name, ()) if write.sha256 == sha256]
        if exact and is_source_or_config(name):
            (row,) = get_attempt_traces(self._connection, [max(exact)]).values()
            reads = (
                list_file_reads(self._connection, row.read_set, DEPENDENCY_READ_KINDS) if row.read_set else []
            )
            return next((read.sha256 for read in reads if read.path == name), None)
        return None

    @cached_property
    def _attempt_time_ranges(self) -> list[AttemptPeriod]:
        return list_attempt_time_ranges(self._connection, socket.gethostname())
