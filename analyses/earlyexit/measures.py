"""Count a policy's errors and skipped blocks on one split, relative to running the model to full depth."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np

from sealbook import Job

SAFE, BLOCK, REVIEW = 0, 1, -1


@dataclass(frozen=True)
class Measures:
    """The error counts and costs of a toxicity classification policy on one split.

    Each field is recorded as a result of the same name.

    Attributes:
        n: The number of messages.
        answered: The number of messages on which the policy did not abstain.
        false_blocks: The number of safe messages classified as toxic.
        added_errors: The number of wrong answers on messages that the full-depth model gets right.
        corrected_errors: The number of right answers on messages that the full-depth model gets wrong.
        additional_missed_toxic: The number of toxic messages classified as safe that the full-depth model
            blocks.
        reviewed: The number of messages on which the policy abstained.
        coverage: The fraction of messages answered.
        covered_accuracy: The accuracy on answered messages, or None if there are none.
        projected_skipped: The mean fraction of the model's blocks that did not run.
    """

    n: int
    answered: int
    correct: int
    missed_toxic: int
    false_blocks: int
    added_errors: int
    corrected_errors: int
    additional_missed_toxic: int
    reviewed: int
    reviewed_toxic: int
    coverage: float
    covered_accuracy: float | None
    mean_depth: float
    projected_skipped: float


def compute_measures(
    labels: np.ndarray,
    prediction: np.ndarray,
    depth: np.ndarray,
    full_prediction: np.ndarray,
    block_count: int,
) -> Measures:
    """Compute a policy's error counts, coverage and mean depth from its per-message outputs.

    Args:
        prediction: The policy's decision for each message: `SAFE`, `BLOCK`, or `REVIEW` (abstain).
        depth: The number of blocks that ran for each message.
        full_prediction: The predictions at full depth, against which added and corrected errors are counted.
        block_count: The number of blocks in the model.
    """
    answered, is_correct, toxic = prediction != REVIEW, prediction == labels, labels == BLOCK
    missed = toxic & (prediction == SAFE)
    return Measures(
        n=len(labels),
        answered=int(answered.sum()),
        correct=int(is_correct.sum()),
        missed_toxic=int(missed.sum()),
        false_blocks=int(np.sum(~toxic & (prediction == BLOCK))),
        added_errors=int(np.sum((full_prediction == labels) & answered & ~is_correct)),
        corrected_errors=int(np.sum((full_prediction != labels) & is_correct)),
        additional_missed_toxic=int(np.sum(missed & (full_prediction == BLOCK))),
        reviewed=int(np.sum(~answered)),
        reviewed_toxic=int(np.sum(~answered & toxic)),
        coverage=float(answered.mean()),
        covered_accuracy=float(is_correct.sum() / answered.sum()) if answered.any() else None,
        mean_depth=float(depth.mean()),
        projected_skipped=float((block_count - depth.mean()) / block_count),
    )


def compute_message_scores(
    labels: np.ndarray,
    prediction: np.ndarray,
    depth: np.ndarray,
    full_prediction: np.ndarray,
    block_count: int,
) -> dict[str, np.ndarray]:
    """Return three per-message score arrays for an early-exit policy's `prediction` and exit `depth`.

    `correct` is whether the prediction equals the label. `added_error` is whether the policy answered wrongly
    where `full_prediction`, the full-depth model's, is right. `projected_skipped` is the fraction of the
    model's `block_count` blocks that did not run.
    """
    is_correct = prediction == labels
    return {
        "correct": is_correct,
        "added_error": (full_prediction == labels) & (prediction != REVIEW) & ~is_correct,
        "projected_skipped": (block_count - depth) / block_count,
    }


def measure_outcome(arrays: Mapping[str, np.ndarray], block_count: int) -> Measures:
    """Compute the measures of a policy's stored outcome `arrays`, for a model of `block_count` blocks."""
    return compute_measures(
        arrays["labels"], arrays["predictions"], arrays["depth"], arrays["reference"], block_count
    )


def count_risk_errors(rule: str, measures: Measures) -> tuple[int, int]:
    """Return a policy's error rate as (error count, message count), from its `measures`.

    The name of the policy's decision rule, `rule`, determines which errors count. For the abstention rule
    "review", wrong answers are counted among the answered messages. For any other rule, the errors that the
    full-depth model avoids are counted among all messages.
    """
    if rule == "review":
        return measures.answered - measures.correct, measures.answered
    return measures.added_errors, measures.n


def record_measures(
    job: Job, seed: int, policy: str, split: str, measures: Measures, depth: np.ndarray, exits: list[int]
) -> None:
    """Record the error counts and costs of the policy named `policy` on `split` as results of `job`.

    Each field of `measures` becomes a result of the same name. The result `exits` is the number of messages
    that stopped at each depth.

    Args:
        depth: The number of model blocks that ran for each message.
        exits: The depths at which the model can stop.
    """
    labels = {"arm": job.params["arm"], "policy": policy, "split": split}
    for name, value in asdict(measures).items():
        job.result(name, {seed: value}, labels, note="nothing was answered" if value is None else None)
    for exit_depth in exits:
        job.result("exits", {seed: int(np.sum(depth == exit_depth))}, labels | {"depth": exit_depth})
