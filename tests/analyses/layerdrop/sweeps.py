"""Synthetic sweeps."""

import numpy as np

from analyses.layerdrop.masks import Sweep

BRANCH_MACS = (5_000_000, 3_000_000, 1_500_000, 500_000)
FULL_SIZE_MACS = np.array(
    [1_965_000 + sum(macs for bit, macs in enumerate(BRANCH_MACS) if mask >> bit & 1) for mask in range(16)]
)


def make_sweep(correct, labels=None):
    """Return a sweep whose predictions are correct exactly where `correct[mask, image]` is true."""
    correct = np.asarray(correct, dtype=bool)
    labels = np.zeros(correct.shape[1], dtype=int) if labels is None else np.asarray(labels)
    return Sweep(labels, np.where(correct, labels, labels + 1), np.where(correct, 0.1, 2.1), FULL_SIZE_MACS)


def make_random_sweep(seed, images=40, classes=3):
    rng = np.random.default_rng(seed)
    labels, predictions = rng.integers(classes, size=images), rng.integers(classes, size=(16, images))
    return Sweep(labels, predictions, rng.exponential(size=(16, images)), FULL_SIZE_MACS)
