"""Converts the record of the files that an attempt read and wrote (its trace) to database rows.

Each read is linked to the earlier attempt, if any, that wrote the file. Small source files are also copied to
the file store.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection

from registry import limits
from registry.attempts import staleness
from registry.attempts.writers import FileWriterIndex
from registry.db.attempts import traces
from registry.db.attempts.attempt_history import list_ended_attempts
from registry.db.attempts.traces import FileWritten, NewTrace, TracedRead, TraceRow
from registry.formats.hashing import hash_bytes, to_canonical_json
from registry.formats.project_files import (
    UNKNOWN_HASH,
    hash_file_name,
    hash_read_set,
    read_content_for_hashing,
)
from registry.handle import Registry
from registry.model.project import DEPENDENCY_READ_KINDS, FileTrace, OpenedFile, ReadKind
from registry.project import git
from registry.project.boundary import ProjectBoundary, is_source_or_config
from registry.project.hash_cache import FileHashCache
from registry.project.private_files import find_private_files
from registry.project.tracing import CLOCK_TOLERANCE_SECONDS
from registry.redaction.scanner import SecretScanner
from registry.store.volume import StoreError


def prepare_trace_rows(
    registry: Registry,
    trace: FileTrace,
    job_ids: Collection[int],
    scanner: SecretScanner,
    *,
    exposed: bool,
    splits: Collection[str],
    commits: bool,
) -> NewTrace:
    """Return the database rows for `trace`, the record of the files that an attempt read and wrote.

    Small source and text files that the attempt read are also copied to the file store. Call this on the
    attempt's host, outside the database's write lock.

    Args:
        job_ids: The jobs that the attempt ran.
        scanner: Detects secrets, so that no file name or content that holds one is stored.
        exposed: Whether the attempt had access to held-out data. If so, and `commits` is false, the names of
            the files that it wrote are omitted.
        splits: The held-out splits that the attempt read.
        commits: Whether the attempt's outputs are going to be committed to the database.
    """
    tracking, hide_names = trace.tracking, exposed and not commits
    trace = _drop_secret_names(trace, scanner)
    reads: list[TracedRead] = []
    stored_hashes: set[str] = set()
    if trace.reads:
        boundary = ProjectBoundary(tracking.project)
        reads = registry.db.read_with_retry(
            lambda connection: _link_reads_to_writer_attempts(connection, boundary, trace, job_ids)
        )
        stored_hashes = _store_read_files(registry, boundary, reads, scanner)
    if tracking.sealed and commits:
        removed = registry.db.read_with_retry(
            lambda connection: _find_removed_configs(connection, trace, job_ids)
        )
        reads = sorted(
            [*reads, *(TracedRead(name, UNKNOWN_HASH, ReadKind.REMOVED, None) for name in removed)]
        )
    row = TraceRow(
        root=tracking.project.root,
        git_commit=tracking.git_commit,
        git_dirty=tracking.git_dirty,
        began=trace.start_time,
        ended=trace.end_time,
        read_set=hash_read_set(reads) if reads else None,
        exposed=exposed,
        splits=to_canonical_json(sorted(set(splits))),
    )
    writes = [
        FileWritten(hash_file_name(name), None if hide_names else name, digest)
        for name, digest in trace.writes.items()
    ]
    return NewTrace(row, reads, writes, stored_hashes)


def _drop_secret_names(trace: FileTrace, scanner: SecretScanner) -> FileTrace:
    """Return `trace` without the files whose names contain a secret.

    For example, a download cache may name a file after a URL that includes a token.
    """
    if not scanner.find_secrets("\n".join([*(opened.name for opened in trace.reads), *trace.writes])):
        return trace
    reads = [opened for opened in trace.reads if not scanner.find_secrets(opened.name)]
    writes = {name: digest for name, digest in trace.writes.items() if not scanner.find_secrets(name)}
    return replace(trace, reads=reads, writes=writes)


def _link_reads_to_writer_attempts(
    connection: Connection, boundary: ProjectBoundary, trace: FileTrace, job_ids: Collection[int]
) -> list[TracedRead]:
    """Return the files that an attempt read, each linked to the earlier attempt, if any, that wrote it.

    If a file was written by an earlier attempt, the result also includes that attempt's own input files,
    marked as inherited.

    Args:
        boundary: Resolves file names within the project directory.
        trace: The record of the files that the attempt read and wrote.
        job_ids: The jobs that the attempt ran.
    """
    writers = FileWriterIndex(connection, (opened.name for opened in trace.reads))
    direct_reads: dict[str, TracedRead] = {}
    reads_by_writer: dict[int, list[OpenedFile]] = {}
    for opened in trace.reads:
        writer = writers.find_writer(opened.name, opened.sha256, opened.modified, opened.how)
        if writer is not None and not _is_read_before_write(connection, opened, writer, job_ids):
            reads_by_writer.setdefault(writer, []).append(opened)
        elif not _is_scratch_file(opened, trace):
            direct_reads[opened.name] = TracedRead(opened.name, opened.sha256, opened.how, None)

    inherited: dict[str, TracedRead] = {}
    ignored = boundary.compile_ignore_patterns(trace.tracking.ignore)
    for writer, row in traces.get_attempt_traces(connection, reads_by_writer).items():
        # An inherited file gets its current hash. With an older one, the job would be stale at once.
        sources = [
            pair
            for pair in _list_existing_dependencies(connection, boundary, row)
            if not ignored.match(pair[0].path)
        ]
        inherited |= {
            read.path: TracedRead(read.path, current_hash, ReadKind.INHERITED, None)
            for read, current_hash in sources
        }
        is_outdated = any(read.sha256 != current_hash for read, current_hash in sources)
        configs = {read.path: read.sha256 for read, _ in sources if is_source_or_config(read.path)}
        for opened in reads_by_writer[writer]:
            # A config that was written back is inherited, so that an edit makes this job stale too.
            if not trace.tracking.sealed and (edited_hash := configs.get(opened.name)):
                direct_reads[opened.name] = TracedRead(opened.name, edited_hash, ReadKind.INHERITED, None)
            else:
                read_kind = ReadKind.OUTDATED if is_outdated and not opened.rewritten else ReadKind.WRITTEN
                direct_reads[opened.name] = TracedRead(opened.name, opened.sha256, read_kind, writer)
    return sorted((inherited | direct_reads).values())


def _is_read_before_write(
    connection: Connection, opened: OpenedFile, writer: int, job_ids: Collection[int]
) -> bool:
    """Return whether a recorded read of a source or config file predates an attempt's write to that file.

    This happens when an attempt resumes from an earlier attempt's snapshot, and so inherits the reads that
    the earlier attempt made before it rewrote the file.

    Args:
        opened: The record of the read. The result is False for any other type of file.
        writer: The ID of the attempt that wrote the file.
        job_ids: The jobs of the current attempt. The result is False unless `writer` ran one of them.
    """
    if not (opened.rewritten and is_source_or_config(opened.name)):
        return False
    is_earlier_attempt = any(attempt.id == writer for attempt in list_ended_attempts(connection, job_ids))
    return (
        is_earlier_attempt
        and opened.modified
        < traces.get_attempt_traces(connection, [writer])[writer].began - CLOCK_TOLERANCE_SECONDS
    )


def _is_scratch_file(opened: OpenedFile, trace: FileTrace) -> bool:
    """Return whether `opened` is a file that a job both read and rewrote, such as a log or a cache.

    The result is False for a source or config file that existed before the job's attempt started.

    Args:
        trace: The record of the attempt's file accesses, which holds its start time.
    """
    existed_before = opened.modified < trace.start_time
    return opened.rewritten and not (existed_before and is_source_or_config(opened.name))


def _list_existing_dependencies(
    connection: Connection, boundary: ProjectBoundary, row: TraceRow
) -> list[tuple[TracedRead, str]]:
    """Return a (recorded read, current hash) pair for each input file of an attempt that still exists.

    For a source or config file that an attempt rewrote, the hash is that of the content before the rewrite.

    Args:
        boundary: Resolves file names within the project directory.
        row: The database row that summarizes the attempt's file accesses.
    """
    reads = traces.list_file_reads(connection, row.read_set, DEPENDENCY_READ_KINDS) if row.read_set else []
    with FileHashCache() as hashes:
        current_hashes = [
            (read, staleness.locate_and_hash_file(boundary, hashes, read.path, row.root)[1]) for read in reads
        ]
    writers = FileWriterIndex(
        connection, (read.path for read, current_hash in current_hashes if current_hash != read.sha256)
    )
    return [
        (read, writers.get_user_edit_hash(read.path, current_hash) or current_hash)
        for read, current_hash in current_hashes
        if current_hash
    ]


def _find_removed_configs(connection: Connection, trace: FileTrace, job_ids: Collection[int]) -> set[str]:
    """Return the source and config files that earlier attempts of `job_ids` read and that no longer exist.

    Files that the current attempt read, according to `trace`, are excluded.
    """
    earlier = traces.get_attempt_traces(
        connection, [attempt.id for attempt in list_ended_attempts(connection, job_ids)]
    )
    boundary = ProjectBoundary(trace.tracking.project)
    ignored = boundary.compile_ignore_patterns(trace.tracking.ignore)
    with FileHashCache() as hashes:
        missing = {
            read.path
            for row in earlier.values()
            for read in (
                traces.list_file_reads(connection, row.read_set, [ReadKind.READ]) if row.read_set else ()
            )
            if is_source_or_config(read.path)
            and not (read.path.startswith("../") or ignored.match(read.path))
            if staleness.locate_and_hash_file(boundary, hashes, read.path, row.root)[1] is None
        }
    return missing - {opened.name for opened in trace.reads}


def _store_read_files(
    registry: Registry, boundary: ProjectBoundary, reads: list[TracedRead], scanner: SecretScanner
) -> set[str]:
    """Copy the small text files that an attempt read to the file store, and return the copies' hashes.

    Only Python source, and files that git tracks or the stage declares, are copied. A Python module that git
    ignores or that is named like a credentials file is skipped unless git tracks it, and so is any file that
    holds a secret, because the store is permanent and is shared with reviewers. A file that is not copied is
    recorded only by its hash.

    Args:
        boundary: Resolves file names within the project directory.
        reads: The files that the attempt read. Nothing is copied if the same set is already recorded.
        scanner: Detects secrets in a file's content.
    """
    if registry.db.read_with_retry(lambda connection: traces.has_read_set(connection, hash_read_set(reads))):
        return set()
    tracked = git.list_tracked_files(Path(boundary.project.root))
    candidates = [
        read
        for read in sorted(reads, key=lambda read: not read.path.endswith(".py"))
        if read.how is ReadKind.DECLARED
        or (read.how is ReadKind.READ and (read.path.endswith(".py") or read.path in tracked))
    ]
    paths = {
        Path(boundary.to_absolute_path(read.path)): read for read in candidates[: limits.MAX_FILE_COPIES]
    }
    modules = [path for path, read in paths.items() if path.suffix == ".py" and read.path not in tracked]
    private = find_private_files(modules, Path(boundary.project.folder))
    stored_hashes = set()
    for path, read in paths.items():
        with suppress(OSError, UnicodeDecodeError, StoreError):  # the record needs only the hash
            if path not in private and path.stat().st_size <= (
                limits.MAX_SOURCE_BYTES if path.suffix == ".py" else limits.MAX_FILE_COPY_BYTES
            ):
                content = read_content_for_hashing(str(path))
                is_text = "\0" not in content.decode()
                if hash_bytes(content) == read.sha256 and is_text and not scanner.find_secrets(content):
                    stored_hashes.add(registry.store.put(content))
    return stored_hashes
