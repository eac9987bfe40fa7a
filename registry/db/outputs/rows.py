"""Queries for the rows that finished jobs have written to any of the tables of job outputs.

The rows are dicts, not dataclasses, because the same functions read tables with different columns, and
because `Input.rows` passes dicts to user code.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import BigInteger, Connection, Table, TableClause, Text, cast, func, null, select, union_all

from registry.db.engine import bulk
from registry.db.queries import build_id_filter, fetch_all, fetch_scalar, select_fields
from registry.db.schema import reading, saved_file
from registry.db.studies.jobs import select_job_ids

OutputRow = dict[str, Any]


@dataclass(frozen=True)
class InputRead:
    """A row of `reading`, which records that job `job_id` read a data split or another job's output.

    Attributes:
        input_id: The ID of the job whose output was read, or None if a split was read.
        name: The name of the split or of the output.
    """

    job_id: int
    input_id: int | None
    kind: str
    name: str


@dataclass(frozen=True)
class ExampleSet:
    """A reference to stored per-example values, such as predictions or scores, for one model on one split.

    Attributes:
        arm: The experimental condition, among those that the study compares.
        endpoint: The name of the model's checkpoint.
        arrays_sha256: The hash of the file that has the values.
    """

    study: str
    stage: str
    job_id: int
    arm: str | None
    seed: int | None
    endpoint: str | None
    split: str
    policy: str | None
    scope: str | None
    mask: int | None
    macs: int | None
    reference: str | None
    score: str | None
    arrays_sha256: str


_OPTIONAL_COLUMN_TYPES = dict.fromkeys(("policy", "scope", "reference", "score"), Text) | dict.fromkeys(
    ("mask", "macs"), BigInteger
)


def list_output_rows(connection: Connection, table: Table, job_id: int) -> list[OutputRow]:
    """Return the rows of job `job_id` in the output table `table`, in the order written."""
    query = select(table).where(table.c.job_id == job_id).order_by(table.c.seq)
    return [dict(row) for row in connection.execute(query).mappings()]


def stream_output_rows(
    connection: Connection, table: Table, version_ids: Collection[int]
) -> Iterator[OutputRow]:
    """Stream the rows of `table` that belong to the jobs of the study versions `version_ids`.

    The rows come in the order written, so the rows of each job are adjacent.
    """
    query = (
        select(table)
        .where(table.c.job_id.in_(select_job_ids(version_ids)))
        .order_by(table.c.event, table.c.seq)
    )
    names = table.columns.keys()
    return (dict(zip(names, row, strict=True)) for row in bulk.stream_rows(connection, query))


def stream_file_listings(connection: Connection) -> Iterator[list[OutputRow]]:
    """Yield the file listing of each output that any job stored as a file or as a directory.

    A listing is a list of rows of the table `saved_file`, with one row for each file in that output.
    """
    query = select(saved_file).order_by(saved_file.c.job_id, saved_file.c.name)
    names = saved_file.columns.keys()
    rows = (dict(zip(names, row, strict=True)) for row in bulk.stream_rows(connection, query))
    return (list(listing_rows) for _, listing_rows in groupby(rows, itemgetter("job_id", "name")))


def find_first_job_with_rows(connection: Connection, table: Table, job_ids: Collection[int]) -> int | None:
    """Return the lowest of `job_ids` that has a row in `table`, or None if none has."""
    return fetch_scalar(
        int, connection, select(func.min(table.c.job_id)).where(build_id_filter(table.c.job_id, job_ids))
    )


def list_input_reads(connection: Connection, job_ids: Collection[int]) -> list[InputRead]:
    """Return the data splits, and the outputs of other jobs, that the jobs `job_ids` read, oldest first."""
    query = select_fields(InputRead, reading).where(build_id_filter(reading.c.job_id, job_ids))
    return fetch_all(InputRead, connection, query.order_by(reading.c.event, reading.c.seq))


def get_read_splits_by_job(connection: Connection, job_ids: Collection[int]) -> dict[int, list[str]]:
    """Return the names of the splits that each of `job_ids` read, by job ID. Omits jobs that read none."""
    query = select(reading.c.job_id, reading.c.name).where(build_id_filter(reading.c.job_id, job_ids))
    splits_by_job: dict[int, list[str]] = {}
    for job_id, name in connection.execute(query.where(reading.c.input_id.is_(None))):
        splits_by_job.setdefault(job_id, []).append(name)
    return splits_by_job


def list_per_example_array_refs(
    connection: Connection, study: str, views: Mapping[TableClause, Mapping[str, str]]
) -> list[ExampleSet]:
    """Return references to the stored per-example arrays, such as predictions or scores, of `study`.

    The references are read from several SQL views, and sorted by job ID and then by their descriptive fields.

    Args:
        views: The views to read. The value for each view maps the optional fields of `ExampleSet` to the
            names of the view's columns that supply them. An optional field that is not mapped is None.
    """
    queries = []
    for view, column_names in views.items():
        # Postgres treats an untyped NULL as text, which a UNION cannot combine with a number.
        optional_columns = {
            name: view.c[column_names[name]] if name in column_names else cast(null(), column_type)
            for name, column_type in _OPTIONAL_COLUMN_TYPES.items()
        }
        queries.append(select_fields(ExampleSet, view, **optional_columns).where(view.c.study == study))
    order = ("job_id", "arm", "seed", "endpoint", "split", "policy", "scope", "mask", "score")
    return fetch_all(ExampleSet, connection, union_all(*queries).order_by(*order))
