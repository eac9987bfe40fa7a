"""Computes summary metrics, such as accuracy, from per-example predictions. A prediction of -1 abstains."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

MASK_BITS = {"branches": 4, "layers": 6}

OutcomeMetrics = dict[str, int | float | str | None]


@dataclass(frozen=True)
class Reference:
    """The predictions of a named baseline, with which another model's predictions are compared.

    An example counts as "harmed" if only the baseline gets it right, and as "repaired" if only the other
    model does.

    Attributes:
        name: The name that is recorded for the baseline.
        predictions: The baseline's predicted class for each example.
    """

    name: str
    predictions: ArrayLike


def _compute_group_metrics(
    group: NDArray[Any],
    labels: NDArray[Any],
    predictions: NDArray[Any],
    ce: NDArray[Any] | None,
    reference: NDArray[Any] | None,
) -> list[OutcomeMetrics]:
    """Return classification metrics, such as accuracy and coverage, for each group of examples.

    Args:
        group: The group index of each example. The indices are consecutive and start at 0.
        ce: The cross-entropy of each example, if it was recorded.
        reference: A baseline's predictions. With them, the metrics also count the examples that only the
            baseline gets right ("harmed") and those that only `predictions` gets right ("repaired").
    """

    def sum_by_group(values: NDArray[Any]) -> list[float]:
        return [float(value) for value in np.bincount(group, values)]

    answered, is_correct = predictions >= 0, predictions == labels
    sizes, answers, correct = np.bincount(group).tolist(), sum_by_group(answered), sum_by_group(is_correct)
    losses = None if ce is None else sum_by_group(np.where(answered, ce, 0.0))
    harmed = None if reference is None else sum_by_group((reference == labels) & ~is_correct)
    repaired = None if reference is None else sum_by_group((reference != labels) & is_correct)
    return [
        {
            "n": n,
            "coverage": answers[i] / n,
            "accuracy": correct[i] / answers[i] if answers[i] else None,
            "ce": losses[i] / answers[i] if losses and answers[i] and np.isfinite(losses[i]) else None,
            "harmed": int(harmed[i]) if harmed else None,
            "repaired": int(repaired[i]) if repaired else None,
        }
        for i, n in enumerate(sizes)
    ]


def compute_mask_metrics(
    arrays: Mapping[str, NDArray[Any]], scope: str
) -> tuple[list[OutcomeMetrics], list[OutcomeMetrics]]:
    """Compute classification metrics for a network that was evaluated under several masks.

    A mask is an integer whose bits select the parts of the network that run.

    Args:
        arrays: "masks", "labels" and "predictions" (one row for each mask), and optionally "ce"
            (cross-entropy) and "reference" (a baseline's predictions).
        scope: A key of `MASK_BITS`, which gives the number of bits in a mask.

    Returns:
        The metrics of each mask over all examples, and the metrics of each pair of mask and class.
    """
    labels, ce = arrays["labels"], arrays.get("ce")
    classes, by_class = np.unique(labels, return_inverse=True)
    overall: list[OutcomeMetrics] = []
    per_class: list[OutcomeMetrics] = []
    for i, mask in enumerate(arrays["masks"].tolist()):
        mask_columns: OutcomeMetrics = {"mask": mask, "bits": format(mask, f"0{MASK_BITS[scope]}b")[::-1]}
        examples = labels, arrays["predictions"][i], None if ce is None else ce[i], arrays.get("reference")
        overall.append(mask_columns | _compute_group_metrics(np.zeros_like(by_class), *examples)[0])
        for label, metrics in zip(classes.tolist(), _compute_group_metrics(by_class, *examples), strict=True):
            per_class.append(mask_columns | metrics | {"label": label})
    return overall, per_class


def compute_policy_metrics(arrays: Mapping[str, NDArray[Any]]) -> OutcomeMetrics:
    """Return the classification metrics and the mean compute cost of one set of predictions.

    Args:
        arrays: The per-example "labels", "predictions" and "cost", and optionally "ce" (cross-entropy) and
            "reference" (a baseline's predictions).
    """
    labels = arrays["labels"]
    single_group = np.zeros(len(labels), dtype=np.int64)
    (metrics,) = _compute_group_metrics(
        single_group, labels, arrays["predictions"], arrays.get("ce"), arrays.get("reference")
    )
    return metrics | {"cost": float(arrays["cost"].mean())}


def compute_score_metrics(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Return the count and mean of `arrays["values"]`. The mean is None for text or non-finite scores."""
    values = arrays["values"]
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.nan if values.dtype == object else float(values.mean(dtype=np.float64))
    return {"n": len(values), "mean": mean if np.isfinite(mean) else None}
