"""Validating per-example scores, and storing each column as a separate file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry import limits
from registry.db.studies.versions import get_version_splits
from registry.errors import InputError
from registry.formats import arrays
from registry.job import files, kinds
from registry.job.running import RunningJob
from registry.stats.outcomes import compute_score_metrics


def record_scores(
    job_state: RunningJob, split: str, columns: Mapping[str, Any], state: Mapping[str, Any]
) -> None:
    """Validate and store per-example scores, and record a database row for each column of them.

    This implements `Job.scores`.

    Args:
        columns: The scores by name, each with one value for every example of the data split `split`.
        state: The columns "arm", "seed" and "endpoint", which identify the evaluated model.
    """
    if hasattr(columns, "columns") and hasattr(columns, "items"):  # a data frame
        if len(set(columns.columns)) < len(columns.columns):
            raise InputError("job.scores got a table in which two columns have the same name.")
        columns = dict(columns.items())
    if not (isinstance(split, str) and isinstance(columns, Mapping) and columns):
        raise InputError(
            'job.scores takes a split and a dict, such as job.scores("test", {"correct": hits}).'
        )
    resolved_split, registry = job_state.resolve_split(split, "exposed"), job_state.registry
    size = registry.db.read_with_retry(
        lambda connection: get_version_splits(connection, job_state.order.version_id)
    )[resolved_split].n
    arrays_by_name = {
        name: {"values": _validate_score_column(name, values, split, size)}
        for name, values in columns.items()
    }
    key_columns = {**state, "split": resolved_split, "stands_for": None if resolved_split == split else split}
    job_state.add(
        kinds.SCORE,
        (
            key_columns
            | compute_score_metrics(column_arrays)
            | {"name": name, "arrays_sha256": files.store_arrays(job_state, column_arrays)}
            for name, column_arrays in arrays_by_name.items()
        ),
    )


def _validate_score_column(name: object, values: Any, split: str, size: int) -> NDArray[Any]:
    description = f'The score "{limits.validate_name("The name of a score", name)}"'
    if isinstance(values, list | tuple) and not any(isinstance(value, str) for value in values):
        values = [np.nan if value is None else value for value in values]
    column = arrays.to_numeric_or_string_array(description, values)
    if column.shape not in ((size,), (size, 1)):
        raise InputError.quoting(
            f'{description} needs one entry for each of the {size:,} examples of split "{split}"',
            f", but has the shape {column.shape}",
            ". Score every example: one that is left out, or NaN, leaves a claim incomplete.",
        )
    return column.ravel()
