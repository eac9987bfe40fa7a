"""Temperature scaling, and the measures of how well probabilities match outcomes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]
Logits = NDArray[np.float32] | Floats  # [n, classes]

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.05, 20.0
BIN_COUNT = 15


def fit_temperature(logits: Logits, labels: Labels) -> float:
    """Return the temperature T that minimises the cross-entropy of `logits` / T against `labels`.

    T is between `MIN_TEMPERATURE` and `MAX_TEMPERATURE`. The cross-entropy is convex in 1 / T, so this finds
    the root of its derivative. If the optimum is out of range, the derivative's sign shows that and the bound
    is returned exactly, whereas a numerical minimiser would only stop near it.
    """
    from scipy.optimize import brentq  # It is slow to import, and only the stage `order` fits.

    z = logits.astype(np.float64)
    leads = z - z[np.arange(len(labels)), labels, None]

    def compute_slope(inverse: float) -> float:
        return float((softmax(inverse * leads, axis=1) * leads).sum(axis=1).mean())

    is_above_range, is_below_range = (
        compute_slope(1 / MAX_TEMPERATURE) >= 0,
        compute_slope(1 / MIN_TEMPERATURE) <= 0,
    )
    if is_above_range and is_below_range:  # No temperature changes anything, as when all logits are equal.
        return 1.0
    if is_above_range or is_below_range:
        return MAX_TEMPERATURE if is_above_range else MIN_TEMPERATURE
    return 1 / float(brentq(compute_slope, 1 / MAX_TEMPERATURE, 1 / MIN_TEMPERATURE))


def compute_log_probabilities(logits: Logits, temperature: float) -> Floats:
    """Return the float64 log-softmax of `logits` / `temperature`."""
    return np.asarray(log_softmax(logits.astype(np.float64) / temperature, axis=1))


def compute_mean_cross_entropy(log_probs: Floats, labels: Labels) -> float:
    """Return the mean cross-entropy of the log probabilities `log_probs` [n, classes] against `labels`.

    It takes logarithms as input because the true class's probability can underflow to zero.
    """
    return -float(log_probs[np.arange(len(labels)), labels].mean())


def compute_brier_score(probabilities: Floats, labels: Labels) -> float:
    """Return the mean squared distance between `probabilities` [n, classes] and the one-hot `labels`."""
    truth = np.arange(probabilities.shape[1]) == labels[:, None]
    return float(((probabilities - truth) ** 2).sum(axis=1).mean())


@dataclass(frozen=True, eq=False)
class ReliabilityBins:
    """The data of a reliability diagram: sums over `BIN_COUNT` equal-width, right-closed confidence bins.

    Attributes:
        images: The number of predictions in each bin.
        correct: The number of correct predictions in each bin.
        confidence: The sum of the predicted classes' probabilities in each bin.
    """

    images: NDArray[np.int64]
    correct: NDArray[np.int64]
    confidence: Floats

    @property
    def ece(self) -> float:
        """The expected calibration error.

        It is the absolute difference between each bin's accuracy and mean confidence, averaged with the bins'
        sizes as weights.
        """
        return float(np.abs(self.correct - self.confidence).sum() / self.images.sum())


def bin_by_confidence(probabilities: Floats, labels: Labels) -> ReliabilityBins:
    """Return the data of a reliability diagram for `probabilities` [n, classes] and the true `labels`.

    The predictions are binned by confidence, which is their highest probability. Each bin has its number of
    predictions, its number of correct predictions, and the sum of their confidences.
    """
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    bins = np.digitize(confidence, np.arange(1, BIN_COUNT) / BIN_COUNT, right=True)
    return ReliabilityBins(
        images=np.bincount(bins, minlength=BIN_COUNT),
        correct=np.bincount(bins[correct], minlength=BIN_COUNT),
        confidence=np.asarray(np.bincount(bins, confidence, minlength=BIN_COUNT), np.float64),
    )
