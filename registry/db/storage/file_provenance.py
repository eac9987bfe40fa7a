"""Queries for the original paths of stored files, and for the jobs and versions that depend on them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sqlalchemy import Connection, select, union

from registry.db.engine import bulk
from registry.db.queries import build_id_filter
from registry.db.schema import (
    attempt,
    job,
    job_input,
    member,
    read_file,
    reading,
    recalled_opening,
    saved_file,
    source_file,
    split,
    trace,
    version,
    written_file,
)
from registry.db.studies.jobs import select_job_ids


@dataclass(frozen=True)
class RecordedFile:
    """The path of a file in the user's project, with a content hash that was recorded for the file."""

    sha256: str
    path: str


def list_version_source_files(connection: Connection, version_id: int) -> list[RecordedFile]:
    """Return the source files of the stages and the data loader of study version `version_id`.

    Each path is relative to the directory from which the code is imported.
    """
    source_hashes = union(
        select(job.c.source_sha256).where(job.c.id.in_(select_job_ids([version_id]))),
        select(version.c.loader_sha256).where(version.c.id == version_id),
    )
    query = select(source_file.c.sha256, source_file.c.path).where(
        source_file.c.source_sha256.in_(source_hashes)
    )
    return [RecordedFile(*row) for row in connection.execute(query.distinct().order_by(source_file.c.path))]


def iter_traced_files(connection: Connection, version_id: int) -> Iterator[RecordedFile]:
    """Yield the files that attempts at jobs of `version_id` read or wrote, relative to the project root."""
    attempts = select(attempt.c.id).where(attempt.c.job_id.in_(select_job_ids([version_id])))
    read_sets = select(trace.c.read_set).where(trace.c.attempt_id.in_(attempts))
    query = union(
        select(read_file.c.sha256, read_file.c.path).where(read_file.c.read_set.in_(read_sets)),
        select(written_file.c.sha256, written_file.c.path).where(written_file.c.attempt_id.in_(attempts)),
    )
    return (RecordedFile(digest, path) for digest, path in connection.execute(query) if digest and path)


def iter_saved_files(connection: Connection, version_id: int) -> Iterator[RecordedFile]:
    """Yield the hash and path of each file stored with `job.file` by a job of study version `version_id`.

    For a file that was stored as part of a directory, the path is prefixed with the name of that output, as a
    guess at the file's original path.
    """
    columns = saved_file.c
    query = select(columns.sha256, columns.name, columns.path, columns.in_folder).where(
        columns.job_id.in_(select_job_ids([version_id]))
    )
    for digest, name, path, in_directory in bulk.stream_rows(connection, query):
        yield RecordedFile(digest, f"{name}/{path}" if in_directory else path)


def get_splits_by_digest_file(connection: Connection) -> dict[str, str]:
    """Return the content hash of each data split, keyed by the hash of the split's digest file.

    A digest file is a stored file that lists a hash for each example in a split.
    """
    queries = (select(table.c.digests_sha256, table.c.sha256) for table in (split, recalled_opening))
    return {digests: split_hash for digests, split_hash in connection.execute(union(*queries))}  # noqa: C416


def find_jobs_that_read_split(connection: Connection, sha256: str) -> set[int]:
    """Return the IDs of the finished jobs that read the split whose data has the hash `sha256`."""
    query = (
        select(reading.c.job_id)
        .join(member, member.c.job_id == reading.c.job_id)
        .join(split, (split.c.version_id == member.c.version_id) & (split.c.name == reading.c.name))
        .where(split.c.sha256 == sha256, reading.c.input_id.is_(None))
    )
    return set(connection.scalars(query))


def list_jobs_with_descendants(connection: Connection, job_ids: Collection[int]) -> list[int]:
    """Return the sorted IDs of the jobs `job_ids` and of all jobs that depend on them, directly or not."""
    descendants = select(job.c.id).where(build_id_filter(job.c.id, job_ids)).cte("reached", recursive=True)
    descendants = descendants.union(
        select(job_input.c.job_id).join(descendants, descendants.c.id == job_input.c.input_id)
    )
    return sorted(connection.scalars(select(descendants.c.id)))


def find_versions_containing_jobs(connection: Connection, job_ids: Collection[int]) -> set[int]:
    """Return the IDs of the study versions that include any of the jobs `job_ids`."""
    return set(
        connection.scalars(
            select(member.c.version_id).distinct().where(build_id_filter(member.c.job_id, job_ids))
        )
    )
