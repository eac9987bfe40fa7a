"""Build the halfdrop study's report section, on the effects of dropping residual branches in training."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise, product
from statistics import fmean
from typing import Any

import numpy as np

from analyses.halfdrop.measures import Measures, compare_to_reference
from analyses.halfdrop.outcomes import SeedOutcomes
from analyses.halfdrop.subsets import (
    BASELINE,
    BRANCHES,
    ENDPOINTS,
    SUBSETS,
    add_branch,
    format_arm_name,
    format_order_name,
    list_prefix_subsets,
    list_subsets_without_branch,
)
from analyses.pages.explorers import build_explorer
from analyses.pages.halfdrop_galleries import build_example_image_data
from analyses.pages.halfdrop_scaling import build_calibration_report_section, build_temperature_report_section
from analyses.pages.study import Row, StudyReader, build_interval_series, group_rows, scale_column
from sealbook import Chart, Interval, Reader, Section, Series, interval

# For each measure's name in the results: its axis label, and the factor that converts it to that axis's unit.
MEASURES = {
    "accuracy": ("accuracy, %", 100),
    "accuracy_change_pp": ("accuracy change, pp", 1),
    "ce": ("cross-entropy", 1),
}
_CHANGES = ("accuracy_change_pp", "ce_change", "harm_rate", "repair_rate")
_SUBSET_BY_ARM = {format_arm_name(subset): subset for subset in SUBSETS}
# A step is a subset and the one before it in some order, which lacks one of its branches.
_STEPS = sorted(
    (add_branch(before, branch), before)
    for branch in BRANCHES
    for before in list_subsets_without_branch(branch)
)
_COMPARISONS = sorted({*_STEPS, *((subset, BASELINE) for subset in SUBSETS[1:])})
_INTRODUCTION = (
    "Each subset is a network of its own, trained with those branches dropped half the time. "
    "Every evaluation runs all six layers: nothing is deleted at inference."
)


def section(reader: Reader, name: str) -> Section:
    """Build the halfdrop section of the report for the study `name`, from the stages that have run."""
    study, title = StudyReader(reader, name), "Dropping branches in training"
    if not (chosen := study.query_rows("policies", "spec", stage="order", name="order")):
        return Section(title, [_INTRODUCTION, "The orders appear once the stage `order` has run."])
    spec = json.loads(chosen[0]["spec"])
    frozen = format_order_name(tuple(spec["order"]))
    development = [
        *build_temperature_report_section(study),
        _build_order_chart(study, frozen),
        _build_time_saved_chart(study),
    ]
    if not study.query_results("count_accuracy"):
        return Section(title, [_INTRODUCTION, "The comparison of subsets follows the opening.", *development])

    split = study.query_rows("mask_outcomes", "split, n", stage="evaluate")[0]
    views = list(product(ENDPOINTS, MEASURES))
    outcomes = {endpoint: _read_outcomes(study, endpoint) for endpoint in ENDPOINTS}
    data = {
        **split,
        "frozen": frozen,
        "orders": [score["order"] for score in spec["scores"]],
        "views": [*views, *product(ENDPOINTS, ["step_change_pp"])],
        "changes": _read_network_comparisons(study),
        "classes": {endpoint: _build_class_tables(seeds) for endpoint, seeds in outcomes.items()},
        **build_example_image_data(study, split["split"], outcomes, _COMPARISONS),
    }
    charts = [
        _build_metric_by_branch_count_chart(study, *view, tuple(spec["order"]), split["split"])
        for view in views
    ]
    charts += [
        _build_added_branch_accuracy_chart(study, endpoint, tuple(spec["order"]), split["split"])
        for endpoint in ENDPOINTS
    ]
    subset_explorer = build_explorer(
        "halfdrop", "Quality against the number of droppable branches", data, charts
    )
    return Section(
        title,
        [
            _INTRODUCTION,
            subset_explorer,
            *build_calibration_report_section(study, split["split"]),
            *development,
        ],
    )


def _build_metric_by_branch_count_chart(
    study: StudyReader, endpoint: str, measure: str, frozen: tuple[int, ...], split: str
) -> Chart:
    """Return a chart of `measure` against the number of branches that were randomly skipped in training.

    The chart's first series has one point for each subset of skipped branches. These points must be sorted by
    the subset's bit mask, because halfdrop.js uses the mask as an index.

    Args:
        endpoint: The checkpoint to show: "selected" or "final".
        frozen: The sequence of branches chosen on validation data. A line joins the points of its prefixes.
        split: The name of the split, for the axis label.
    """
    axis, factor = MEASURES[measure]
    counts, subsets = (
        [row for row in study.query_results(f"{family}_{measure}") if row["endpoint"] == endpoint]
        for family in ("count", "subset")
    )
    values = scale_column(sorted(subsets, key=lambda row: _SUBSET_BY_ARM[row["arm"]]), "estimate", factor)
    means, low, high = (scale_column(counts, column, factor) for column in ("estimate", "low", "high"))
    path = list_prefix_subsets(frozen)
    series = [
        Series(
            "each subset",
            [_compute_x_position(s) for s in SUBSETS],
            values,
            tips=list(_SUBSET_BY_ARM),
            faint=True,
        ),
        Series("mean, 95% interval", [row["count"] for row in counts], means, "line", low, high),
        Series(
            f"frozen order {format_order_name(frozen)}",
            range(len(BRANCHES) + 1),
            [values[subset] for subset in path],
            "line",
            tips=[format_arm_name(subset) for subset in path],
        ),
    ]
    note = "Subsets, drawn beside their count, are averaged within each seed. The interval is over seeds."
    axes = "branches droppable in training", f"{split} {axis}"
    return Chart("Droppable branches", *axes, series, f"{endpoint}, {axis}", note)


def _build_added_branch_accuracy_chart(
    study: StudyReader, endpoint: str, frozen: tuple[int, ...], split: str
) -> Chart:
    """Return a chart of the accuracy change from randomly skipping one more residual branch in training.

    Args:
        endpoint: The checkpoint to show: "selected" or "final".
        frozen: The sequence of branches chosen on validation data. A line joins the changes from adding them
            in turn.
        split: The name of the split, for the axis label.
    """
    rows = {
        (_SUBSET_BY_ARM[row["arm"]], _SUBSET_BY_ARM[row["reference"]]): row
        for row in study.query_results("edge_accuracy_change_pp")
        if row["endpoint"] == endpoint
    }

    def build_series(label: str, x: Sequence[float], steps: list[tuple[int, int]], **style: Any) -> Series:
        tips = [" against ".join(map(format_arm_name, step)) for step in steps]
        return Series(label, x, [rows[step]["estimate"] for step in steps], tips=tips, **style)

    # No step reaches count 0. Its mean is undefined, and keeps the axis that the other views have.
    counts, path = range(len(BRANCHES) + 1), list_prefix_subsets(frozen)
    reaching = [[step for step in _STEPS if step[0].bit_count() == count] for count in counts]
    means = [_average_within_seeds([rows[step] for step in steps]) for steps in reaching]
    centre, low, high = ([getattr(mean, end) for mean in means] for end in ("mean", "low", "high"))
    x_positions = [count + 0.1 + 0.03 * i for count in counts for i in range(len(reaching[count]))]
    all_series = [
        build_series("each step", x_positions, list(chain(*reaching)), faint=True),
        Series("mean, 95% interval", counts, centre, "line", low, high),
        build_series(
            f"frozen order {format_order_name(frozen)}",
            counts[1:],
            [(b, a) for a, b in pairwise(path)],
            style="line",
        ),
    ]
    note = (
        "Steps, drawn beside the count they reach, are averaged within each seed. The interval is over seeds."
    )
    axes = "branches droppable in training", f"{split} accuracy change in a step, pp"
    return Chart("Droppable branches", *axes, all_series, f"{endpoint}, change in a step, pp", note)


def _average_within_seeds(results: list[Row]) -> Interval:
    seeds = defaultdict(list)
    for row in results:
        for seed, value in json.loads(row["by_seed"]).items():
            seeds[seed].append(value)
    return interval(map(fmean, seeds.values()))


def _compute_x_position(subset: int) -> float:
    """Return the x coordinate of the bit mask `subset` in a chart: its number of set bits, plus an offset.

    The offset keeps its point clear of the error bar and of other masks with as many bits.
    """
    earlier = sum(other.bit_count() == subset.bit_count() for other in range(subset))
    return subset.bit_count() + 0.1 + 0.05 * earlier


def _read_network_comparisons(study: StudyReader) -> dict[str, dict[str, list[float | None]]]:
    """Return the results that compare two trained networks, as {key: {measure: [estimate, low, high]}}.

    A key is "ENDPOINT SUBSET REFERENCE": the kind of checkpoint, and the two networks' branch bit masks.
    """
    changes: dict[str, dict[str, list[float | None]]] = defaultdict(dict)
    for family, measure in product(("subset", "edge"), ("accuracy", *_CHANGES)):
        for row in study.query_results(f"{family}_{measure}"):
            reference = _SUBSET_BY_ARM.get(row.get("reference", ""), BASELINE)
            key = f"{row['endpoint']} {_SUBSET_BY_ARM[row['arm']]} {reference}"
            changes[key][measure] = [row["estimate"], row["low"], row["high"]]
    return changes


def _read_outcomes(study: StudyReader, endpoint: str) -> dict[int, SeedOutcomes]:
    rows = study.query_rows("mask_outcomes", "arm, seed, arrays_sha256", stage="evaluate", endpoint=endpoint)
    outcomes = {}
    for seed, seed_rows in sorted(group_rows(rows, "seed").items()):
        ordered = sorted(seed_rows, key=lambda row: _SUBSET_BY_ARM[row["arm"]])
        runs = [study.reader.arrays(row["arrays_sha256"]) for row in ordered]
        predictions, ce = (np.concatenate([run[name] for run in runs]) for name in ("predictions", "ce"))
        outcomes[seed] = SeedOutcomes(runs[0]["labels"], predictions, ce)
    return outcomes


def _build_class_tables(seeds: Mapping[int, SeedOutcomes]) -> dict[str, list[list[float | None]]]:
    """Return a table of per-class accuracy changes for each pair of networks that the report compares.

    A network is identified by the bit mask of the branches that were randomly skipped in its training. A
    table's key is the masks of the network and of its reference network, joined by a space.

    Args:
        seeds: The per-example outcomes of all networks, by seed. The stored per-class results cannot be used
            instead, because their only reference is the network that skipped no branch.
    """
    tables = defaultdict(list)
    for label in np.unique(next(iter(seeds.values())).labels).tolist():
        class_outcomes = [outcomes.select_class(label) for outcomes in seeds.values()]
        for subset, reference in _COMPARISONS:
            comparisons = [compare_to_reference(outcomes, subset, reference) for outcomes in class_outcomes]
            tables[f"{subset} {reference}"].append([label, *_build_class_row(comparisons)])
    return tables


def _build_class_row(seeds: list[Measures]) -> list[float | None]:
    rates = [
        interval(measures[name] for measures in seeds).mean
        for name in ("accuracy", "harm_rate", "repair_rate")
    ]
    change = interval(measures["accuracy_change_pp"] for measures in seeds)
    return [*rates, change.mean, change.low, change.high]


def _build_order_chart(study: StudyReader, frozen: str) -> Chart:
    rows = sorted(study.query_results("order_error_pct"), key=lambda r: (r["order"] != frozen, r["estimate"]))
    series = [
        build_interval_series(label, series_rows, [row["order"] for row in series_rows])
        for label, series_rows in (("chosen", rows[:1]), ("other orders", rows[1:]))
    ]
    note = "The mean over an order's three intermediate subsets, with its 95% interval over seeds."
    return Chart("The 24 orders on validation", "validation error, %", "", series, note=note)


def _build_time_saved_chart(study: StudyReader) -> Chart:
    measured, nominal = (
        study.query_results("subset_time_saved_pct"),
        study.query_results("subset_nominal_work"),
    )
    projected = [100 * (1 - row["estimate"]) for row in nominal]
    series = [
        build_interval_series("measured, 95% interval", measured, _list_arms(measured)),
        Series("projected from MACs", projected, _list_arms(nominal), faint=True),
    ]
    note = f"Each run timed alone, against subset0. Timed on: {study.describe_hardware('time')}."
    return Chart("Training time saved", "% of a step", "", series, note=note, zero=True)


def _list_arms(rows: list[Row]) -> list[str]:
    return [row["arm"] for row in rows]
