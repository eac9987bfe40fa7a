"""Compare the test accuracy of baseline classifiers, such as TF-IDF, with that of the early-exit model."""

import numpy as np

from analyses.earlyexit.measures import BLOCK, SAFE
from sealbook import Arrays, Job, compare


def count_outcomes(labels: np.ndarray, predictions: np.ndarray) -> dict[str, int]:
    """Compare a toxicity classifier's `predictions` with the true `labels`, and return four counts.

    Returns:
        A dict with `n` (all messages), `correct` (correct predictions), `missed_toxic` (toxic messages
        classified as safe) and `false_blocks` (safe messages classified as toxic).
    """
    return {
        "n": len(labels),
        "correct": int(np.sum(predictions == labels)),
        "missed_toxic": int(np.sum((labels == BLOCK) & (predictions == SAFE))),
        "false_blocks": int(np.sum((labels == SAFE) & (predictions == BLOCK))),
    }


def compute_accuracy_gap(baseline: Arrays, head: Arrays) -> dict[str, float | None]:
    """Return the accuracy of `baseline` minus that of `head`, with a paired 95% confidence interval.

    Args:
        baseline: The arrays `predictions` and `labels` of a baseline classifier.
        head: The same arrays, on the same messages, of the early-exit model.
    """
    baseline_correct, head_correct = (
        (outcome["predictions"] == outcome["labels"])[None] for outcome in (baseline, head)
    )
    if baseline_correct.size == 1:  # One message has no variance, and rules nothing out.
        return {"gap": float(baseline_correct.sum() - head_correct.sum()), "gap_low": -1.0, "gap_high": 1.0}
    comparison = compare(baseline_correct, head_correct)
    return {"gap": comparison.estimate, "gap_low": comparison.low, "gap_high": comparison.high}


def report(job: Job) -> None:
    """Record how each baseline classifier compares with the early-exit model on the test split.

    The results are each baseline's counts of correct and wrong predictions, its accuracy differences from the
    early-exit model, and the latency of the TF-IDF baseline.

    Each baseline is compared with every kind of classifier head at full depth, and with the early-exit policy
    that the stage `nominate` selected for timing. This list is fixed in advance, so no comparison is picked
    for its test score.
    """
    nominee = job.input("nominate").policies["timed"]
    heads = {head_input.params["arm"]: head_input for head_input in job.inputs("evaluate")}
    seed = heads[nominee["head"]].rows("policy_outcomes")[0]["seed"]
    comparators = dict.fromkeys([(nominee["head"], nominee["policy"]), *((head, "full") for head in heads)])
    evaluation = job.input("evaluate_baselines")
    for name in (row["name"] for row in evaluation.rows("policy_outcomes")):
        outcome = evaluation.policy_arrays(name, "test")
        for measure, count in count_outcomes(outcome["labels"], outcome["predictions"]).items():
            job.result(f"baseline_{measure}", {seed: count}, {"baseline": name})
        for head, policy in comparators:
            labels = {"baseline": name, "arm": head, "policy": policy}
            for measure, value in compute_accuracy_gap(
                outcome, heads[head].policy_arrays(policy, "test")
            ).items():
                job.result(f"baseline_{measure}", {seed: value}, labels)
    passes = job.input("tfidf_timing").rows("timings")
    for batch in dict.fromkeys(row["labels"]["batch"] for row in passes):
        batch_rows = (row for row in passes if row["labels"]["batch"] == batch)
        milliseconds = {row["pass_index"]: 1000 * row["seconds"] / row["items"] for row in batch_rows}
        job.result("tfidf_ms", milliseconds, {"batch": batch}, note="interval over passes")
