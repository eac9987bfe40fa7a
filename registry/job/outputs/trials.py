"""Records the trials of a hyperparameter search that runs inside one job.

A trial has one row for each objective value, or a single row without a name if it has no values. Trial
numbers are not stored, but derived from the order of the rows, so that the trials of several processes can be
concatenated without renumbering.
"""

import os
import threading
from collections.abc import Mapping
from typing import Any

from registry import limits
from registry.db.outputs.rows import OutputRow
from registry.errors import InputError
from registry.formats.values import to_json_text
from registry.job import kinds
from registry.job.running import RunningJob
from registry.job.values import to_optional_float
from registry.model.metrics import ValueKind, classify_metric_values

# Searches run their trials in threads, and the rows of one trial must stay together.
_trial_lock = threading.Lock()
os.register_at_fork(
    before=_trial_lock.acquire, after_in_parent=_trial_lock.release, after_in_child=_trial_lock.release
)


def record_trial(
    job_state: RunningJob, params: Mapping[str, Any], values: Mapping[str, float | None]
) -> None:
    """Validate and record one trial of a hyperparameter search, with its `params` and objective `values`.

    The trial's rows are added under a lock, so that those of concurrent trials do not interleave.
    """
    if not (isinstance(params, Mapping) and isinstance(values, Mapping)):
        raise InputError('job.trial takes two dicts, such as job.trial({"depth": 3}, {"loss": 0.3}).')
    params_json = to_json_text("A trial's params", params, limits.MAX_TEXT_LENGTH)
    numbers: dict[str | None, float | None] = {
        limits.validate_name("The name of a trial's value", name): to_optional_float(
            f'The trial\'s value "{name}"', value
        )
        for name, value in values.items()
    } or {None: None}
    rows = [
        {"params": params_json, "position": position, "name": name, "kind": kind}
        | {"value": numbers[name] if kind == ValueKind.FINITE else None}
        for position, (name, kind) in enumerate(
            zip(numbers, classify_metric_values(numbers.values()), strict=True)
        )
    ]
    with _trial_lock:
        job_state.add(kinds.TRIAL, rows)


def add_trial_numbers(rows: list[OutputRow]) -> list[OutputRow]:
    """Return the `rows` of one job's hyperparameter trials, each with its trial's `number`, counted from 0.

    A trial may have several rows, and a row whose `position` is 0 starts a new trial. The column `position`
    is removed, as it is in the SQL view `trials`.
    """
    numbered_rows, trial_number = [], -1
    for row in rows:
        trial_number += row["position"] == 0
        numbered_rows.append(
            {"number": trial_number} | {name: cell for name, cell in row.items() if name != "position"}
        )
    return numbered_rows
