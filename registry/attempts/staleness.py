"""Detects stale jobs: finished jobs that read a project file whose content has since changed."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from registry.attempts.writers import FileWriterIndex
from registry.db.attempts.traces import ReadSet, TracedRead, get_read_sets_of_finished_jobs, list_file_reads
from registry.formats.project_files import summarize_change
from registry.handle import Registry
from registry.model.project import DEPENDENCY_READ_KINDS, Project, ReadKind
from registry.project.boundary import ProjectBoundary
from registry.project.hash_cache import FileHashCache

if TYPE_CHECKING:  # a runtime import would load pydantic into every fork server
    from registry.model.protocol import Stage


class StalenessChecker:
    """Detects finished jobs that are stale, because a project file that they read has since changed.

    Only jobs that had finished when the checker was created are considered. Jobs of one stage that read the
    same files share one cached comparison.
    """

    def __init__(self, registry: Registry, project: Project) -> None:
        self._registry, self._boundary = registry, ProjectBoundary(project)
        self._read_sets = registry.db.read_with_retry(get_read_sets_of_finished_jobs)
        self._changes: dict[tuple[str, ReadSet], Mapping[str, Any] | None] = {}

    def __call__(self, stage: "Stage", job_key: str) -> Mapping[str, Any] | None:
        """Return a summary of the project files that changed after a finished job read them.

        The summary becomes part of the key (the identifying hash) of the job that replaces the stale job.

        Args:
            stage: The job's stage, which declares input files and patterns of files to ignore.
            job_key: The key of the finished job.

        Returns:
            The summary, or None if no file changed or no such job had finished.
        """
        job_reads = self._read_sets.get(job_key)
        if job_reads is None or not (job_reads.read_set or stage.files):
            return None
        if (stage.name, job_reads) not in self._changes:
            changed = self._registry.db.read_with_retry(
                lambda connection: self._find_changed_files(connection, stage, job_reads)
            )
            self._changes[stage.name, job_reads] = summarize_change(changed) if changed else None
        change_record = self._changes[stage.name, job_reads]
        return change_record and {**change_record, "of": job_key}

    def _find_changed_files(
        self, connection: Connection, stage: "Stage", job_reads: ReadSet
    ) -> dict[str, str | None]:
        """Return the project files that have changed since a finished job read them.

        Args:
            stage: The job's stage, which declares input files and patterns of files to ignore.
            job_reads: Identifies the set of files that the job read.

        Returns:
            A map from each changed file's path to its new hash, or to None if the file was removed.
        """
        read_set, root = job_reads.read_set, job_reads.root
        boundary, ignored = self._boundary, self._boundary.compile_ignore_patterns(stage.ignore)
        reads = {read.path: read for read in (list_file_reads(connection, read_set) if read_set else ())}
        for name in map(boundary.to_recorded_name, boundary.list_declared_files(stage.files)):
            reads.setdefault(name, TracedRead(name, "absent", ReadKind.DECLARED, None))
        with FileHashCache() as hashes:
            differing = [
                (read, *current_state)
                for read in reads.values()
                if read.how in DEPENDENCY_READ_KINDS and not ignored.match(read.path)
                if (current_state := locate_and_hash_file(boundary, hashes, read.path, root))[1]
                != read.sha256
            ]
        writers = FileWriterIndex(connection, (read.path for read, _, _ in differing))
        changed: dict[str, str | None] = {}
        for read, path, digest in differing:
            if edited_hash := digest and writers.get_user_edit_hash(read.path, digest):
                if edited_hash != read.sha256:
                    changed[read.path] = edited_hash
            elif _is_external_file_change(read, path, digest, writers):
                changed[read.path] = digest
        return changed


def locate_and_hash_file(
    boundary: ProjectBoundary, hashes: FileHashCache, name: str, recorded_root: str | None
) -> tuple[str, str | None]:
    """Return the current path and hash of the project file `name`. The hash is None if it is missing.

    Args:
        boundary: Resolves `name` against the current project root.
        recorded_root: The project root at the time when the file was read. The file is looked up there if it
            is missing under the current root.
    """
    path = boundary.to_absolute_path(name)
    if (digest := hashes.get_hash(path)) is None and recorded_root and recorded_root != boundary.project.root:
        # The project was moved without this file, or `git init` has changed its root.
        path = os.path.normpath(os.path.join(recorded_root, name))
        digest = hashes.get_hash(path)
    return path, digest


def _is_external_file_change(
    read: TracedRead, path: str, digest: str | None, writers: FileWriterIndex
) -> bool:
    if digest is None:
        # Data, and a file outside the root, may just be absent from this host.
        return (
            read.how is not ReadKind.DATA
            and not read.path.startswith("../")
            and not writers.has_any_write(read.path)
        )
    return writers.find_writer(read.path, digest, os.path.getmtime(path), read.how) is None
