"""Runs, metrics, results and the rows of any query as pandas DataFrames."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd

from registry import limits
from registry.db.reporting import view_rows as rows
from registry.db.reporting.view_rows import Fetch
from registry.errors import InputError, suggest_name
from registry.model.metrics import ValueKind
from registry.model.row_set import RowSet
from registry.views.runs import RunTable, find_varying_params, flatten_params, to_cell_value

_NOT_FINITE = (ValueKind.INFINITY, ValueKind.NEGATIVE_INFINITY)


def build_frame(row_set: RowSet) -> pd.DataFrame:
    """Convert `row_set` to a DataFrame.

    Integer and boolean columns get nullable dtypes, so that None does not convert them to float.
    """
    cells = list(row_set.rows)
    types = rows.get_default_column_types()
    return pd.DataFrame(
        {
            name: _build_column([row[i] for row in cells], types.get(name))
            for i, name in enumerate(row_set.columns)
        }
    )


def build_runs_frame(
    run_table: RunTable, fetch: Fetch, study: str, sort: str | None, descending: bool
) -> pd.DataFrame:
    """Convert `run_table`, the jobs and trials of the study version `study`, to a DataFrame.

    Args:
        fetch: A function that runs a SQL query and returns the rows. It may hide held-out jobs. A stage is
            omitted from the DataFrame if any of its jobs is hidden.
        sort: The name of the column to sort by, or None to keep the order of `run_table`.
        descending: Whether to put the highest value of that column first.
    """
    run_table = _filter_stages(run_table, {job_id for job_id, *_ in rows.fetch_job_rows(fetch, study).rows})
    if sort is not None:
        run_table = run_table.sort_by_column(sort, descending)
    metrics = [column.label for column in run_table.columns if column.kind == "metric"]
    return build_frame(run_table.to_row_set()).astype(dict.fromkeys(metrics, "float64"))


def build_metrics_frame(
    fetch: Fetch, study: str, stages: Collection[str], name: str | None, stage: str | None
) -> pd.DataFrame:
    """Return a DataFrame with one row for each metric value logged in the study version `study`.

    Args:
        fetch: The function that runs SQL queries.
        stages: The names of all the version's stages.
        name: The only metric to include, or None for all.
        stage: The only stage to include, or None for all.

    Raises:
        InputError: `stage` is not in `stages`, or the study has logged no metric `name`.
    """
    if stage is not None and stage not in stages:
        raise InputError(f'{study} has no stage "{stage}". {suggest_name(str(stage), stages)}')
    if name is not None:
        limits.validate_name("A metric's name", name)
    points = build_frame(rows.fetch_metric_rows(fetch, study, name, stage))
    if (
        name is not None
        and points.empty
        and name not in (metric_names := rows.fetch_metric_names(fetch, study))
    ):
        raise InputError(f'{study} has logged no metric "{name}". {suggest_name(name, metric_names)}')
    for kind in _NOT_FINITE:
        points.loc[points["kind"] == kind.value, "value"] = float(kind)
    points = points.sort_values(["job_id", "name", "step"], ignore_index=True)
    return _add_param_columns(
        points, rows.fetch_job_rows(fetch, study), {stage} if stage else set(points["stage"].unique())
    )


def build_results_frame(fetch: Fetch, study: str) -> pd.DataFrame:
    """Return a DataFrame with one row for each result of the study version `study`.

    A job can attach key-value labels to a result, and each key becomes a column. So does each job parameter
    whose value varies within a stage.

    Args:
        fetch: A function that runs a SQL query and returns the rows.
    """
    frame = build_frame(rows.fetch_result_rows(fetch, study))
    labels = _build_record_frame(
        [flatten_params(json.loads(labels_json)) for labels_json in frame.pop("labels")],
        frame.columns,
        "labels",
    )
    frame = pd.concat([frame.iloc[:, :3], labels, frame.iloc[:, 3:]], axis="columns")
    return _add_param_columns(frame, rows.fetch_job_rows(fetch, study), set(frame["stage"]))


def build_claims_frame(fetch: Fetch, study: str) -> pd.DataFrame:
    """Return a DataFrame with one row for each claim of the study version `study`.

    Args:
        fetch: A function that runs a SQL query and returns the rows.
    """
    return build_frame(rows.fetch_claim_rows(fetch, study)).drop(columns=["study", "version", "position"])


def _build_column(values: list[Any], default_type: type | None) -> pd.Series:
    value_types = set(map(type, values)) - {type(None)} or {default_type or object}
    if value_types == {int} and max(map(abs, filter(None, values)), default=0) <= limits.MAX_INTEGER:
        return pd.Series(values, dtype="Int64")
    if value_types in ({float}, {int, float}):
        return pd.Series(values, dtype="float64")
    if value_types == {bool}:
        return pd.Series(values, dtype="boolean")
    # Before pandas 3, the dtype for text is `object`.
    return pd.Series(values, dtype=pd.Series([""]).dtype if value_types == {str} else object)


def _filter_stages(run_table: RunTable, job_ids: Collection[int]) -> RunTable:
    """Return a copy of `run_table` without the stages that have a job whose ID is not in `job_ids`.

    Parameter and metric columns that apply to none of the remaining stages are dropped too.
    """
    stage_tables = [
        table
        for table in run_table.split_by_stage().values()
        if all(run.job_id in job_ids for run in table.runs)
    ]
    return RunTable(
        runs=[run for table in stage_tables for run in table.runs],
        params=[key for key in run_table.params if any(key in table.params for table in stage_tables)],
        metrics=[name for name in run_table.metrics if any(name in table.metrics for table in stage_tables)],
        curves=[],
    )


def _add_param_columns(frame: pd.DataFrame, job_rows: RowSet, stages: set[str]) -> pd.DataFrame:
    """Return `frame` with an added column for each job parameter whose value varies within a stage.

    Args:
        frame: A DataFrame whose first two columns are `job_id` and `stage`. The new columns are inserted
            after these two.
        job_rows: One row for each job, with its ID, its stage and a JSON string of its parameters.
        stages: The names of the stages to consider. If it is empty, all stages are considered.
    """
    jobs = list(job_rows.rows)
    stages = stages or {stage for _, stage, _ in jobs}  # so that a frame without rows has its columns
    params = {
        job_id: flatten_params(json.loads(params_json))
        for job_id, stage, params_json in jobs
        if stage in stages
    }
    varying = find_varying_params((stage, params[job_id]) for job_id, stage, _ in jobs if stage in stages)
    records = [
        {key: job_params[key] for key in job_params if key in varying} for job_params in params.values()
    ]
    columns = _build_record_frame(records, frame.columns, "params").set_axis(list(params))
    columns = columns.reindex(frame["job_id"].to_numpy("int64")).set_axis(frame.index)
    return pd.concat([frame.iloc[:, :2], columns, frame.iloc[:, 2:]], axis="columns")


def _build_record_frame(
    records: Sequence[Mapping[str, Any]], reserved_names: Collection[str], prefix: str
) -> pd.DataFrame:
    """Return a DataFrame with one row for each mapping in `records`, and one column for each key.

    To avoid a name collision, the column for a key in `reserved_names` is named `f"{prefix}.{key}"`.
    """
    columns = {
        f"{prefix}.{key}" if key in reserved_names else key: _build_column(
            [to_cell_value(record.get(key)) for record in records], None
        )
        for key in sorted(set().union(*records))
    }
    return pd.DataFrame(columns, index=range(len(records)))
