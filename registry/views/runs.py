"""The table of a study's runs (jobs and hyperparameter trials), with their parameters and final metrics."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sqlalchemy import Connection

from registry.db.attempts.events import list_attempt_states
from registry.db.reporting import runs as rows
from registry.db.reporting.runs import LastMetricValue, RunJob, TrialValue
from registry.errors import InputError, suggest_name
from registry.model.metrics import decode_metric_value
from registry.model.row_set import RowSet
from registry.model.states import FINISHED_STATUSES, Status
from registry.model.version import VersionName

_BUILTIN_COLUMNS = ("job_id", "trial", "stage", "status", "seconds")
_QUALITY_PATTERN = re.compile(
    r"loss|acc|err|correct|score|(?<![a-z])(ce|auc|f1|r?mse|mae)(?![a-z])", re.IGNORECASE
)
_VALIDATION_PATTERN = re.compile(r"(?<![a-z])(e?val|dev)", re.IGNORECASE)
_NOT_QUALITY_PATTERN = re.compile(r"seconds|time|telemetry", re.IGNORECASE)


@dataclass(frozen=True)
class RunRow:
    """One row of a run table: a job or a trial, with its parameters and each metric's last value."""

    job_id: int
    stage: str
    status: Status  # of the job, also in a trial's row
    seconds: float | None
    params: dict[str, Any]  # nested parameters have dotted keys
    values: dict[str, float | None] = field(default_factory=dict)
    attempt_id: int | None = None  # the attempt that logged its values
    point_count: int = 0  # the number of values that this attempt logged
    trial: int | None = None

    @property
    def is_incomplete(self) -> bool:
        """Whether the run's values, if any, come from an attempt that stopped early."""
        return self.status in (Status.FAILED, Status.PENDING, Status.DIVERGED)


@dataclass(frozen=True)
class RunColumn:
    """A column in the table of a study's jobs and trials.

    Attributes:
        label: The column's header.
        kind: Whether the column holds a job parameter, a metric, or a built-in field such as the job's
            status.
        key: The name of that parameter, metric or field.
    """

    label: str  # the key, with `params.` or `metrics.` before it if another column has that name
    kind: Literal["builtin", "param", "metric"]
    key: str

    def get_value(self, run: RunRow) -> Any:
        """Return this column's value in `run`, or None if the run has none."""
        if self.kind == "builtin":
            return getattr(run, self.key)
        return (run.params if self.kind == "param" else run.values).get(self.key)


@dataclass(frozen=True)
class RunTable:
    """A table with one row for each job or hyperparameter trial, and columns for parameters and metrics."""

    runs: list[RunRow]
    params: list[str]  # those that vary within a stage
    metrics: list[str]  # losses and accuracies first
    curves: list[str]  # the metrics that some job logged more than once

    @property
    def columns(self) -> list[RunColumn]:
        """The table's columns: fixed ones such as job ID and status, then parameters, then metrics."""
        has_trials = any(run.trial is not None for run in self.runs)
        columns = [RunColumn(key, "builtin", key) for key in _BUILTIN_COLUMNS if key != "trial" or has_trials]
        reserved_labels = {*_BUILTIN_COLUMNS, *self.metrics}
        columns += [
            RunColumn(f"params.{key}" if key in reserved_labels else key, "param", key) for key in self.params
        ]
        return columns + [self.build_metric_column(name) for name in self.metrics]

    def build_metric_column(self, name: str) -> RunColumn:
        """Return the table column for the metric `name`.

        Its label is `name`. If a fixed column, such as "status" or "seconds", has that name too, the label
        gets the prefix "metrics.".
        """
        return RunColumn(f"metrics.{name}" if name in _BUILTIN_COLUMNS else name, "metric", name)

    def get_column(self, label: str) -> RunColumn:
        """Return the column labelled `label`, or else the only one that matches it case-insensitively.

        Raises:
            InputError: There is no such column.
        """
        by_label = {column.label: column for column in self.columns}
        matches = [candidate for candidate in by_label if candidate.casefold() == label.casefold()]
        if label not in by_label and len(matches) != 1:
            raise InputError(
                f'These runs have no metric or varying parameter "{label}". {suggest_name(label, by_label)}'
            )
        return by_label[label if label in by_label else matches[0]]

    def sort_by_column(self, label: str, descending: bool = False) -> "RunTable":
        """Return a copy sorted by the column `label`, without the stages that lack that column.

        Runs without a value come last. If the column is a metric, runs that stopped early come after the
        other runs that have a value.
        """
        column = self.get_column(label)
        stages = {run.stage for run in self.runs if column.get_value(run) is not None}
        runs = [run for run in self.runs if run.stage in stages or not stages]
        ranked = [run for run in runs if not _is_none_or_nan(column.get_value(run))]
        ranked.sort(key=lambda run: _get_value_sort_key(column.get_value(run)), reverse=descending)
        if column.kind == "metric":
            ranked.sort(key=lambda run: run.is_incomplete)
        return self._select_runs(
            ranked + [run for run in runs if _is_none_or_nan(column.get_value(run))], required_column=column
        )

    def split_by_stage(self) -> dict[str, "RunTable"]:
        """Return a separate table for each stage, with only the columns that apply to that stage."""
        stages = defaultdict(list)
        for run in self.runs:
            stages[run.stage].append(run)
        return {stage: self._select_runs(runs) for stage, runs in stages.items()}

    def to_row_set(self) -> RowSet:
        """Return the table as a `RowSet`, with lists and dicts encoded as JSON."""
        columns = self.columns
        cells = [tuple(to_cell_value(column.get_value(run)) for column in columns) for run in self.runs]
        return RowSet([column.label for column in columns], cells)

    def _select_runs(self, runs: list[RunRow], required_column: RunColumn | None = None) -> "RunTable":
        """Return a table that contains only `runs`, and only the columns that are informative for them.

        Parameters that are constant in `runs` are dropped, except `required_column`. So are metrics that none
        of `runs` logged.
        """
        if len(runs) == len(self.runs):
            return replace(self, runs=runs)
        varying, logged = _find_varying_run_params(runs), {name for run in runs for name in run.values}
        # A trial's value is no curve, even if another stage logs a curve with its name.
        logged_by_jobs = {name for run in runs if run.trial is None for name in run.values}
        return RunTable(
            runs,
            [
                key
                for key in self.params
                if key in varying or (required_column and key == required_column.key)
            ],
            [name for name in self.metrics if name in logged],
            [name for name in self.curves if name in logged_by_jobs],
        )


@dataclass(frozen=True)
class JobMetrics:
    """The last value of each metric of one job, and the names of the metrics logged more than once."""

    values: dict[str, float | None]  # the last value of each metric in its latest attempt
    curves: list[str]  # the metrics that any of its attempts logged more than once
    point_count: int  # the number of values that its latest attempt logged


def count_run_jobs_by_stage(
    connection: Connection, study: VersionName, job_ids: Collection[int] | None = None
) -> dict[str, int]:
    """Return the number of jobs in each stage of the study version `study`, keyed by stage name.

    The stages are in the order in which the protocol declares them. If `job_ids` is set, only those jobs are
    counted.
    """
    return Counter(job.stage for job in rows.list_jobs_with_latest_attempt(connection, study.study, job_ids))


def load_job_metrics(connection: Connection, study: VersionName, job_id: int) -> JobMetrics:
    """Return the last value of each metric of job `job_id`, and the names of those logged more than once.

    The result is empty if the job is held out and the study version `study` has not been opened for it.
    """
    jobs = [
        job for job in rows.list_jobs_with_latest_attempt(connection, study.study, [job_id]) if job.attempt_id
    ]
    latest = _build_run_table(connection, jobs)
    values, point_count = next(
        ((run.values, run.point_count) for run in latest.runs if run.trial is None), ({}, 0)
    )
    attempts = list_attempt_states(connection, {job.job_id for job in jobs})
    earlier_values = rows.list_last_uncommitted_values(
        connection, [attempt.attempt_id for attempt in attempts[:-1]]
    )
    curves = dict.fromkeys([*latest.curves, *(last.name for last in earlier_values if last.count > 1)])
    return JobMetrics(
        {name: values[name] for name in sort_metric_names(values)}, sort_metric_names(curves), point_count
    )


def load_run_table(connection: Connection, study: VersionName, stage: str | None = None) -> RunTable:
    """Return a table of the jobs and hyperparameter trials of the study version `study`.

    Each trial has its own row. The job that ran the trials has an additional row only if it also logged
    metrics that belong to no trial.

    Args:
        stage: The only stage to include, together with its rehearsal, or None for all stages.

    Raises:
        InputError: The version has no such stage.
    """
    jobs = rows.list_jobs_with_latest_attempt(connection, study.study)
    stages = dict.fromkeys(job.stage for job in jobs)
    if stage is not None and stage not in stages:
        raise InputError(f'{study.study} has no stage "{stage}". {suggest_name(stage, stages)}')
    return _build_run_table(connection, [job for job in jobs if stage in (None, job.stage)])


def load_changed_runs(
    connection: Connection, study: VersionName, stage: str, event_id: int
) -> RunTable | None:
    """Return a table of the jobs of `stage` that may have changed since the ledger event `event_id`.

    The caller uses it to update a table of all the stage's jobs and trials that it loaded earlier. Return
    None if that table may have gained or lost rows, in which case the caller must reload it in full.
    """
    if (active := rows.find_jobs_active_since(connection, event_id)) is None:
        return None
    run_table = _build_run_table(
        connection,
        [
            job
            for job in rows.list_jobs_with_latest_attempt(connection, study.study, active)
            if job.stage == stage
        ],
    )
    return None if any(run.trial is not None for run in run_table.runs) else run_table


def flatten_params(params: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the nested dicts in `params` into one dict with dotted keys, each starting with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in params.items():
        is_nested = isinstance(value, dict) and value
        flat |= flatten_params(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def find_varying_params(stage_params: Iterable[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Return the names of the parameters that differ between two runs of one stage.

    The names are sorted alphabetically, except that "arm" is first and "seed" is last.

    Args:
        stage_params: The stage and the parameters of each run.
    """
    first_params: dict[str, Mapping[str, Any]] = {}
    varying: set[str] = set()
    for stage, params in stage_params:
        other = first_params.setdefault(stage, params)
        keys = (params.keys() | other.keys()) - varying
        varying.update(key for key in keys if repr(params.get(key)) != repr(other.get(key)))
    return sorted(varying, key=lambda key: (key == "seed", key != "arm", key))


def sort_metric_names(names: Iterable[str]) -> list[str]:
    """Return the metric `names` in display order.

    Names that suggest a measure of model quality, such as a loss or an accuracy, come first, starting with
    those for validation data. Names with more than one "/" come last.
    """

    def get_sort_key(name: str) -> tuple[bool, ...]:
        is_quality = bool(_QUALITY_PATTERN.search(name)) and not _NOT_QUALITY_PATTERN.search(name)
        return (
            name.count("/") > 1,
            not is_quality,
            not (is_quality and _VALIDATION_PATTERN.search(name)),
            "/" in name,
        )

    return sorted(names, key=get_sort_key)


def _build_run_table(connection: Connection, jobs: Sequence[RunJob]) -> RunTable:
    finished = [job.job_id for job in jobs if job.status in FINISHED_STATUSES]
    unfinished = [job.attempt_id for job in jobs if job.attempt_id and job.status not in FINISHED_STATUSES]
    last_values = _load_last_values(connection, finished, unfinished)
    values: dict[int, dict[str, float | None]] = defaultdict(dict)
    point_counts: Counter[int] = Counter()
    for last in last_values:
        values[last.job_id][last.name] = last.logged
        point_counts[last.job_id] += last.count
    trials = defaultdict(list)
    for row in rows.list_trial_values(connection, finished):
        trials[row.job_id].append(row)

    runs = []
    for job in jobs:
        stage = f"{job.stage} (rehearsal)" if job.rehearsal else job.stage
        params = flatten_params(json.loads(job.params))
        logged = values[job.job_id], job.attempt_id, point_counts[job.job_id]
        run = RunRow(job.job_id, stage, job.status, job.seconds, params, *logged)
        if run.values or job.job_id not in trials:
            runs.append(run)
        runs += _build_trial_runs(run, trials.get(job.job_id, ()))
    metrics = sort_metric_names(dict.fromkeys(name for run in runs for name in run.values))
    repeated = {last.name for last in last_values if last.count > 1}
    return RunTable(
        runs, _find_varying_run_params(runs), metrics, [name for name in metrics if name in repeated]
    )


def _load_last_values(
    connection: Connection, job_ids: Collection[int], attempt_ids: Collection[int]
) -> list[LastMetricValue]:
    """Return the last logged value of each metric, for some finished jobs and some unfinished attempts.

    The list starts with the finished jobs' per-example scores, each averaged over the examples. If a job has
    a score and a metric with the same name, the caller must use the entry that is later in the list.

    Args:
        job_ids: The IDs of the finished jobs.
        attempt_ids: The IDs of the unfinished attempts.
    """
    return [
        *rows.list_score_means(connection, job_ids),
        *rows.list_last_committed_values(connection, job_ids),
        *rows.list_last_uncommitted_values(connection, attempt_ids),
    ]


def _build_trial_runs(job: RunRow, trial_values: Iterable[TrialValue]) -> list[RunRow]:
    trials: list[RunRow] = []
    for row in trial_values:
        if row.position == 0:
            params = job.params | flatten_params(json.loads(row.params))
            trials.append(RunRow(job.job_id, job.stage, job.status, None, params, trial=len(trials)))
        if row.name is not None:
            trials[-1].values[row.name] = decode_metric_value(row.value, row.kind)
    return trials


def _find_varying_run_params(runs: Sequence[RunRow]) -> list[str]:
    return find_varying_params((run.stage, run.params) for run in runs)


def _is_none_or_nan(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _get_value_sort_key(value: Any) -> tuple[bool, float, str]:
    """Return a sort key for `value` that puts numbers before text.

    A parameter may have either type in different runs.
    """
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))


def to_cell_value(value: Any) -> Any:
    """Return `value` for a table cell, with a list or dict encoded as JSON and a `Status` as a string."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return value.value if isinstance(value, Status) else value
