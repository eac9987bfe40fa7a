"""Build the early-exit study's report section: baselines, errors, exit depths, latency and combined rules.

It never reads the text of the classified messages.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from analyses.pages.earlyexit_baselines import build_baseline_report_section
from analyses.pages.earlyexit_candidates import SKIPPED_AXIS_LABEL, build_candidate_charts
from analyses.pages.earlyexit_cascade import build_cascade_tables
from analyses.pages.study import Row, StudyReader, build_interval_series, group_rows
from sealbook import Chart, Reader, Section, Series, Table

_REVIEW_NOTE = "A message sent to REVIEW is not an error."
_MEASURES = ("n", "answered", "correct", "projected_skipped")


@dataclass(frozen=True)
class HeadResults:
    """The results of all early-exit policies that use one kind of classifier head, on one split.

    Attributes:
        name: The chart label, which names the head and the split.
        policies: Each policy's measures, by policy name.
        exits: Result rows with the number of messages that exit at each depth.
        timed: The name of the policy whose latency was measured, or None if that policy uses another head.
    """

    name: str
    policies: dict[str, Row]
    exits: list[Row]
    timed: str | None


def section(reader: Reader, name: str) -> Section:
    """Build the early-exit section of the report for the study `name`."""
    study = StudyReader(reader, name)
    nominees = (json.loads(row["spec"]) for row in study.query_rows("policies", "spec", name="timed"))
    timed = {spec["head"]: spec["policy"] for spec in nominees}
    held_out = _describe_held_out_split(study)
    views = list(_generate_head_results(study, timed, held_out))
    parts: list[str | Table | Chart] = [
        "Each rule decides after which block a message leaves the model. This page holds no message text.",
        *build_baseline_report_section(study, held_out),
        *map(_build_error_chart, views),
        *map(_build_exit_chart, views),
        _build_time_chart(study, timed),
        *build_candidate_charts(study, timed),
        *build_cascade_tables(study, held_out),
    ]
    return Section("Leaving early", parts)


def _describe_held_out_split(study: StudyReader) -> str:
    """Return "test", or "rehearsal on SPLIT" if the study was evaluated on a stand-in for the test split.

    The split is read from the policy outcomes, because the results are labelled "test" in both cases.
    """
    used = {row["split"] for row in study.query_rows("policy_outcomes", "split", stage="evaluate")} - {"test"}
    return f"rehearsal on {min(used)}" if used else "test"


def _generate_head_results(
    study: StudyReader, timed: Mapping[str, str], held_out: str
) -> Iterator[HeadResults]:
    """Yield the results of each kind of classifier head on the held-out, calibration and tune splits.

    Args:
        timed: The name of the policy whose latency was measured, keyed by its head. That head comes first.
        held_out: The label to show for the held-out split.
    """
    for stage, split in (("report", "test"), ("choose", "calibration"), ("choose", "tune")):
        heads: dict[str, dict[str, Row]] = defaultdict(lambda: defaultdict(dict))
        for measure in _MEASURES:
            for row in _query_results(study, measure, stage):
                if row["split"] == split:
                    heads[row["arm"]][row["policy"]][measure] = row["estimate"]
        exits = group_rows(_query_results(study, "exits", stage), "arm", "split")
        for head in sorted(heads, key=lambda head: (head not in timed, head)):
            split_label = held_out if stage == "report" else split
            timed_policy = timed.get(head)
            policies = dict(sorted(heads[head].items(), key=lambda item: item[0] != timed_policy))
            rows = sorted(exits[head, split], key=lambda row: row["policy"] != timed_policy)
            yield HeadResults(f"{head} head, {split_label}", policies, rows, timed_policy)


def _query_results(study: StudyReader, name: str, stage: str) -> list[Row]:
    """Return the result rows called `name` from `stage`, followed by those from its counterpart stage.

    The counterpart's name is `stage` plus the suffix `_both`, and its result's name is `name` with the prefix
    `both_`. It reports on the early-exit policies that have statistical bounds on both added errors and
    missed toxic messages.
    """
    return study.query_results(name, stage=stage) + study.query_results(f"both_{name}", stage=f"{stage}_both")


def _build_error_chart(view: HeadResults) -> Chart:
    """Return a scatter chart of each policy's wrong answers against the percentage of blocks that it skips.

    Policies at the same point share a legend entry, so that none is hidden.
    """
    points = defaultdict(list)
    for name, measures in view.policies.items():
        answered = f" ({measures['answered']:,.0f} answered)" if measures["answered"] < measures["n"] else ""
        label = name + (" (timed)" if name == view.timed else "") + answered
        points[100 * measures["projected_skipped"], measures["answered"] - measures["correct"]].append(label)
    series = [Series(" = ".join(names), [skipped], [wrong]) for (skipped, wrong), names in points.items()]
    n = max(measures["n"] for measures in view.policies.values())
    axis = f"wrong answers, of {n:,.0f} messages"
    return Chart("Errors against depth skipped", SKIPPED_AXIS_LABEL, axis, series, view.name, _REVIEW_NOTE)


def _build_exit_chart(view: HeadResults) -> Chart:
    series = [
        Series(
            f"after block {depth}", [row["estimate"] for row in rows], [row["policy"] for row in rows], "bars"
        )
        for depth, rows in sorted(group_rows(view.exits, "depth").items())
    ]
    return Chart("Exits by depth", "messages", "", series, view.name)


def _build_time_chart(study: StudyReader, timed: Mapping[str, str]) -> Chart:
    series = [
        build_interval_series(f"{path} path", rows, [f"batch {row['batch']}" for row in rows])
        for path, rows in group_rows(study.query_results("mean_ms"), "path").items()
    ]
    early = "".join(f"The early path is {policy}, with the {head} head. " for head, policy in timed.items())
    note = f"{early}95% intervals over passes. Timed on: {study.describe_hardware('timing')}."
    return Chart("Measured time", "milliseconds a message", "", series, note=note, zero=True)
