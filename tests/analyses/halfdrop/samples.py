"""Synthetic outcomes of one seed's 16 runs."""

import numpy as np

from analyses.halfdrop.outcomes import SeedOutcomes


def make_random_outcomes(seed, n=30, classes=3):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, classes, n)
    predictions = np.where(rng.random((16, n)) < 0.6, labels, rng.integers(0, classes, (16, n)))
    return SeedOutcomes(labels, predictions, rng.random((16, n)))


def make_outcomes_with_errors(errors, ce=(0,) * 16, n=10_000):
    """Return outcomes where subset s is wrong on the first `errors[s]` examples and has the loss `ce[s]` on
    all.
    """
    wrong = np.arange(n) < np.array(errors)[:, None]
    return SeedOutcomes(np.zeros(n, int), wrong.astype(int), np.repeat(np.array(ce, float)[:, None], n, 1))


def compute_reference_ece(probabilities, labels):
    total = 0
    for k in range(15):
        in_bin = [
            (p, y) for p, y in zip(probabilities, labels, strict=True) if k / 15 < max(p) <= (k + 1) / 15
        ]
        if in_bin:
            accuracy = np.mean([np.argmax(p) == y for p, y in in_bin])
            total += len(in_bin) / len(labels) * abs(accuracy - np.mean([max(p) for p, _ in in_bin]))
    return total
