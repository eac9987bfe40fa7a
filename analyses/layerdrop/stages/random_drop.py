"""The stage that computes exact expected scores under random layer dropping, from all 64 layer masks."""

from collections import defaultdict
from typing import Any

from analyses.layerdrop.random_drop import MaskTotals, compute_mask_probabilities, expected_scores
from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.states import State
from sealbook import InputError, Job


def expect(job: Job) -> None:
    """Record each checkpoint's expected accuracy, loss and cost when layers are dropped at random.

    The job's parameter `eligible` maps names to sets of layers that may be dropped. Each set is evaluated at
    each drop probability in the parameter `probabilities`.
    """
    cases = [
        (name, layers, probability)
        for name, layers in job.params["eligible"].items()
        for probability in job.params["probabilities"]
    ]
    try:
        for _, layers, probability in cases:
            compute_mask_probabilities(layers, probability)
    except ValueError as error:
        raise InputError(f"The stage random_drop has a bad parameter. {error}") from error

    rows: dict[State, list[dict[str, Any]]] = defaultdict(list)
    for row in job.input("layers").rows("mask_outcomes"):
        rows[State(row["arm"], row["seed"], row["endpoint"])].append(row)
    findings = ResultCollector(job)
    for state, outcomes in rows.items():
        totals = MaskTotals.from_rows(outcomes)
        for name, layers, probability in cases:
            scores = expected_scores(totals, layers, probability)
            findings.add_fields(state, "random_drop", scores, eligible=name, probability=probability)
    findings.write_results()
