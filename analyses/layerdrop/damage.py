"""Measure how deleting residual branches changes a trained network's accuracy and loss (hypothesis H1)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from analyses.layerdrop.masks import FULL, PANEL, Sweep
from analyses.layerdrop.values import Bools, Floats, Value, compute_mean


@dataclass(frozen=True)
class Damage:
    """A network's accuracy and loss with branches deleted, averaged over all pairs of an image and a mask.

    Attributes:
        excess_ce: The cross-entropy `ce` minus that of the full network.
        harm: The fraction of pairs in which deletion makes a correct prediction wrong.
        repair: The fraction of pairs in which deletion makes a wrong prediction correct.
        harm_if_correct: The error rate on the images that the full network classifies correctly.
        agreement: The fraction of pairs in which deletion leaves the prediction unchanged.
    """

    accuracy: Value
    ce: Value
    excess_ce: Value
    harm: Value
    repair: Value
    harm_if_correct: Value
    agreement: Value


@dataclass(frozen=True)
class Illustration:
    """An example image that the report shows, with how well its prediction withstands deleting branches.

    Attributes:
        kind: "resilient", "mixed" or "fragile", if `resilience` is 1, between 0 and 1, or 0.
        index: The image's index in its split.
        resilience: The fraction of the masks that keep two branches under which the image is classified
            correctly.
    """

    digit: int
    kind: str
    index: int
    resilience: float


def compute_ablation_metrics(sweep: Sweep, masks: Sequence[int]) -> Damage:
    """Return a network's mean accuracy and loss under the branch `masks`, relative to keeping all branches.

    Args:
        sweep: The network's per-image outcomes under every mask.
    """
    rows = list(masks)
    full, masked = sweep.correct[FULL], sweep.correct[rows]
    return Damage(
        accuracy=compute_mean(masked, "no images"),
        ce=compute_mean(sweep.ce[rows], "no images"),
        excess_ce=compute_mean(sweep.ce[rows] - sweep.ce[FULL], "no images"),
        harm=compute_mean(full & ~masked, "no images"),
        repair=compute_mean(~full & masked, "no images"),
        harm_if_correct=compute_mean(~masked[:, full], "the full network gets no image right"),
        agreement=compute_mean(sweep.predictions[rows] == sweep.predictions[FULL], "no images"),
    )


def compute_pair_ablation_loss_increase(sweep: Sweep) -> Floats:
    """Return each image's mean increase in cross-entropy when two of four residual branches are deleted.

    The mean is over the six pairs of branches, and the increase is relative to the full network.

    Args:
        sweep: The network's per-image outcomes under every branch mask.
    """
    return np.asarray((sweep.ce[list(PANEL)] - sweep.ce[FULL]).mean(axis=0))


def compute_resilience(sweep: Sweep) -> Floats:
    """Return each image's accuracy over the six masks that delete two of the network's four branches."""
    return np.asarray(sweep.correct[list(PANEL)].mean(axis=0))


def categorise_by_resilience(sweep: Sweep) -> dict[str, Bools]:
    """Return boolean masks that group the images that the full network gets right by robustness to deletion.

    An image is "resilient", "mixed" or "fragile" if it stays correct under all, some or none of the six ways
    to delete two branches.
    """
    scores = compute_resilience(sweep)
    flags = {"resilient": scores == 1, "mixed": (scores > 0) & (scores < 1), "fragile": scores == 0}
    return {kind: images & sweep.correct[FULL] for kind, images in flags.items()}


def select_examples_by_resilience(sweep: Sweep, count_per_kind: int = 2) -> list[Illustration]:
    """Select example images of each digit that differ in how well they withstand deleting branches.

    The images that the full network classifies correctly are divided into three kinds: those that stay
    correct under all, some or none of the six ways to delete two residual branches. The result has the first
    `count_per_kind` images of each digit and kind.

    Args:
        sweep: The network's per-image outcomes under every branch mask.
    """
    scores, flagged = compute_resilience(sweep), categorise_by_resilience(sweep)
    return [
        Illustration(int(digit), kind, int(index), float(scores[index]))
        for digit in np.unique(sweep.labels)
        for kind, images in flagged.items()
        for index in np.flatnonzero(images & (sweep.labels == digit))[:count_per_kind]
    ]
