"""Build the halfdrop report's text and charts on temperature scaling, if the study fitted temperatures."""

import json
from itertools import product

import numpy as np

from analyses.halfdrop.calibration import BIN_COUNT, MAX_TEMPERATURE, MIN_TEMPERATURE, ReliabilityBins
from analyses.halfdrop.gap import describe_cross_entropy_difference
from analyses.halfdrop.scaling import SCALINGS
from analyses.halfdrop.subsets import BASELINE, EVERY_BRANCH, format_arm_name
from analyses.pages.study import Row, StudyReader, build_interval_series
from sealbook import Arrays, Chart, Series

_ENDPOINTS = ("final", "selected")  # The question is about the final networks, so their view comes first.
_COMPARED = (BASELINE, EVERY_BRANCH)
_CHANGES = {"before": "subset_ce_change", "after": "ce_change_scaled"}
_QUESTION = (
    "Is a worse cross-entropy only overconfidence? Scaling divides each run's logits by its own frozen "
    "temperature, which changes its confidence and none of its answers. The intervals here are 95% intervals "
    "over seeds alone."
)


def build_temperature_report_section(study: StudyReader) -> list[str | Chart]:
    """Return report text and charts on the temperatures that were fitted to calibrate each run's logits.

    The temperatures are fitted on validation data, so they can be shown before the opening. The list is empty
    if the study has none.
    """
    if not (fitted := _read_temperatures(study)):
        return []
    charts = []
    for endpoint in _ENDPOINTS:
        endpoint_rows = [row for row in fitted if row["endpoint"] == endpoint]
        series = [
            _build_temperature_series("each seed", endpoint_rows),
            _build_temperature_series("at a bound", [row for row in endpoint_rows if row["bound"]]),
        ]
        note = "Above 1, the network was overconfident on validation. Below 1, it was underconfident."
        nonempty_series = [item for item in series if item.x]
        charts.append(Chart("Frozen temperatures", "temperature", "", nonempty_series, endpoint, note))
    limits = f"a bound of [{MIN_TEMPERATURE:g}, {MAX_TEMPERATURE:g}]"
    count = sum(bool(row["bound"]) for row in fitted)
    bound_summary = f"None is at {limits}."
    if count:
        bound_summary = f"{count} stopped at {limits}, so scaling may fall short for those runs."
    return [
        f"{len(fitted)} temperatures were fitted on validation, one a run and endpoint. {bound_summary}",
        *charts,
    ]


def build_calibration_report_section(study: StudyReader, split: str) -> list[str | Chart]:
    """Return report text and charts that compare calibration before and after temperature scaling.

    The list is empty if the study has not recorded the comparison. `split` is the name to show for the
    evaluated split.
    """
    changes = {scaling: study.query_results(name) for scaling, name in _CHANGES.items()}
    bins = {
        endpoint: artifact
        for endpoint in _ENDPOINTS
        if (artifact := study.load_artifact("compare", f"reliability_{endpoint}")) is not None
    }
    if not bins:
        return []
    fitted = _read_temperatures(study)
    return [
        _QUESTION,
        *(_describe_endpoint_gap(changes, fitted, endpoint, split) for endpoint in bins),
        *(_build_cross_entropy_change_chart(changes, endpoint, split) for endpoint in bins),
        *(
            _build_reliability_diagram(bins[endpoint], endpoint, scaling, split)
            for endpoint, scaling in product(bins, SCALINGS)
        ),
        *(_build_bin_size_chart(endpoint_bins, endpoint, split) for endpoint, endpoint_bins in bins.items()),
    ]


def _read_temperatures(study: StudyReader) -> list[Row]:
    rows = study.query_rows("policies", "arm, seed, endpoint, spec", stage="order", name="temperature")
    rows.sort(key=lambda row: (int(row["arm"].removeprefix("subset")), row["seed"]))
    return [row | json.loads(row["spec"]) for row in rows]


def _build_temperature_series(label: str, rows: list[Row]) -> Series:
    values, arms = ([row[column] for row in rows] for column in ("temperature", "arm"))
    return Series(label, values, arms, tips=[f"seed {row['seed']}" for row in rows])


def _describe_endpoint_gap(
    changes: dict[str, list[Row]], fitted: list[Row], endpoint: str, split: str
) -> str:
    reference, arm = map(format_arm_name, _COMPARED)
    before, after = (
        json.loads(row["by_seed"])
        for scaling in SCALINGS
        for row in changes[scaling]
        if (row["endpoint"], row["arm"]) == (endpoint, arm)
    )
    description = describe_cross_entropy_difference(list(before.values()), [after[seed] for seed in before])
    if any(row["bound"] for row in fitted if row["endpoint"] == endpoint and row["arm"] in (arm, reference)):
        description += " A temperature in this comparison is at a bound, so the scaled figures may mislead."
    return f"At `{endpoint}`, {arm} minus {reference} in {split} cross-entropy is {description}"


def _build_cross_entropy_change_chart(changes: dict[str, list[Row]], endpoint: str, split: str) -> Chart:
    series = []
    for scaling, rows in changes.items():
        endpoint_rows = [
            row for row in rows if row["endpoint"] == endpoint and row["arm"] != format_arm_name(BASELINE)
        ]
        series.append(
            build_interval_series(f"{scaling} scaling", endpoint_rows, [row["arm"] for row in endpoint_rows])
        )
    axis = f"{split} cross-entropy, minus that of {format_arm_name(BASELINE)}"
    note = "Means over seeds, with 95% intervals that are not corrected for the number of subsets."
    return Chart("Cross-entropy before and after scaling", axis, "", series, endpoint, note, zero=True)


def _pool_bins(bins: Arrays, scaling: str, subset: int) -> ReliabilityBins:
    """Return one network's non-empty reliability diagram bins, summed over seeds.

    Args:
        bins: Arrays of per-bin sums, as [scaling, subset, seed, bin].
        scaling: "before" or "after" temperature scaling.
        subset: The bit mask of the branches that were droppable in the network's training.
    """
    sums = [
        bins[name][SCALINGS.index(scaling), subset].sum(0) for name in ("images", "correct", "confidence")
    ]
    return ReliabilityBins(*(total[sums[0] > 0] for total in sums))


def _build_reliability_diagram(bins: Arrays, endpoint: str, scaling: str, split: str) -> Chart:
    series = [Series("perfect calibration", [0, 100], [0, 100], "line", faint=True)]
    for subset in _COMPARED:
        pooled = _pool_bins(bins, scaling, subset)
        x, y = ((100 * total / pooled.images).tolist() for total in (pooled.confidence, pooled.correct))
        tips = [f"n = {count:,}" for count in pooled.images]
        # A long line has no marks to hover over, so the points are a series of their own.
        series += [
            Series(format_arm_name(subset), x, y, "line"),
            Series(format_arm_name(subset), x, y, tips=tips),
        ]
    note = (
        f"{BIN_COUNT} equal bins of confidence, with the seeds pooled. Below the diagonal is overconfident. "
        "A bin with few predictions is noisy, and counts for little in the calibration error."
    )
    axes = "mean confidence in the bin, %", f"{split} accuracy in the bin, %"
    return Chart("Reliability diagram", *axes, series, f"{endpoint}, {scaling} scaling", note)


def _build_bin_size_chart(bins: Arrays, endpoint: str, split: str) -> Chart:
    series = []
    centres = (100 * (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT).tolist()
    for (index, scaling), subset in product(enumerate(SCALINGS), _COMPARED):
        counts = [count or None for count in bins["images"][index, subset].sum(0).tolist()]
        series.append(Series(f"{format_arm_name(subset)}, {scaling} scaling", centres, counts))
    axes = "middle of the bin of confidence, %", f"{split} predictions"
    note = "The predictions behind each point of the reliability diagram, summed over seeds."
    return Chart("Predictions in each bin", *axes, series, endpoint, note, log=True)
