"""The report's section of training curves: for each stage, a table of runs with charts of their metrics."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sqlalchemy import Connection

from registry.display import escape_control_characters
from registry.model.version import VersionName
from registry.report.parts import Chart, Explorer, Part, Series
from registry.report.workspace import payloads, scripts
from registry.views.curves import Curve, load_curves
from registry.views.runs import RunRow, RunTable, load_run_table

MAX_METRICS = 24  # applies separately to metrics with and without curves
MAX_CURVES_PER_METRIC = 100
MAX_TABLE_ROWS = 1000
POINTS_PER_CURVE = 200
MAX_TOTAL_POINTS = 120_000
_HTML = '<div class="controls"><label>Stage <select></select></label></div>'


def build_curve_parts(connection: Connection, study: VersionName) -> Iterator[Part]:
    """Yield the parts of the training curves section in the HTML report of the study version `study`.

    The first part is an `Explorer`: an interactive table of runs with charts of their metrics. It lists the
    stage with the most runs first, and its field `charts` holds the static charts that `sealbook report
    --figures` saves. If size limits exclude any runs or metrics, paragraphs that say so follow. Nothing is
    yielded if there are no curves.
    """
    stages = {
        name: run_table
        for name, run_table in load_run_table(connection, study).split_by_stage().items()
        if run_table.curves
    }
    stages = dict(sorted(stages.items(), key=lambda pair: -len(pair[1].runs)))
    # Every stage gets its first metric before any gets its second.
    stage_metrics = sorted(
        ((stage, name) for stage, run_table in stages.items() for name in run_table.curves[:MAX_METRICS]),
        key=lambda pair: stages[pair[0]].curves.index(pair[1]),
    )
    curves_by_stage: dict[str, dict[str, dict[int, Curve]]] = {stage: {} for stage in stages}
    charts, point_count = [], 0
    for stage, name in stage_metrics[:MAX_METRICS]:
        if point_count < MAX_TOTAL_POINTS:
            metric_curves = curves_by_stage[stage][name] = load_curves(
                connection,
                study,
                _select_top_and_bottom_attempts(stages[stage], name),
                name,
                POINTS_PER_CURVE,
            )
            point_count += sum(len(curve.steps) for curve in metric_curves.values())
            charts.append(_build_metric_chart(stage, name, stages[stage], metric_curves))
    if not charts:
        return
    data = [
        _build_stage_payload(stage, stages[stage], stage_curves)
        for stage, stage_curves in curves_by_stage.items()
        if stage_curves
    ]
    yield Explorer(
        "", _HTML, scripts.bundle_workspace_scripts(), data, scripts.bundle_workspace_styles(), charts
    )
    if any(len(run_table.runs) > MAX_CURVES_PER_METRIC for run_table in stages.values()):
        half = MAX_CURVES_PER_METRIC // 2
        yield (
            f"Each metric has the curves of the {half} runs that ended lowest and the {half} that "
            f"ended highest. Past {MAX_TABLE_ROWS:,} runs, the table lists only those. "
            "`sealbook ui` has them all."
        )
    if omitted_count := sum(len(run_table.curves) for run_table in stages.values()) - len(charts):
        yield f"{omitted_count:,} more metrics are in `sealbook ui`, and in the view `metrics`."


def _select_top_and_bottom_attempts(run_table: RunTable, name: str) -> list[int]:
    """Return the IDs of the attempts in `run_table` with the lowest and highest final values of a metric.

    Both extremes are selected because it is not known whether lower or higher values are better. At most
    `MAX_CURVES_PER_METRIC` IDs are returned.

    Args:
        name: The metric's name.
    """
    ranked = run_table.sort_by_column(run_table.build_metric_column(name).label).runs
    logged = [run for run in ranked if run.attempt_id and name in run.values]
    complete = [run for run in logged if not run.is_incomplete and np.isfinite(run.values[name] or 0)]
    selected = [*complete[: MAX_CURVES_PER_METRIC // 2], *complete[-MAX_CURVES_PER_METRIC // 2 :], *logged]
    return list(dict.fromkeys(run.attempt_id or 0 for run in selected))[:MAX_CURVES_PER_METRIC]


def _build_stage_payload(
    stage: str, run_table: RunTable, curves_by_metric: Mapping[str, Mapping[int, Curve]]
) -> dict[str, Any]:
    attempts = {attempt_id for metric_curves in curves_by_metric.values() for attempt_id in metric_curves}
    metric_names = {
        *curves_by_metric,
        *[name for name in run_table.metrics if name not in run_table.curves][:MAX_METRICS],
    }
    visible_table = replace(
        run_table,
        runs=[
            run
            for run in run_table.runs
            if len(run_table.runs) <= MAX_TABLE_ROWS or run.attempt_id in attempts
        ],
        metrics=[name for name in run_table.metrics if name in metric_names],
    )
    lines = {
        escape_control_characters(name): payloads.serialize_curves(metric_curves)
        for name, metric_curves in curves_by_metric.items()
    }
    return {"stage": stage, "runs": payloads.serialize_runs(visible_table), "curves": lines}


def _build_metric_chart(
    stage: str, name: str, run_table: RunTable, metric_curves: Mapping[int, Curve]
) -> Chart:
    series = [
        Series(
            _build_legend_label(run, run_table.params), curve.steps.tolist(), curve.values.tolist(), "line"
        )
        for run in run_table.runs
        if (curve := metric_curves.get(run.attempt_id or 0))
    ]
    values = np.concatenate([curve.values for curve in metric_curves.values()])
    finite = values[np.isfinite(values)]
    use_log_scale = bool(len(finite) and 0 < 100 * finite.min() < finite.max())
    return Chart("Logged metrics", "step", name, series, view=f"{stage}: {name}", log=use_log_scale)


def _build_legend_label(run: RunRow, varying: list[str]) -> str:
    """Return the label of `run` in a chart's legend.

    If the run has the parameter "arm", which names its experimental condition, the label is that parameter's
    value. Otherwise it lists the parameters in `varying` as `key=value` pairs. The seed is omitted, so that
    runs that differ only in their seed share a legend entry.

    Args:
        varying: The names of the parameters whose values differ between runs.
    """
    if "arm" in run.params:
        return str(run.params["arm"])
    return " ".join(f"{key}={run.params[key]}" for key in varying if key != "seed" and key in run.params)
