"""Functions of logits [..., image, class], in float64.

They work with each wrong class's logit minus the true class's, called its lead. The usual formulas subtract
the true class's probability from 1, which rounds away a confident image's loss and gradient.
"""

import numpy as np
from scipy.special import logsumexp

from analyses.layerdrop.values import Floats, Ints


def centre_logits(logits: Floats) -> Floats:
    """Return `logits` in float64, minus their mean over classes."""
    values = logits.astype(np.float64)
    return np.asarray(values - values.mean(axis=-1, keepdims=True))


def compute_rms_distance(first: Floats, second: Floats) -> float:
    """Return the mean root-mean-square (RMS) difference between the logits `first` and `second`.

    Each vector of logits first has its mean over classes subtracted. The RMS is taken over classes, which are
    the last axis, and is then averaged over the other axes.
    """
    return float(np.sqrt(np.mean((centre_logits(first) - centre_logits(second)) ** 2, axis=-1)).mean())


def compute_margins(logits: Floats, labels: Ints) -> Floats:
    """Return each image's true-class logit minus its largest other logit."""
    return np.asarray(-_compute_wrong_class_logit_gaps(logits, labels).max(axis=-1))


def compute_stable_cross_entropy(logits: Floats, labels: Ints) -> Floats:
    """Return each image's cross-entropy, without rounding a confident image's loss to zero."""
    return np.asarray(np.logaddexp(0, logsumexp(_compute_wrong_class_logit_gaps(logits, labels), axis=-1)))


def compute_cross_entropy_slope(logits: Floats, labels: Ints, direction: Floats) -> Floats:
    """Return the derivative of each image's cross-entropy as its `logits` move along `direction`."""
    rival_probabilities = np.exp(
        _compute_wrong_class_logit_gaps(logits, labels)
        - compute_stable_cross_entropy(logits, labels)[..., None]
    )
    return np.asarray(np.sum(rival_probabilities * _subtract_true_logit(direction, labels), axis=-1))


def _subtract_true_logit(logits: Floats, labels: Ints) -> Floats:
    values = logits.astype(np.float64)
    return np.asarray(values - values[..., np.arange(len(labels)), labels, None])


def _compute_wrong_class_logit_gaps(logits: Floats, labels: Ints) -> Floats:
    return np.where(
        np.arange(logits.shape[-1]) == labels[:, None], -np.inf, _subtract_true_logit(logits, labels)
    )
