"""Serialization of run tables and metric curves as JSON, for the scripts that display them in a browser."""

import math
from collections.abc import Mapping
from typing import Any

from registry.display import escape_control_characters
from registry.views.curves import Curve, Floats
from registry.views.runs import RunTable, to_cell_value

_MAX_EXACT_INTEGER = 2**53


def serialize_runs(run_table: RunTable) -> dict[str, Any]:
    """Convert `run_table`, a table of jobs and trials, to a JSON-compatible dict for the browser.

    The keys "columns" and "rows" hold the table. For each row, "attempts" holds the ID of the attempt, and
    "points" holds the number of metric values that the attempt logged.
    """
    columns = run_table.columns
    column_specs = [
        {
            "label": column.label,
            "title": escape_control_characters(column.label),
            "kind": column.kind,
            "key": column.key,
            "isCurve": column.kind == "metric" and column.key in run_table.curves,
        }
        for column in columns
    ]
    return {
        "columns": column_specs,
        "rows": [
            [_serialize_cell(to_cell_value(column.get_value(run))) for column in columns]
            for run in run_table.runs
        ],
        "attempts": [run.attempt_id for run in run_table.runs],
        "points": [run.point_count for run in run_table.runs],
    }


def serialize_curves(curves: Mapping[int, Curve]) -> dict[int, dict[str, Any]]:
    """Convert `curves`, one metric curve for each attempt ID, to a JSON-compatible dict with the same keys.

    Each curve becomes a dict with its steps ("x") and values ("y"). A downsampled curve also has "means", the
    mean of the original values that each point represents. Non-finite values become None.
    """
    return {
        attempt_id: {"x": [int(step) for step in curve.steps.tolist()], "y": _serialize_floats(curve.values)}
        | ({} if curve.means is None else {"means": _serialize_floats(curve.means)})
        for attempt_id, curve in curves.items()
    }


def _serialize_floats(values: Floats) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _serialize_cell(value: Any) -> Any:
    """Return `value` for JSON. Non-finite floats, and integers too large for JavaScript, become strings."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
        return str(value)
    return escape_control_characters(value) if isinstance(value, str) else value
