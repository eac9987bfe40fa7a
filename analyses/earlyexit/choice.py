"""The stage `choose`, which selects the thresholds of each early-exit or abstention rule.

It takes the cheapest thresholds whose observed errors and coverage on the calibration split are within fixed
limits. This is the selection method of the published study. It gives no statistical guarantee.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from analyses.earlyexit.measures import Measures, record_measures
from analyses.earlyexit.sweeps import GATES, Sweep
from sealbook import Arrays, InputError, Job, Reference


@dataclass(frozen=True)
class Limits:
    """The limits that a candidate policy must satisfy on the calibration split to be eligible for selection.

    Attributes:
        max_added_error: The largest fraction of messages that an early-exit rule may get wrong while the
            full-depth model gets them right.
        min_coverage: The smallest fraction of messages that the abstention rule must answer.
        min_covered_accuracy: The lowest accuracy that the abstention rule may have on the messages it
            answers.
    """

    max_added_error: float = 0.01
    min_coverage: float = 0.20
    min_covered_accuracy: float = 0.95

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or not 0 <= value <= 1:
                raise InputError(f"choose.{name} is {value!r}. Give a fraction from 0 to 1.")

    def is_early_exit_eligible(self, measures: Measures) -> bool:
        """Return whether an early-exit policy with these `measures` is eligible for selection.

        Its rate of added errors must be at most `max_added_error`, and it must miss no toxic message that the
        full-depth model blocks. Errors that it corrects do not offset those that it adds.
        """
        return (
            measures.added_errors / measures.n <= self.max_added_error
            and measures.additional_missed_toxic == 0
        )

    def is_abstention_eligible(self, measures: Measures) -> bool:
        """Return whether an abstention policy's `measures` meet both minimums: coverage and accuracy."""
        accuracy = measures.covered_accuracy
        return (
            accuracy is not None
            and accuracy >= self.min_covered_accuracy
            and measures.coverage >= self.min_coverage
        )


def select_best_gate(candidates: Sequence[Measures], limits: Limits) -> int:
    """Return the index of the early-exit candidate that runs the fewest blocks and satisfies `limits`.

    Ties go to fewer errors added to those of the full-depth model, then to the lowest index. A result always
    exists, because the candidate that never exits early satisfies any limits.

    Args:
        candidates: The error counts and costs of each threshold setting of one early-exit rule.
    """
    eligible = [i for i, measures in enumerate(candidates) if limits.is_early_exit_eligible(measures)]
    return min(eligible, key=lambda i: (candidates[i].mean_depth, candidates[i].added_errors))


def select_best_abstention_candidate(candidates: Sequence[Measures], limits: Limits) -> int | None:
    """Return the index of the abstention candidate that answers the most messages within `limits`.

    Ties go to the lowest index, which has the lowest threshold. The result is None if no candidate satisfies
    `limits`.
    """
    eligible = [i for i, measures in enumerate(candidates) if limits.is_abstention_eligible(measures)]
    return max(eligible, key=lambda i: candidates[i].coverage, default=None)


def select_candidates(sweep: Sweep, limits: Limits) -> dict[str, tuple[int, dict[str, object]]]:
    """Select one threshold setting for each decision rule, subject to the error and coverage `limits`.

    An early-exit rule gets the setting that runs the fewest model blocks. The abstention rule "review" gets
    the setting that answers the most messages. Any other rule gets its first candidate.

    Args:
        sweep: The predictions and exit depths of all candidate policies on one split.

    Returns:
        A dict from rule name to (index in `sweep.policies`, details). For early-exit rules and "review", the
        details have `tolerance`, the error rate limit. For "review" they also have `fallback`, which is True
        if no setting satisfied `limits`, so that the selected policy always abstains.
    """
    measures = sweep.measure_candidates()
    chosen: dict[str, tuple[int, dict[str, object]]] = {}
    for rule in dict.fromkeys(policy["rule"] for policy in sweep.policies):
        members = sweep.list_rule_indices(rule)
        candidates = [measures[i] for i in members]
        if rule in GATES:
            chosen[rule] = (
                members[select_best_gate(candidates, limits)],
                {"tolerance": limits.max_added_error},
            )
        elif rule == "review":
            best = select_best_abstention_candidate(candidates, limits)
            index = sweep.always_abstain_index if best is None else members[best]
            tolerance = round(1 - limits.min_covered_accuracy, 12)
            chosen[rule] = index, {"tolerance": tolerance, "fallback": best is None}
        else:
            chosen[rule] = members[0], {}
    return chosen


def build_candidate_table(sweep: Sweep, limits: Limits, chosen: Sequence[int]) -> Arrays:
    """Return a table with one row for each candidate policy in `sweep`, as a dict of column arrays.

    The columns are the rule, its parameters, whether it satisfies `limits`, whether its index is in `chosen`,
    and each field of `Measures`. An undefined measure is NaN.
    """
    measures = sweep.measure_candidates()
    rules = [policy["rule"] for policy in sweep.policies]
    eligible = [
        limits.is_abstention_eligible(m) if rule == "review" else limits.is_early_exit_eligible(m)
        for rule, m in zip(rules, measures, strict=True)
    ]
    parameters = [" ".join(f"{k}={v}" for k, v in policy["parameters"].items()) for policy in sweep.policies]
    return {
        "rule": np.array(rules),
        "parameters": np.array(parameters),
        "eligible": np.array(eligible),
        "chosen": np.isin(np.arange(len(measures)), chosen),
        **{f.name: np.array([getattr(m, f.name) for m in measures], dtype=float) for f in fields(Measures)},
    }


def _write_outcomes(job: Job, split: str, sweep: Sweep, chosen: dict[str, int]) -> None:
    measures = sweep.measure_candidates()
    for name, index in chosen.items():
        job.policy_outcome(
            name,
            split,
            labels=sweep.labels,
            predictions=sweep.prediction[index],
            cost=sweep.depth[index] / sweep.exits[-1],
            reference=Reference("full", sweep.prediction[sweep.full_depth_index]),
            extra={"id": sweep.id, "depth": sweep.depth[index]},
            seed=sweep.seed,
        )
        record_measures(job, sweep.seed, name, split, measures[index], sweep.depth[index], sweep.exits)


def choose(job: Job) -> None:
    """Select the thresholds of each early-exit or abstention rule, and record them as policies.

    The selection uses the calibration split, and the error and coverage limits in the job's parameters. Each
    policy's outcomes on the splits `tune` and `calibration`, and a table of all candidate thresholds, are
    recorded too.
    """
    limits = Limits(**{field.name: job.params[field.name] for field in fields(Limits)})
    sweeps = {s: Sweep.from_arrays(job.input(f"{s}_sweep").load("sweep")) for s in ("tune", "calibration")}
    calibration = sweeps["calibration"]
    chosen = {}
    for name, (index, selection_details) in select_candidates(calibration, limits).items():
        job.policy(name, calibration.policies[index] | selection_details, seed=calibration.seed)
        chosen[name] = index
    job.save("candidates", build_candidate_table(calibration, limits, list(chosen.values())))
    for split, sweep in sweeps.items():
        _write_outcomes(job, split, sweep, chosen)
