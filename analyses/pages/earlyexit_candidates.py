"""Chart each early-exit rule's candidate thresholds on calibration data, and mark the selected ones."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from analyses.earlyexit.certified import RISKS
from analyses.earlyexit.sweeps import GATES
from analyses.pages.study import Row, StudyReader
from sealbook import Chart, Series

SKIPPED_AXIS_LABEL = "blocks skipped, % (a projection, not a time)"
_FIXED = "fixed depths"
_RULES = (*GATES, "review", _FIXED)
_LINE_POINTS = 20  # A line this long is drawn without markers, which could be mistaken for candidates.


@dataclass(frozen=True)
class HeadCandidates:
    """The candidate early-exit policies for one kind of classifier head, and those selected from them.

    Attributes:
        candidates: Each candidate's rule, parameters and measures on the calibration split.
        specs: The selected policies, by name.
        timed: The name of the policy whose latency was measured, or None if that policy uses another head.
    """

    name: str
    candidates: list[Row]
    specs: dict[str, Row]
    timed: str | None

    @property
    def timed_rule(self) -> str | None:
        """The name of the rule that the policy `timed` applies, or None if `timed` is None."""
        return self.timed and _get_rule_name(self.timed)

    def get_tolerance(self, rule: str) -> float:
        """Return the error rate limit under which the thresholds of the decision rule `rule` were selected.

        Policies that always stop at the same model block were not selected under a limit. For them, the
        result is the limit of the early-exit rules.
        """
        return float(self.specs[GATES[0] if rule == _FIXED else rule]["tolerance"])

    def find_candidate(self, policy: str) -> Row:
        """Return the candidate row with the same rule and parameters as the policy named `policy`."""
        expected = self.specs[policy]["rule"], self.specs[policy]["parameters"]
        return next(
            candidate
            for candidate in self.candidates
            if (candidate["rule"], _parse_parameters(candidate)) == expected
        )

    def label_chosen_policies(self, rule: str) -> dict[str, str]:
        """Return a legend label, by policy name, for each policy chosen from the candidates of `rule`."""
        if rule == _FIXED:
            return {self.timed: "timed"} if self.timed and self.timed_rule == rule else {}
        labels = {
            rule: "chosen",
            f"certified_{rule}": "certified",
            f"certified_both_{rule}": "both certified",
        }
        return {
            name: label + (", timed" if name == self.timed else "")
            for name, label in labels.items()
            if name in self.specs
        }


def build_candidate_charts(study: StudyReader, timed: Mapping[str, str]) -> Iterator[Chart]:
    """Yield a chart of the candidate thresholds for each kind of classifier head and each decision rule.

    Args:
        timed: A mapping from a classifier head's name to the name of its policy whose latency was measured.
            The chart for that head and that policy's rule comes first.
    """
    saved = study.query_rows("artifacts", "arm, sha256", stage="choose", name="candidates")
    for row in sorted(saved, key=lambda row: (row["arm"] not in timed, row["arm"])):
        table, policies = study.reader.arrays(row["sha256"]), study.query_rows("policies", arm=row["arm"])
        values = zip(*(column.tolist() for column in table.values()), strict=True)
        candidates = [dict(zip(table, row_values, strict=True)) for row_values in values]
        specs = {policy["name"]: json.loads(policy["spec"]) for policy in policies}
        head = HeadCandidates(row["arm"], candidates, specs, timed.get(row["arm"]))
        for rule in sorted(_RULES, key=lambda rule: rule != head.timed_rule):
            yield _build_candidate_chart(head, rule)


def _build_candidate_chart(head: HeadCandidates, rule: str) -> Chart:
    candidates = [candidate for candidate in head.candidates if _get_rule_name(candidate["rule"]) == rule]
    eligible = [candidate for candidate in candidates if candidate["eligible"]]
    series = [
        _build_candidate_series(
            "not eligible",
            rule,
            [candidate for candidate in candidates if not candidate["eligible"]],
            faint=True,
        ),
        _build_candidate_series("eligible", rule, eligible),
    ]
    n, tolerance = candidates[0]["n"], head.get_tolerance(rule)
    if rule == "review":
        axes, limit = ("messages answered, %", "wrong, % of the answers"), 100 * tolerance
        condition = f"answers enough messages, and gets at most {limit:g}% of those wrong"
    else:
        axes, limit = (SKIPPED_AXIS_LABEL, f"added errors, of {n:,.0f} messages"), n * tolerance
        condition = (
            f"adds errors on at most {100 * tolerance:g}% of messages, "
            "and misses no toxic message that full depth blocks"
        )
    notes = [f"Eligible: {len(eligible)} of {len(candidates)}. An eligible candidate {condition}."]
    for name, label in head.label_chosen_policies(rule).items():
        chosen = head.find_candidate(name)
        series.append(_build_candidate_series(label, rule, [chosen]))
        notes.append(f"{label.capitalize()}: {_describe_selected_candidate(head.specs[name], chosen)}.")
    limit_x = np.linspace(0, max(x or 0 for plotted in series for x in plotted.x), _LINE_POINTS).tolist()
    series.append(Series("limit", limit_x, [limit] * len(limit_x), "line"))
    view = f"{head.name} head, {rule}{' (timed)' if rule == head.timed_rule else ''}, calibration"
    return Chart("The candidates", *axes, series, view, " ".join(notes))


def _build_candidate_series(label: str, rule: str, candidates: list[Row], *, faint: bool = False) -> Series:
    """Return a chart series with a point for each of `candidates`, which are threshold settings of `rule`.

    For an early-exit rule, x is the percentage of model blocks skipped, and y is the number of errors added
    to those of the full-depth model. The abstention rule "review" neither skips blocks nor adds errors. For
    it, x is the percentage of messages answered, and y is the percentage of answers that are wrong.

    Args:
        label: The series' name in the legend.
    """
    tips = []
    for candidate in candidates:
        missed = candidate["additional_missed_toxic"]
        tips.append(
            _format_candidate_parameters(candidate)
            + (f", misses {missed:,.0f} that full depth blocks" if missed else "")
        )
    if rule == "review":
        x = [100 * candidate["coverage"] for candidate in candidates]
        y = [
            100 * (1 - candidate["covered_accuracy"]) if candidate["answered"] else None
            for candidate in candidates
        ]
    else:
        x = [100 * candidate["projected_skipped"] for candidate in candidates]
        y = [candidate["added_errors"] for candidate in candidates]
    return Series(label, x, y, tips=tips, faint=faint)


def _describe_selected_candidate(spec: Row, chosen: Row) -> str:
    certificate = spec.get("certificate")
    limit = f", under its own {_describe_limits(certificate)}" if certificate else ""
    if spec.get("fallback") or (certificate and certificate["choice"] is None):
        fallback = "reviews every message" if chosen["rule"] == "review" else "runs every block"
        return f"none passed{limit}, so it {fallback}"
    return _format_candidate_parameters(chosen) + limit


def _describe_limits(certificate: Row) -> str:
    if "risks" not in certificate:
        return f"limit of {100 * certificate['alpha']:g}%"
    added, missed = (100 * certificate["risks"][risk]["alpha"] for risk in RISKS)
    return f"limits of {added:g}% added errors and {missed:g}% of toxic messages newly missed"


def _get_rule_name(policy: str) -> str:
    rule = policy.removeprefix("certified_").removeprefix("both_")
    return rule if rule in _RULES else _FIXED


def _format_candidate_parameters(candidate: Row) -> str:
    return str(candidate["parameters"] or candidate["rule"])


def _parse_parameters(candidate: Row) -> dict[str, float]:
    pairs = (word.split("=") for word in candidate["parameters"].split())
    return {name: float(value) for name, value in pairs}
