"""Build the layerdrop study's report section, on how deleting layers trades accuracy for compute and time."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from analyses.pages import layerdrop_results as results
from analyses.pages.explorers import build_explorer, encode_image_url
from analyses.pages.layerdrop_resilience import build_resilience_explorer
from analyses.pages.study import Row, StudyReader, group_rows
from sealbook import Chart, Explorer, Reader, Section, Series

EXAMPLES_PER_CLASS = 4
_STATE = ("arm", "endpoint", "seed")
_SCORES = ("coverage", "accuracy", "ce", "harmed", "repaired")
_POLICY_SCORES = ("accuracy", "cost", "harmed", "repaired")


def section(reader: Reader, name: str) -> Section:
    """Build the layerdrop section of the report for the study `name`, from the stages that have run."""
    study = StudyReader(reader, name)
    parts: list[str | Chart | Explorer] = []
    costs = _build_cost_charts(study, stage="test_sweep") or _build_cost_charts(
        study, stage="sweep", split="validation"
    )
    if layers := study.query_rows("mask_outcomes", stage="layers", scope="layers"):
        parts.append(
            build_explorer(
                "layerdrop",
                "Switch layers on and off",
                _build_layer_ablation_widget_data(study, layers),
                costs,
            )
        )
    else:
        parts += ["The layer switches appear once the stage `layers` has run, after the opening.", *costs]
    parts += [
        *results.build_latency_charts(study),
        *build_resilience_explorer(study),
        *results.build_resilience_charts(study),
    ]
    parts += [*results.build_gradient_predictor_charts(study), *results.build_routing_charts(study)]
    return Section(
        "Deleting layers",
        [*parts, *results.build_learning_rate_tables(study), *results.build_counterexample_tables(study)],
    )


def _build_layer_ablation_widget_data(study: StudyReader, rows: list[Row]) -> dict[str, Any]:
    """Return the data for the report's widget that switches layers on and off, from the mask outcome `rows`.

    Each score is a list indexed by layer mask. The example images are the first of each class, whatever their
    predictions.
    """
    split = rows[0]["split"]  # in a rehearsal, this is the stand-in split
    labels = study.reader.arrays(rows[0]["arrays_sha256"])["labels"]
    classes, sizes = np.unique(labels, return_counts=True)
    example_indices = np.concatenate([np.flatnonzero(labels == c)[:EXAMPLES_PER_CLASS] for c in classes])
    columns = ", ".join((*_STATE, "mask", "label", *_SCORES))
    by_class = group_rows(study.query_rows("class_outcomes", columns, stage="layers"), *_STATE, "label")
    policies = group_rows(study.query_rows("policy_outcomes", stage="evaluate"), *_STATE)
    states = []
    for state, state_rows in group_rows(rows, *_STATE).items():
        stored = study.reader.arrays(state_rows[0]["arrays_sha256"])
        states.append(
            dict(zip(_STATE, state, strict=True))
            | _build_columns_sorted_by_mask(state_rows, (*_SCORES, "macs"))
            | {
                "classes": [
                    _build_columns_sorted_by_mask(by_class[*state, label], _SCORES)
                    for label in classes.tolist()
                ],
                "predictions": stored["predictions"][np.argsort(stored["masks"])][:, example_indices],
                "policies": {
                    row["name"]: {score: row[score] for score in _POLICY_SCORES}
                    for row in sorted(policies.get(state, ()), key=lambda row: row["name"])
                },
            }
        )
    return {
        "split": split,
        "classes": [{"label": label, "n": n} for label, n in zip(classes, sizes, strict=True)],
        "examples": _encode_examples(study, split, example_indices.tolist()),
        "states": sorted(states, key=lambda state: state["seed"]),
    }


def _encode_examples(study: StudyReader, split: str, indices: list[int]) -> list[Row]:
    if (data := study.load_split(split)) is None:
        return []
    return [
        {"index": i, "label": data["label"][i], "src": encode_image_url(data["image"][i], data["white"][i])}
        for i in indices
    ]


def _build_columns_sorted_by_mask(rows: list[Row], columns: Sequence[str]) -> dict[str, list[Any]]:
    ordered = sorted(rows, key=lambda row: row["mask"])
    return {column: [row[column] for row in ordered] for column in columns}


def _build_cost_charts(study: StudyReader, **sweep: str) -> list[Chart]:
    """Return a chart of mean accuracy against compute cost for each training method and kind of checkpoint.

    The keywords in `sweep` filter the rows of the view `mask_outcomes`. In the browser, layerdrop.js redraws
    the chart for a single seed.
    """
    outcomes = study.query_rows("policy_outcomes", stage="evaluate") if sweep["stage"] == "test_sweep" else []
    policies = group_rows((row for row in outcomes if row["name"] != "full"), "arm", "endpoint")
    states = group_rows(study.query_rows("mask_outcomes", **sweep), "arm", "endpoint")
    charts = []
    for arm, endpoint in sorted(states, key=lambda state: (state[1] != "selected", state[0])):
        rows = states[arm, endpoint]
        full = max(row["macs"] for row in rows)
        masks = group_rows((row | {"cost": row["macs"] / full} for row in rows), "bits")
        cost, accuracy = zip(*map(_compute_mean_point, masks.values()), strict=True)
        series = [Series("16 branch masks", cost, accuracy, tips=list(masks), faint=True)]
        for policy, policy_rows in sorted(group_rows(policies.get((arm, endpoint), ()), "name").items()):
            x, y = _compute_mean_point(policy_rows)
            series.append(Series(policy, [x], [y]))
        axes = "MACs, % of the full network", f"{rows[0]['split']} accuracy, %"
        note = "Means over seeds. MACs are counted, not timed."
        charts.append(Chart("Accuracy against cost", *axes, series, f"{arm}, {endpoint}", note))
    return charts


def _compute_mean_point(rows: list[Row]) -> tuple[float, float]:
    return 100 * fmean(row["cost"] for row in rows), 100 * fmean(row["accuracy"] for row in rows)
