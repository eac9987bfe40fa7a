"""Bit masks that say which of a network's four residual branches run, and the outcomes under each mask.

Branch j is bit j - 1, and a set bit keeps the branch.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analyses.layerdrop.values import Bools, Floats, Ints

BRANCHES = 4
MASKS = tuple(range(2**BRANCHES))
FULL = MASKS[-1]
KEPT = np.array([[mask >> bit & 1 for bit in range(BRANCHES)] for mask in MASKS])  # [mask, branch]


def list_masks_by_branch_count(count: int) -> tuple[int, ...]:
    """Return the masks that keep exactly `count` branches."""
    return tuple(mask for mask in MASKS if mask.bit_count() == count)


PANEL = list_masks_by_branch_count(2)


@dataclass(frozen=True, eq=False)
class Sweep:
    """One trained network's predictions, losses and costs under all 16 branch masks, on one split."""

    labels: Ints  # [image]
    predictions: Ints  # [mask, image]
    ce: Floats  # [mask, image]
    macs: Ints  # [mask]

    @cached_property
    def correct(self) -> Bools:
        """Whether each prediction is correct: [mask, image]."""
        return np.asarray(self.predictions == self.labels)

    def select_class(self, label: int) -> "Sweep":
        """Return the sweep of only the images whose true class is `label`."""
        images = self.labels == label
        return Sweep(self.labels[images], self.predictions[:, images], self.ce[:, images], self.macs)
