"""Select and measure cascades, which combine an early-exit rule (gate) with an abstention rule (REVIEW).

A cascade applies the gate first. It applies REVIEW only to the messages that reach the last block.
"""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from itertools import product

import numpy as np

from analyses.earlyexit.choice import Limits
from analyses.earlyexit.measures import Measures, compute_measures, measure_outcome
from analyses.earlyexit.sweeps import GATES, Sweep
from sealbook import Job, Reference


def build_cascades(sweep: Sweep, gate: str) -> Sweep:
    """Return the decisions of every cascade: an early-exit policy followed by an abstention policy.

    Each threshold setting of the early-exit rule is paired with each threshold of the abstention rule, and
    the early-exit setting varies slowest. The abstention rule decides only the messages that reach the last
    block. The stored decisions are reused, so the model does not run again.

    Args:
        sweep: The predictions and exit depths of all candidate policies on one split.
        gate: The name of the early-exit rule.
    """
    pairs = list(product(sweep.list_rule_indices(gate), sweep.list_rule_indices("review")))
    gates, reviews = (list(part) for part in zip(*pairs, strict=True))
    policies = [
        {
            "rule": f"cascade_{gate}",
            "parameters": sweep.policies[gate_index]["parameters"]
            | sweep.policies[review_index]["parameters"],
            "exits": sweep.policies[gate_index]["exits"][:-1] + sweep.policies[review_index]["exits"],
        }
        for gate_index, review_index in pairs
    ]
    depth = sweep.depth[gates]
    prediction = np.where(depth == sweep.exits[-1], sweep.prediction[reviews], sweep.prediction[gates])
    return replace(sweep, policies=policies, prediction=prediction, depth=depth)


def select_best_cascade(candidates: Sequence[Measures], limits: Limits) -> int | None:
    """Return the index of the cheapest of `candidates` that satisfies `limits`, or None if none does.

    The cheapest candidate runs the fewest model blocks per message. Ties go to the fewest errors added to
    those of the full-depth model, then to the most messages answered, then to the lowest index.

    Args:
        candidates: The error counts and costs of each cascade, which is an early-exit rule followed by an
            abstention rule.
        limits: The bounds on added errors, on the fraction of messages answered, and on accuracy.
    """
    eligible = [
        i
        for i, m in enumerate(candidates)
        if limits.is_early_exit_eligible(m) and limits.is_abstention_eligible(m)
    ]
    ranks = [(m.mean_depth, m.added_errors, -m.coverage) for m in candidates]
    return min(eligible, key=ranks.__getitem__, default=None)


def choose_cascade(sweep: Sweep, gate: str, limits: Limits) -> tuple[int, bool]:
    """Select the thresholds of a cascade, which is an early-exit rule followed by an abstention rule.

    The selected thresholds run the fewest model blocks per message among those that satisfy `limits`.

    Args:
        sweep: The predictions and exit depths of all candidate policies on one split.
        gate: The name of the early-exit rule.
        limits: The bounds on added errors, on the fraction of messages answered, and on accuracy.

    Returns:
        An index into the policies of `build_cascades(sweep, gate)`, and a flag. The flag is True if no
        cascade satisfied `limits`. The index is then that of the cascade that abstains on every message.
    """
    pairs, full = build_cascades(sweep, gate), sweep.prediction[sweep.full_depth_index]
    decisions = zip(pairs.prediction, pairs.depth, strict=True)
    best = select_best_cascade(
        [compute_measures(sweep.labels, *decision, full, sweep.exits[-1]) for decision in decisions], limits
    )
    if best is not None:
        return best, False
    # Fall back to the pair whose thresholds are all outside 0 to 1, so that no message meets them.
    settings = (policy["parameters"].values() for policy in pairs.policies)
    return next(i for i, values in enumerate(settings) if not any(0 <= value <= 1 for value in values)), True


def _record_measures(job: Job, seed: int, labels: dict[str, str], measures: Measures) -> None:
    """Record each field of `measures` as a result of `job` named `cascade_FIELD`, with these `labels`.

    A cascade combines an early-exit rule with an abstention rule. The prefix keeps its results out of queries
    for the results of either rule alone.
    """
    for name, value in asdict(measures).items():
        note = "nothing was answered" if value is None else None
        job.result(f"cascade_{name}", {seed: value}, labels, note=note)


def _load_sweep(job: Job, split: str, head: str) -> Sweep:
    sweep_input = next(
        candidate for candidate in job.inputs(f"{split}_sweep") if candidate.params["arm"] == head
    )
    return Sweep.from_arrays(sweep_input.load("sweep"))


def _record_outcome(job: Job, head: str, split: str, sweep: Sweep, gate: str, index: int) -> None:
    pairs, full = build_cascades(sweep, gate), sweep.prediction[sweep.full_depth_index]
    name, prediction, depth = pairs.policies[index]["rule"], pairs.prediction[index], pairs.depth[index]
    job.policy_outcome(
        name,
        split,
        labels=sweep.labels,
        predictions=prediction,
        cost=depth / sweep.exits[-1],
        reference=Reference("full", full),
        extra={"id": sweep.id, "depth": depth},
        arm=head,
        seed=sweep.seed,
    )
    measures = compute_measures(sweep.labels, prediction, depth, full, sweep.exits[-1])
    _record_measures(job, sweep.seed, {"arm": head, "policy": name, "split": split}, measures)


def choose(job: Job) -> None:
    """Select and record the thresholds of cascades: an early-exit rule followed by an abstention rule.

    One cascade is selected for each kind of classifier head and each early-exit rule. The selection uses the
    calibration split, and the error and coverage limits that the stage `choose` used for the same head. Each
    selected cascade's outcomes on the splits `tune` and `calibration` are recorded too.
    """
    for published in job.inputs("choose"):
        head = published.params["arm"]
        limits = Limits(**{field.name: published.params[field.name] for field in fields(Limits)})
        sweeps = {split: _load_sweep(job, split, head) for split in ("tune", "calibration")}
        calibration = sweeps["calibration"]
        for gate in GATES:
            index, fallback = choose_cascade(calibration, gate, limits)
            selection_details = {"limits": asdict(limits), "fallback": fallback}
            policy = build_cascades(calibration, gate).policies[index] | selection_details
            job.policy(f"cascade_{gate}", policy, arm=head, seed=calibration.seed)
            for split, sweep in sweeps.items():
                _record_outcome(job, head, split, sweep, gate, index)


def report(job: Job) -> None:
    """Record the test measures of each frozen cascade (an early-exit rule followed by abstention)."""
    evaluation = job.input("evaluate_cascade")
    blocks = int(evaluation.load("exits")["depths"][-1])
    for row in evaluation.rows("policy_outcomes"):
        arrays = evaluation.policy_arrays(row["name"], "test", arm=row["arm"])
        measures = measure_outcome(arrays, blocks)
        _record_measures(
            job, row["seed"], {"arm": row["arm"], "policy": row["name"], "split": "test"}, measures
        )
