"""Reads a study's jobs, metrics, results and claims from the documented SQL views.

The caller passes the function that runs each query, so it can hide held-out rows as it does for users' SQL.
"""

from collections.abc import Callable
from functools import cache

from registry.db import schema
from registry.model.row_set import RowSet

Fetch = Callable[..., RowSet]  # takes a SQL query and its parameters as keyword arguments

_RESULT_COLUMNS = (
    "name, estimate, low, high, n, missing, verdict, standing, reasons, remarks, note, predicted, by_seed, "
    "primary_rank, result_id, labels"
)


def fetch_job_rows(fetch: Fetch, study: str) -> RowSet:
    """Return the ID, stage and parameters of each job of `study`, ordered by job ID.

    Args:
        fetch: The function that runs a SQL query.
    """
    return fetch("SELECT job_id, stage, params FROM jobs WHERE study = :study ORDER BY job_id", study=study)


def fetch_metric_rows(fetch: Fetch, study: str, name: str | None, stage: str | None) -> RowSet:
    """Return the metric values that the jobs of `study` logged, with one row for each value.

    Args:
        fetch: The function that runs a SQL query.
        name: The name of the metric to return, or None for all metrics.
        stage: The name of the stage whose jobs are included, or None for all stages.
    """
    filters = {"study": study, "name": name, "stage": stage}
    parameters = {key: value for key, value in filters.items() if value is not None}
    conditions = " AND ".join(f"{key} = :{key}" for key in parameters)
    return fetch(
        f"SELECT job_id, stage, name, step, value, kind FROM metrics WHERE {conditions}", **parameters
    )


def fetch_metric_names(fetch: Fetch, study: str) -> list[str]:
    """Return the distinct names of the metrics that the jobs of `study` logged.

    Args:
        fetch: The function that runs a SQL query.
    """
    row_set = fetch("SELECT DISTINCT name FROM metrics WHERE study = :study", study=study)
    return [name for (name,) in row_set.rows]


def fetch_result_rows(fetch: Fetch, study: str) -> RowSet:
    """Return the results that the stages of `study` recorded, not including claims.

    Args:
        fetch: The function that runs a SQL query.
    """
    condition = "study = :study AND interval_over = 'seeds'"
    return fetch(
        f"SELECT job_id, stage, {_RESULT_COLUMNS} FROM results WHERE {condition} ORDER BY result_id",
        study=study,
    )


def fetch_claim_rows(fetch: Fetch, study: str) -> RowSet:
    """Return the rows of the SQL view `claims` for `study`, in the order in which the claims are declared.

    Args:
        fetch: The function that runs a SQL query.
    """
    return fetch("SELECT * FROM claims WHERE study = :study ORDER BY position", study=study)


@cache
def get_default_column_types() -> dict[str, type]:
    """Return the Python type of each column in the registry's schema, by column name.

    Use it for a query result whose column has no values, since neither SQLite nor Postgres then reports a
    type.
    """
    view_column_types = dict.fromkeys(("version", "result_id", "primary_rank", "namesakes", "trial"), int)
    return {
        name: column_type
        for table in schema.SCIENTIFIC_TABLES
        for name, column_type in schema.get_column_types(table).items()
    } | view_column_types
