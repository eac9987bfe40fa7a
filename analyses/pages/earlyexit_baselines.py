"""Build the report's comparison of baseline classifiers, such as TF-IDF, with the early-exit model."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from analyses.pages.study import Row, StudyReader, group_rows
from sealbook import Chart, Series, Table

_NAMES = {"tfidf": "TF-IDF", "own_answer": "The model's own answer"}
_COUNTS = {"correct": "correct", "missed_toxic": "missed toxic", "false_blocks": "false blocks"}


@dataclass(frozen=True)
class AccuracyGap:
    """A baseline classifier's accuracy minus another classifier's, in percentage points.

    Attributes:
        comparator: The description of the other classifier.
        low: The lower end of the paired 95% confidence interval, whose upper end is `high`.
    """

    comparator: str
    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:+.1f} [{self.low:+.1f}, {self.high:+.1f}] against {self.comparator}"


def describe_accuracy_gaps(baseline: str, n: int, gaps: Sequence[AccuracyGap]) -> str:
    """Return sentences that say whether the classifier named `baseline` is more accurate than the others.

    Args:
        n: The number of messages that were classified.
        gaps: Its accuracy difference from each other classifier. The text says which are statistically
            significant.
    """
    sample_phrase = f"on these {n:,} messages"
    if all(gap.estimate > 0 for gap in gaps):
        outcome = f"{baseline} wins {sample_phrase}."
    elif all(gap.estimate < 0 for gap in gaps):
        outcome = f"{baseline} loses {sample_phrase}."
    elif beaten := [gap.comparator for gap in gaps if gap.estimate > 0]:
        outcome = f"{baseline} wins against {' and '.join(beaten)} {sample_phrase}, but not against the rest."
    else:
        outcome = f"{baseline} at best ties {sample_phrase}."
    significant = [gap.comparator for gap in gaps if gap.low > 0 or gap.high < 0]
    if len(significant) == len(gaps):
        certainty = "No interval includes zero, so chance in the draw of messages is an unlikely cause."
    elif significant:
        certainty = (
            f"Zero is outside the interval only for {' and '.join(significant)}. The rest may be chance."
        )
    else:
        certainty = "Every interval includes zero, so these messages are too few to show which is better."
    figures = "; ".join(map(str, gaps))
    difference = f"The difference in points of accuracy, with its paired 95% interval, is {figures}."
    return f"{outcome} {difference} {certainty}"


def build_baseline_report_section(study: StudyReader, split_label: str) -> Iterator[str | Table | Chart]:
    """Yield the text, table and charts that compare the baseline classifiers with the early-exit model.

    Until the baselines have held-out results, it yields at most a note that a baseline is unavailable.

    Args:
        split_label: The name to show for the held-out split.
    """
    for row in study.query_rows("policies", "spec", name="own_answer"):
        if cause := json.loads(row["spec"]).get("unavailable"):
            yield f"The model's own answer is left out of the baselines, because {cause}."
    sizes = {row["baseline"]: int(row["estimate"]) for row in study.query_results("baseline_n")}
    if not sizes:
        return
    gaps = _read_accuracy_gaps(study)
    prefix = "" if split_label == "test" else f"In the {split_label}: "
    for name, n in sizes.items():
        yield prefix + describe_accuracy_gaps(_NAMES[name], n, gaps[name])
    yield _build_baseline_table(study, split_label)
    for name, baseline_gaps in gaps.items():
        columns = ([gap.estimate for gap in baseline_gaps], [gap.comparator for gap in baseline_gaps])
        series = Series(
            _NAMES[name],
            *columns,
            low=[gap.low for gap in baseline_gaps],
            high=[gap.high for gap in baseline_gaps],
        )
        note = "Paired 95% intervals over messages, each on its own. The heads have one seed."
        axis, view = "baseline minus head, points of accuracy", f"{_NAMES[name]}, {split_label}"
        yield Chart("Baselines against the heads", axis, "", [series], view, note, zero=True)


def _format_comparator(row: Row) -> str:
    policy = "at full depth" if row["policy"] == "full" else f"with the timed {row['policy']} rule"
    return f"the {row['arm']} head {policy}"


def _read_accuracy_gaps(study: StudyReader) -> dict[str, list[AccuracyGap]]:
    gaps: dict[str, list[AccuracyGap]] = {}
    for rows in zip(
        *(study.query_results(f"baseline_gap{end}") for end in ("", "_low", "_high")), strict=True
    ):
        points = (100 * row["estimate"] for row in rows)
        gaps.setdefault(rows[0]["baseline"], []).append(AccuracyGap(_format_comparator(rows[0]), *points))
    return gaps


def _build_baseline_table(study: StudyReader, split_label: str) -> Table:
    paths = group_rows(study.query_results("mean_ms"), "path")
    times = {"tfidf": study.query_results("tfidf_ms"), "own_answer": paths.get("full", [])}
    rows: dict[str, Row] = {}
    timed: dict[str, list[Row]] = {}
    for measure, column in _COUNTS.items():
        for row in study.query_results(f"baseline_{measure}"):
            rows.setdefault(_NAMES[row["baseline"]], {})[column] = int(row["estimate"])
            timed[_NAMES[row["baseline"]]] = times[row["baseline"]]
        heads = {(row["arm"], row["policy"]): row for row in study.query_results(measure, stage="report")}
        for key, (row, *_) in group_rows(study.query_results("baseline_gap"), "arm", "policy").items():
            name = _format_comparator(row).capitalize()
            rows.setdefault(name, {})[column] = int(heads[key]["estimate"])
            timed[name] = paths.get("full" if row["policy"] == "full" else "early", [])
    batches = sorted({row["batch"] for timings in timed.values() for row in timings})
    for name, timings in timed.items():
        milliseconds = {row["batch"]: row["estimate"] for row in timings}
        rows[name] |= {f"ms, batch {batch}": milliseconds.get(batch) for batch in batches}
    note = (
        "Times are for one message. The own answer and the heads at full depth run the same blocks, so they "
        "share one measured time. TF-IDF runs on the CPU. A message sent to REVIEW is not correct."
    )
    table_rows = [{"classifier": name, **row} for name, row in rows.items()]
    return Table(f"Baselines and heads, {split_label}", table_rows, note)
