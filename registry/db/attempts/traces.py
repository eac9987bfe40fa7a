"""Queries for file traces: the project files that attempts read and wrote."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection, Table, select

from registry.db.engine import bulk
from registry.db.ledger import Rows, build_row
from registry.db.queries import build_id_filter, fetch_all, has_rows, select_fields
from registry.db.schema import attempt, ending, job, kept_file, read_file, trace, written_file
from registry.model.project import ReadKind

_BATCH_SIZE = 500


@dataclass(frozen=True)
class TraceRow:
    """A row of `trace`: a summary of one attempt's access to the files of the user's project.

    Attributes:
        root: The project's root directory.
        began: The attempt's start time, by its host's clock. `ended` is its end time.
        read_set: The hash that identifies the set of project files that the attempt read, or None if it read
            none.
        exposed: Whether the attempt read held-out data.
    """

    root: str
    git_commit: str | None
    git_dirty: int | None
    began: float
    ended: float
    read_set: str | None
    exposed: bool
    splits: str  # the held-out splits that the attempt read, as JSON


class TracedRead(NamedTuple):
    """A project file that an attempt read.

    This is a named tuple, which is cheaper than a dataclass, because an attempt can read very many files.
    """

    path: str
    sha256: str
    how: ReadKind
    writer_id: int | None  # ID of the attempt that wrote this content


@dataclass(frozen=True)
class FileWritten:
    """A project file that an attempt wrote, as stored in the table `written_file`.

    Attributes:
        path_key: A hash of the file's path, which identifies the file even if `path` is None.
    """

    path_key: str
    # None if a held-out attempt did not commit, since a file name can contain a score.
    path: str | None
    sha256: str | None  # None matches any content


@dataclass(frozen=True)
class AttemptWrite(FileWritten):
    """A `FileWritten`, with the ID of the attempt that wrote the file."""

    attempt_id: int


@dataclass(frozen=True)
class NewTrace:
    """The project files that an attempt read and wrote, ready to be recorded when the attempt ends."""

    row: TraceRow
    reads: Sequence[TracedRead]
    writes: Sequence[FileWritten]
    kept_hashes: Collection[str]  # hashes of the files that were copied to the store


@dataclass(frozen=True)
class ReadSet:
    """A reference to the set of project files that a finished job read.

    Attributes:
        read_set: The hash that identifies the set, or None if the set is empty.
        root: The project's root directory.
    """

    read_set: str | None
    root: str


@dataclass(frozen=True)
class AttemptPeriod:
    """The start and end times of an attempt, by its host's clock."""

    attempt_id: int
    began: float
    ended: float


def build_trace_rows(
    connection: Connection, attempt_id: int, new_trace: NewTrace | None
) -> dict[Table, Rows]:
    """Convert `new_trace`, the file accesses of attempt `attempt_id`, to database rows, keyed by table.

    Two kinds of row are shared between attempts, and are omitted if the database already has them: the list
    of the files that were read, and the hashes of the files that were copied to the file store.
    """
    if new_trace is None:
        return {}
    tables: dict[Table, Rows] = {
        trace: [build_row(new_trace.row, attempt_id=attempt_id)],
        written_file: [build_row(written, attempt_id=attempt_id) for written in new_trace.writes],
        kept_file: [
            {"sha256": digest} for digest in sorted(find_unstored_hashes(connection, new_trace.kept_hashes))
        ],
    }
    if new_trace.reads and not has_read_set(connection, str(new_trace.row.read_set)):
        paths, hashes, read_kinds, writer_ids = bulk.transpose_rows(new_trace.reads)
        tables[read_file] = {
            "read_set": [new_trace.row.read_set] * len(paths),
            "path": paths,
            "sha256": hashes,
            "how": [read_kind.value for read_kind in read_kinds],
            "writer_id": writer_ids,
        }
    return tables


def has_read_set(connection: Connection, read_set: str) -> bool:
    """Return whether the database has the list of read files that the hash `read_set` identifies."""
    return has_rows(connection, select(read_file.c.path).where(read_file.c.read_set == read_set))


def find_unstored_hashes(connection: Connection, hashes: Collection[str]) -> set[str]:
    """Return the subset of `hashes` whose files have not been recorded as copied to the file store.

    Args:
        hashes: The content hashes of files in the user's project.
    """
    queries = (
        select(kept_file.c.sha256).where(kept_file.c.sha256.in_(batch)) for batch in _iter_batches(hashes)
    )
    return set(hashes).difference(*map(connection.scalars, queries))


def list_file_reads(
    connection: Connection, read_set: str, read_kinds: Collection[ReadKind] = tuple(ReadKind)
) -> list[TracedRead]:
    """Return the files in the user's project that an attempt read or otherwise depends on.

    Args:
        read_set: The hash that identifies the attempt's set of files.
        read_kinds: Selects the files by how the attempt came to depend on them, for example by reading them
            or by declaring them in its stage. The default selects all.
    """
    query = select(*(read_file.c[name] for name in TracedRead._fields)).where(
        read_file.c.read_set == read_set
    )
    kinds_by_value = {read_kind.value: read_kind for read_kind in read_kinds}
    rows = connection.execute(query.where(read_file.c.how.in_(kinds_by_value))).all()
    return [
        TracedRead(path, digest, kinds_by_value[read_kind], writer_id)
        for path, digest, read_kind, writer_id in rows
    ]


def get_read_sets_of_finished_jobs(connection: Connection) -> dict[str, ReadSet]:
    """Return a reference to the set of project files that each finished job read, by the job's key.

    Jobs that ran under Sealbook 0.1.0 are omitted, because that release did not record file reads.
    """
    query = (
        select_fields(ReadSet, trace)
        .add_columns(job.c.job_key)
        .join(ending, ending.c.attempt_id == trace.c.attempt_id)
        .join(job, job.c.id == ending.c.finished_job_id)
    )
    return {job_key: ReadSet(*values) for *values, job_key in connection.execute(query)}


def get_attempt_traces(connection: Connection, attempt_ids: Collection[int]) -> Mapping[int, TraceRow]:
    """Return the file-access summary of each of the attempts `attempt_ids` that has one, by attempt ID."""
    query = select_fields(TraceRow, trace).add_columns(trace.c.attempt_id)
    rows = connection.execute(query.where(build_id_filter(trace.c.attempt_id, attempt_ids)))
    return {attempt_id: TraceRow(*row) for *row, attempt_id in rows}


def iter_path_writes(connection: Connection, path_keys: Collection[str]) -> Iterator[AttemptWrite]:
    """Yield every recorded write by any attempt to the files whose hashed paths are `path_keys`."""
    for batch in _iter_batches(path_keys):
        query = select_fields(AttemptWrite, written_file).where(written_file.c.path_key.in_(batch))
        yield from fetch_all(AttemptWrite, connection, query)


def list_attempt_writes(connection: Connection, attempt_ids: Collection[int]) -> list[AttemptWrite]:
    """Return the project files that the attempts `attempt_ids` wrote."""
    query = select_fields(AttemptWrite, written_file).where(
        build_id_filter(written_file.c.attempt_id, attempt_ids)
    )
    return fetch_all(AttemptWrite, connection, query)


def list_exposed_path_keys(connection: Connection) -> list[str]:
    """Return the hashed path of each file that was written by an attempt that had read held-out data."""
    query = (
        select(written_file.c.path_key)
        .distinct()
        .join(trace, trace.c.attempt_id == written_file.c.attempt_id)
    )
    return list(connection.scalars(query.where(trace.c.exposed == 1)))


def list_attempt_time_ranges(connection: Connection, host: str) -> list[AttemptPeriod]:
    """Return the start and end times of the attempts on `host` whose file accesses were recorded.

    The list is sorted by start time.
    """
    query = select_fields(AttemptPeriod, trace).join(attempt, attempt.c.id == trace.c.attempt_id)
    return fetch_all(AttemptPeriod, connection, query.where(attempt.c.host == host).order_by(trace.c.began))


def _iter_batches(values: Collection[str]) -> Iterator[list[str]]:
    iterator = iter(values)
    while batch := list(islice(iterator, _BATCH_SIZE)):
        yield batch
