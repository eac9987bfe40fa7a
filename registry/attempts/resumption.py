"""Finds, validates and removes the snapshots from which an attempt can resume."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from registry.attempts import staleness
from registry.db import schema
from registry.db.attempts.events import find_start_event, list_attempt_states
from registry.handle import Registry
from registry.model.project import TraceSettings
from registry.model.states import FINISHED_STATUSES, Status
from registry.project.boundary import ProjectBoundary
from registry.project.hash_cache import FileHashCache
from registry.project.inherited_reads import InheritedRead
from registry.store import resume_snapshots

ROW_MEMBERS = ("own-rows", "child-rows")  # the members of a snapshot that hold lines of `job.spool`


@dataclass(frozen=True)
class SnapshotSlot:
    """The location in the file store where one attempt saves a snapshot from which its job can resume.

    Attributes:
        attempt_id: The ID of the attempt.
        status: The status of the attempt.
        name: The snapshot's name in the file store.
    """

    attempt_id: int
    status: Status
    name: str


@dataclass(frozen=True)
class SnapshotProvenance:
    """The held-out splits and project files that an attempt had read when it saved a resume snapshot.

    An attempt that resumes from the snapshot counts as having read them too. The field names are stored in
    snapshots, and must not change.
    """

    exposed: bool
    splits: list[str]  # the held-out splits that were read
    root: str
    reads: list[InheritedRead]

    @classmethod
    def from_facts(cls, facts: dict[str, Any]) -> "SnapshotProvenance":
        """Build an instance from `facts`, the JSON object that a resume snapshot stores for it."""
        return cls(
            facts["exposed"],
            facts["splits"],
            facts["root"],
            list(map(InheritedRead.from_dict, facts["reads"])),
        )

    def compare_reads_with_project(self, tracking: TraceSettings) -> tuple[list[InheritedRead], list[str]]:
        """Compare the files that were read before the snapshot with the project's current files.

        Args:
            tracking: The project directory, and the stage's patterns of declared and ignored files.

        Returns:
            The recorded reads of the unchanged files, with this host's names and modification times, and the
            sorted names of the files that changed or are newly declared.
        """
        boundary = ProjectBoundary(tracking.project)
        ignored = boundary.compile_ignore_patterns(tracking.ignore)
        reads, changed = [], []
        with FileHashCache() as hashes:
            for read in (read for read in self.reads if not ignored.match(read.opened.name)):
                path, current_hash = staleness.locate_and_hash_file(
                    boundary, hashes, read.opened.name, self.root
                )
                if not (
                    read.is_probable_log_or_cache or (current_hash and read.is_file_unchanged(current_hash))
                ):
                    changed.append(read.opened.name)
                elif read.opened.rewritten:
                    reads.append(read)
                else:  # the local modification time identifies which local attempt wrote the file
                    local_file = replace(
                        read.opened, name=boundary.to_recorded_name(path), modified=Path(path).stat().st_mtime
                    )
                    reads.append(replace(read, opened=local_file))
            known_names = {read.opened.name for read in reads} | set(changed)
            changed += [
                name
                for path in boundary.list_declared_files(tracking.files)
                if (name := boundary.to_recorded_name(path)) not in known_names
                and not ignored.match(name)
                and hashes.get_hash(path)
            ]
        return reads, sorted(changed)


def list_snapshot_slots(registry: Registry, job_id: int) -> list[SnapshotSlot]:
    """Return the name under which each attempt of `job_id` saves its resume snapshot, oldest first.

    An attempt is included even if it never saved a snapshot.
    """
    registry_id = registry.id

    def query_slots(connection: Connection) -> list[SnapshotSlot]:
        return [
            SnapshotSlot(
                attempt.attempt_id,
                attempt.status,
                resume_snapshots.build_snapshot_name(registry_id, attempt.attempt_id, start.sha256),
            )
            for attempt in list_attempt_states(connection, [job_id])
            if (start := find_start_event(connection, attempt.attempt_id))
        ]

    return registry.db.read_with_retry(query_slots)


def list_referenced_files(reader: resume_snapshots.SnapshotReader) -> set[str]:
    """Return the hashes of the stored files that a resume snapshot refers to.

    A resume snapshot is an attempt's saved state, from which its job can continue. It includes the job's
    output rows, which refer to files by hash and may not have been committed to the database yet.

    Args:
        reader: Reads the snapshot.
    """
    columns = [stored.column for stored in schema.STORED_COLUMNS]
    return {
        row[column.name]
        for table, rows in _read_added_rows(reader)
        for column in columns
        if column.table.name == table
        for row in rows
    }


def pin_referenced_files(registry: Registry, reader: resume_snapshots.SnapshotReader) -> None:
    """Pin the stored files that a resume snapshot refers to, so that they are not garbage collected.

    A resume snapshot is an attempt's saved state, from which a later attempt can continue the job.

    Args:
        reader: Reads the snapshot.

    Raises:
        CheckError: A file is missing, so the output rows in the snapshot must not be committed.
    """
    for digest in sorted(list_referenced_files(reader)):
        registry.store.pins.pin_file(digest)
        registry.store.get_size(digest)


def _read_added_rows(reader: resume_snapshots.SnapshotReader) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for member in ROW_MEMBERS:
        for line in reader.read_lines(member):
            if b'"add"' in line and line.endswith(b"\n"):  # most lines are metrics, which need no parsing
                _, action, arguments = json.loads(line)
                if action == "add":
                    yield arguments[0], arguments[1]


def remove_snapshots(registry: Registry, snapshot_slots: Iterable[SnapshotSlot]) -> None:
    """Delete the resume snapshots in `snapshot_slots` from the store."""
    for slot in snapshot_slots:
        registry.store.remove_snapshot(slot.name)


def remove_snapshots_if_finished(registry: Registry, job_id: int) -> None:
    """Delete all the resume snapshots of `job_id` if one of its attempts has finished."""
    snapshot_slots = list_snapshot_slots(registry, job_id)
    if any(slot.status in FINISHED_STATUSES for slot in snapshot_slots):
        remove_snapshots(registry, snapshot_slots)
