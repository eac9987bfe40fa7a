"""Confidence intervals for binary outcomes that are too rare for their variance to be estimated."""

__lazy_modules__ = ["scipy.special"]

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from registry.stats.variance import Table

MIN_EVENTS = 30
_COMMON_GROUP_SHARE = 0.9


@dataclass(frozen=True)
class Rates:
    """The proportions in 0/1 scores from which a Wilson or Bonett-Price confidence interval is computed.

    The scores are those of one model, or of two models on the same examples. With one model, an "event" is an
    example with the rarer score. With two, it is an example on which their scores differ.

    Attributes:
        ones: With one model, the fraction of scores that are 1. With two, the fraction of examples on which
            only the first model scores 1.
        harmed: The fraction of examples on which only the second model scores 1, or None with one model.
        events: The number of examples, or groups of examples, with an event, averaged over the seeds.
        units: The total number of examples, or groups.
        are_common: Whether at least `MIN_EVENTS` examples have an event, and nearly every group has one.
    """

    ones: float
    harmed: float | None
    events: float
    units: float
    are_common: bool = False

    @classmethod
    def from_scores(cls, arm: Table, versus: Table | None, groups: NDArray[np.intp] | None) -> "Rates | None":
        """Compute the proportions in 0/1 scores. Return None if any score is neither 0 nor 1.

        Args:
            arm: One model's scores, with the shape [seeds, examples].
            versus: The scores of a second model on the same examples, for a paired comparison.
            groups: The group index of each example, if the examples of a group are not independent.
        """
        if not all(((scores == 0) | (scores == 1)).all() for scores in (arm, versus) if scores is not None):
            return None
        if versus is None:
            ones, harmed = float(arm.mean()), None
            events = arm == (ones < 0.5)
        else:
            ones, harmed = float(np.mean(arm > versus)), float(np.mean(arm < versus))
            events = arm != versus
        example_events = float(events.sum()) / len(events)
        if groups is None:
            return cls(ones, harmed, example_events, events.shape[1])
        has_event = np.array([np.bincount(groups, row) > 0 for row in events])
        are_common = example_events >= MIN_EVENTS and float(has_event.mean()) >= _COMMON_GROUP_SHARE
        return cls(ones, harmed, float(has_event.sum()) / len(has_event), has_event.shape[1], are_common)

    @classmethod
    def from_auc(cls, auc: float, rarer_class_size: int) -> "Rates":
        """Return `Rates` that treat `auc` as a binomial proportion with `rarer_class_size` trials.

        The variance of such a proportion is an upper bound on the variance of the AUC.

        Args:
            rarer_class_size: The number of examples in the minority class.
        """
        return cls(min(max(auc, 0.0), 1.0), None, rarer_class_size, rarer_class_size)

    @property
    def has_few_events(self) -> bool:
        """Whether there are too few events to estimate a variance from them."""
        return self.events < MIN_EVENTS and not self.are_common

    def scale_data(self, factor: float) -> "Rates":
        """Return the rates expected from `factor` times as much data."""
        return replace(self, events=self.events * factor, units=self.units * factor)

    def compute_interval(self, alpha: float) -> tuple[float, float]:
        """Return the bounds of the confidence interval at level 1 - `alpha`.

        It is the Wilson interval for one proportion, and the Bonett-Price interval for a paired difference.
        """
        z = -float(ndtri(alpha / 2))
        if self.harmed is None:
            centre, half_width = _compute_wilson_interval(self.ones, self.units, z)
        else:
            centre, half_width = _compute_bonett_price_interval(self.ones, self.harmed, self.units, z)
        return centre - half_width, centre + half_width


def _compute_wilson_interval(rate: float, n: float, z: float) -> tuple[float, float]:
    """Return the centre and half-width of the Wilson score interval for the proportion `rate`.

    Args:
        n: The sample size.
        z: The standard normal quantile for the confidence level.
    """
    padded = n + z * z
    return (n * rate + z * z / 2) / padded, z * math.sqrt(n * rate * (1 - rate) + z * z / 4) / padded


def _compute_bonett_price_interval(repaired: float, harmed: float, n: float, z: float) -> tuple[float, float]:
    """Return the centre and half-width of the Bonett-Price interval for `repaired` minus `harmed`.

    Args:
        repaired: The fraction of paired examples on which only the first of two models scores 1.
        harmed: The fraction on which only the second model scores 1.
        n: The sample size.
        z: The standard normal quantile for the confidence level.
    """
    p1, p2 = (n * repaired + 1) / (n + 2), (n * harmed + 1) / (n + 2)
    return p1 - p2, z * math.sqrt((p1 + p2 - (p1 - p2) ** 2) / (n + 2))
