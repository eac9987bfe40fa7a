"""Comparing the project files that a finished job read and wrote with their current contents."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.attempts import staleness
from registry.db.attempts.traces import get_attempt_traces, list_attempt_writes, list_file_reads
from registry.model.project import FileTrace, OpenedFile, Project, ReadKind
from registry.project.boundary import ProjectBoundary, is_source_or_config
from registry.project.hash_cache import FileHashCache


@dataclass(frozen=True)
class RecordedFiles:
    """The project files that one attempt read and wrote, with their hashes at the time."""

    # The project root at the time, or None for a job of release 0.1.0, which recorded no files.
    root: str | None
    hashes: dict[str, str]  # by file name, as are the next two
    read_kinds: dict[str, ReadKind]
    writes: dict[str, str | None]

    @classmethod
    def from_attempt(cls, connection: Connection, attempt_id: int) -> "RecordedFiles":
        """Load the recorded reads and writes of `attempt_id`."""
        row = get_attempt_traces(connection, [attempt_id]).get(attempt_id)
        reads = list_file_reads(connection, row.read_set) if row and row.read_set else []
        return cls(
            row.root if row else None,
            {read.path: read.sha256 for read in reads},
            {read.path: read.how for read in reads},
            {
                write.path: write.sha256
                for write in list_attempt_writes(connection, [attempt_id])
                if write.path
            },
        )

    def list_names(self, *read_kinds: ReadKind) -> list[str]:
        """Return the names of the files that the attempt depended on in one of the ways in `read_kinds`.

        For example, `ReadKind.READ` selects the files that it read, and `ReadKind.DECLARED` those that its
        stage's `files` setting lists.
        """
        return [name for name, read_kind in self.read_kinds.items() if read_kind in read_kinds]

    def find_changed_files(self, project: Project, stored_source: Mapping[str, str]) -> dict[str, str]:
        """Return the files in `project` that have been modified or deleted since the job read them.

        Files that the job also wrote are treated as logs and ignored, unless they are source code or
        configuration.

        Args:
            stored_source: The hashes, by path, of source files that a rerun takes from the file store instead
                of from the project. These files are ignored too.

        Returns:
            The status "changed" or "gone" for each file, by name.
        """
        read = set(self.hashes).difference(self.list_names(ReadKind.INHERITED, ReadKind.REMOVED))
        stored_files = {(path.rpartition("/")[2], digest) for path, digest in stored_source.items()}
        names = [name for name in read if (name.rpartition("/")[2], self.hashes[name]) not in stored_files]
        return {
            name: "changed" if digest else "gone"
            for name, digest in self._hash_current_files(project, names).items()
            if not (self._has_recorded_hash(name, digest) or self._is_log_file(name))
        }

    def find_unexpected_reads(self, trace: FileTrace) -> dict[str, str]:
        """Return the files that a rerun read but the original attempt did not, or whose contents differed.

        Files that the rerun created, and log files that it wrote to, are ignored.

        Args:
            trace: The record of the files that the rerun accessed.

        Returns:
            The status "changed" or "read for the first time" for each file, by name.
        """
        return {
            opened.name: "changed" if opened.name in self.hashes else "read for the first time"
            for opened in trace.reads
            if not (
                self._has_recorded_hash(opened.name, opened.sha256) or self._is_rerun_output(opened, trace)
            )
        }

    def list_overwritten_files(self, project: Project) -> list[str]:
        """Return the files that a rerun would overwrite, and that have changed since the job wrote them."""
        current_hashes = self._hash_current_files(project, self.writes)
        return [name for name, digest in current_hashes.items() if digest and digest != self.writes[name]]

    def _has_recorded_hash(self, name: str, digest: str | None) -> bool:
        return bool(digest) and digest in (self.hashes.get(name), self.writes.get(name))

    def _is_log_file(self, name: str) -> bool:
        return name in self.writes and not is_source_or_config(name)

    def _is_rerun_output(self, opened: OpenedFile, trace: FileTrace) -> bool:
        """Return whether a file that a rerun read is its own output: a log, or a file that it created.

        Args:
            opened: The file that the rerun read.
            trace: The record of the rerun's file accesses, which gives its start time.
        """
        return opened.rewritten and (self._is_log_file(opened.name) or opened.modified >= trace.start_time)

    def _hash_current_files(self, project: Project, names: Collection[str]) -> dict[str, str | None]:
        boundary = ProjectBoundary(project)
        with FileHashCache() as hashes:
            return {
                name: staleness.locate_and_hash_file(boundary, hashes, name, self.root)[1]
                for name in sorted(names)
            }
