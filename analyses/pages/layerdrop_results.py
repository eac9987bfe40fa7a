"""Build the layerdrop report's charts and tables. Each is omitted until its results are recorded."""

import json
from collections.abc import Mapping
from dataclasses import replace

from analyses.pages.study import Row, StudyReader, build_interval_series, group_rows
from sealbook import Chart, Table

_OVER_SEEDS = "Means over seeds with 95% intervals, which are not clipped to what is possible."


def _group_by_chart_variant(rows: list[Row], *columns: str) -> dict[str, list[Row]]:
    """Group `rows` by their values in `columns`, and return a dict keyed by those values joined by commas.

    Each key names a variant of a chart that the report's reader can select. Rows of the best-validation
    checkpoints come before those of the final checkpoints. Within each of the two, rows of the training
    method "plain" come last.
    """
    ordered = sorted(rows, key=lambda row: (row["endpoint"] != "selected", row["arm"] == "plain"))
    return group_rows((row | {"view": ", ".join(row[c] for c in columns)} for row in ordered), "view")


def build_gradient_predictor_charts(study: StudyReader) -> list[Chart]:
    """Return charts of how well two gradient-based predictors rank the loss changes from deleting a branch.

    Each chart compares the training methods for one kind of checkpoint, on either the signed changes or their
    absolute values.
    """
    names = {
        "direction_slope_correlation": "slope: size and direction",
        "direction_size_correlation": "size alone",
        "direction_beyond_size": "direction beyond size",
    }
    note = (
        "The slope is the gradient times the deletion's move, and the size is the product of their lengths. "
        "A size cannot tell harm from help, so the views of magnitudes leave the sign out. "
        f"On the probe images, in float64. {_OVER_SEEDS}"
    )
    title, axis = "H3: direction beyond size", "rank correlation with the damage"
    return [
        _build_arm_chart(title, axis, rows, 1, view, note)
        for view, rows in _group_by_chart_variant(
            _query_labelled_results(study, names), "endpoint", "on"
        ).items()
    ]


def build_routing_charts(study: StudyReader) -> list[Chart]:
    """Return charts of the accuracy gained by choosing a branch mask for each image with a decision tree.

    The baselines are the same masks shuffled among the images, and one fixed mask. There is a chart for each
    kind of checkpoint.
    """
    names = {
        "router_minus_expected": "the mean of all shuffles",
        "router_minus_shuffled": "one shuffle",
        "router_minus_static": "the static mask",
    }
    note = (
        f"A shuffle gives the router's masks to other images. The static mask has another cost. {_OVER_SEEDS}"
    )
    title, axis = "H5: the router against its comparators", "the router's accuracy minus theirs, pp"
    return [
        _build_arm_chart(title, axis, rows, 100, view, note)
        for view, rows in _group_by_chart_variant(_query_labelled_results(study, names), "endpoint").items()
    ]


def build_resilience_charts(study: StudyReader) -> list[Chart]:
    """Return charts of each digit's accuracy with two branches deleted, raw and adjusted for logit margin.

    There is a chart for each training method and kind of checkpoint.
    """
    note = (
        "The share of the panel's masks that keep a correct image correct. Standardised values are "
        f"reweighted by the margin bins, and left out where a bin has no image of the digit. {_OVER_SEEDS}"
    )
    title, charts = "H2: resilience by digit", []
    for view, rows in _group_by_chart_variant(
        study.query_results("resilience_by_digit"), "arm", "endpoint"
    ).items():
        quantities = group_rows(rows, "quantity")
        counts = quantities.pop("images")
        digits = [f"digit {row['digit']}" for row in counts]
        tips = [f"{row['estimate'] or 0:,.0f} correct images" for row in counts]
        series = [
            replace(build_interval_series(name, quantity_rows, digits, 100), tips=tips)
            for name, quantity_rows in quantities.items()
        ]
        charts.append(Chart(title, "resilience, %", "", series, view, note))
    return charts


def build_latency_charts(study: StudyReader) -> list[Chart]:
    """Return charts of the measured inference time of each branch-skipping policy.

    One chart shows the time for a whole split, and the other the time for a single image. A chart is omitted
    if its results are not recorded.
    """
    note = (
        "Each selected state's median pass, routing included; means over seeds with 95% intervals. "
        f"Timed on: {study.describe_hardware('latency')}."
    )
    chart_specs = (
        ("latency_seconds", "Measured latency", "milliseconds for the whole split", 1e3),
        ("single_image_seconds", "Measured latency of one image", "microseconds, in a batch of one", 1e6),
    )
    charts = []
    for name, title, axis, factor in chart_specs:
        if rows := [row | {"row": row["policy"]} for row in study.query_results(name)]:
            charts.append(_build_arm_chart(title, axis, rows, factor, "", note))
    return charts


def build_learning_rate_tables(study: StudyReader) -> list[Table]:
    """Return a one-item list with a table of each training method's learning rate and tuning losses.

    The list is empty if the study tuned no learning rates.
    """
    trials_by_arm = group_rows(sorted(study.query_results("tuning_ce"), key=lambda row: row["rate"]), "arm")
    rows = [
        {"recipe": row["arm"], "chosen rate": str(row["estimate"])}
        | {f"CE at {trial['rate']}": _format_tuning_ce(trial) for trial in trials_by_arm[row["arm"]]}
        for row in sorted(study.query_results("tuned_rate"), key=lambda row: row["arm"])
    ]
    note = "The lowest validation cross-entropy of the tuning run at each rate. The lowest of a row wins."
    return [Table("Tuned learning rates", rows, note)] if rows else []


def build_counterexample_tables(study: StudyReader) -> list[Table]:
    """Return a one-item list with a table of false statements about deleting layers, and their refutations.

    The list is empty if the counterexamples have not been computed.
    """
    result_rows = [
        row
        for name in ("counterexample", "further_counterexample")
        for row in study.query_rows("results", "result_id, labels, estimate, note", name=name)
    ]
    rows = [
        {
            "false claim": claim.removeprefix("False claim: "),
            "what its construction gives": _format_quantities(claim_rows),
        }
        for claim, claim_rows in group_rows(
            sorted(result_rows, key=lambda row: row["result_id"]), "note"
        ).items()
    ]
    return [Table("Counterexamples", rows, "Each is computed, and uses no trained network.")] if rows else []


def _format_tuning_ce(row: Row) -> float | str:
    return "diverged" if row["estimate"] is None else float(row["estimate"])


def _format_quantities(rows: list[Row]) -> str:
    return ", ".join(f"{json.loads(row['labels'])['quantity']} = {row['estimate']:g}" for row in rows)


def _query_labelled_results(study: StudyReader, names: Mapping[str, str]) -> list[Row]:
    """Return the result rows of `study` for each result name in `names`, with a chart label added.

    Args:
        names: A mapping from result name to chart label. The label is stored in each row under the key "row".
    """
    return [
        row | {"row": row_label} for name, row_label in names.items() for row in study.query_results(name)
    ]


def _build_arm_chart(title: str, axis: str, rows: list[Row], factor: float, view: str, note: str) -> Chart:
    series = [
        build_interval_series(arm, arm_rows, [row["row"] for row in arm_rows], factor)
        for arm, arm_rows in group_rows(rows, "arm").items()
    ]
    return Chart(title, axis, "", series, view, note, zero=True)
