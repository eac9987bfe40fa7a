"""Exact expected scores when each of some layers is dropped at random.

A layer mask has six bits. From the least significant they are the stem, branches 1 to 4 and the head.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from analyses.layerdrop.values import Floats, Value, compute_ratio

LAYERS = ("stem", "branch1", "branch2", "branch3", "branch4", "head")
_DROPPED = np.array([[not mask >> bit & 1 for bit in range(len(LAYERS))] for mask in range(2 ** len(LAYERS))])


@dataclass(frozen=True, eq=False)
class MaskTotals:
    """One network's mean outcomes for each of the 64 ways to keep or drop its six layers.

    Each field is an array indexed by the bit mask of the kept layers. The means are over all inputs. An input
    on which the network abstains adds zero to `coverage`, `correct_rate` and `loss`.

    Attributes:
        coverage: The fraction of inputs that are answered.
        correct_rate: The fraction of inputs that are answered correctly.
        loss: The cross-entropy summed over answered inputs, divided by the number of all inputs.
        macs: The multiply-accumulates per input.
    """

    coverage: Floats
    correct_rate: Floats
    loss: Floats
    macs: Floats

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]]) -> "MaskTotals":
        """Build one network's mean outcomes for each layer mask from rows of the SQL view `mask_outcomes`.

        Args:
            rows: The 64 rows of one checkpoint on one split whose column `scope` is "layers", in any order.

        Returns:
            The mean outcomes, as arrays indexed by the bit mask of the kept layers.

        Raises:
            ValueError: `rows` does not have exactly one row for each mask.
        """
        sorted_rows = sorted(rows, key=lambda row: row["mask"])
        if [row["mask"] for row in sorted_rows] != list(range(len(_DROPPED))):
            raise ValueError(
                f"Expected one row for each of the 64 layer masks, but got {len(sorted_rows)} rows. "
                "Select one arm, seed, endpoint and split, with scope 'layers'."
            )
        coverage, accuracy, ce, macs = (
            np.array([row[column] or 0 for row in sorted_rows], dtype=np.float64)
            for column in ("coverage", "accuracy", "ce", "macs")
        )
        return cls(coverage, coverage * accuracy, coverage * ce, macs)


@dataclass(frozen=True)
class Expected:
    """A network's expected scores when its layers are dropped at random during inference.

    Attributes:
        coverage: The probability that the network answers an input instead of abstaining.
        correct_rate: The probability that an input is answered correctly.
        accuracy: The accuracy among answered inputs, or `Undefined` if the network always abstains.
        ce: The cross-entropy among answered inputs, or `Undefined` if the network always abstains.
        macs: The expected multiply-accumulates per input.
    """

    coverage: float
    correct_rate: float
    accuracy: Value
    ce: Value
    macs: float


def compute_mask_probabilities(eligible: Iterable[str], probability: float) -> Floats:
    """Return each layer mask's probability when each `eligible` layer is dropped independently.

    Raises:
        ValueError: A layer name is unknown, or `probability` is outside 0 to 1.
    """
    names = set(eligible)
    if unknown := names - set(LAYERS):
        raise ValueError(f"There is no layer {min(unknown)!r}. The layers are {', '.join(LAYERS)}.")
    if not 0 <= probability <= 1:
        raise ValueError(f"A drop probability lies between 0 and 1, but this one is {probability}.")
    drop_probabilities = np.array([probability if layer in names else 0.0 for layer in LAYERS])
    return np.asarray(np.where(_DROPPED, drop_probabilities, 1 - drop_probabilities).prod(axis=1))


def expected_scores(totals: MaskTotals, eligible: Iterable[str], probability: float) -> Expected:
    """Compute the exact expected scores when each of some layers is dropped independently.

    Args:
        totals: The network's scores under each layer mask.
        eligible: The layers that may be dropped: any of "stem", "branch1" to "branch4", and "head".
        probability: The probability that each eligible layer is dropped.

    Returns:
        The scores, averaged over masks by their probabilities.

    Raises:
        ValueError: A layer name is unknown, or `probability` is outside 0 to 1.
    """
    weights = compute_mask_probabilities(eligible, probability)
    coverage, correct_rate = float(weights @ totals.coverage), float(weights @ totals.correct_rate)
    return Expected(
        coverage=coverage,
        correct_rate=correct_rate,
        accuracy=compute_ratio(correct_rate, coverage, "the network always abstains"),
        ce=compute_ratio(float(weights @ totals.loss), coverage, "the network always abstains"),
        macs=float(weights @ totals.macs),
    )
