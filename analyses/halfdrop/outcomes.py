"""Read per-example predictions and losses of the 16 networks that the halfdrop study trains for each seed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analyses.halfdrop.subsets import BASELINE, SUBSETS, format_arm_name
from sealbook import Input

Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class SeedOutcomes:
    """The per-example predictions and cross-entropies of the 16 networks trained with one seed.

    A network is indexed by its subset: the bit mask of the residual branches that were randomly skipped in
    its training.
    """

    labels: NDArray[np.int64]  # [n]
    predictions: NDArray[np.int64]  # [subsets, n]
    ce: NDArray[np.float64]  # [subsets, n]

    def flag_correct(self, subset: int) -> Flags:
        """Return a boolean mask of the examples that the network at index `subset` classifies correctly."""
        return np.asarray(self.predictions[subset] == self.labels)

    def flag_harmed(self, subset: int, reference: int = BASELINE) -> Flags:
        """Return a boolean mask of the examples that one network gets wrong and another gets right.

        Args:
            subset: The index of the network that gets them wrong.
            reference: The index of the network that gets them right.
        """
        return self.flag_correct(reference) & ~self.flag_correct(subset)

    def flag_repaired(self, subset: int, reference: int = BASELINE) -> Flags:
        """Return a boolean mask of the examples that one network gets right and another gets wrong.

        Args:
            subset: The index of the network that gets them right.
            reference: The index of the network that gets them wrong.
        """
        return ~self.flag_correct(reference) & self.flag_correct(subset)

    def select_class(self, label: int) -> "SeedOutcomes":
        """Return the outcomes of only the examples whose true class is `label`."""
        in_class = self.labels == label
        return SeedOutcomes(self.labels[in_class], self.predictions[:, in_class], self.ce[:, in_class])


def read_outcomes_by_seed(source: Input, split: str, endpoint: str) -> dict[int, SeedOutcomes]:
    """Return the per-example predictions and losses of all trained networks on `split`, keyed by seed.

    Args:
        source: The job of the stage `validate` or `evaluate` that stored the outcomes. These stages evaluate
            each network only with all its residual branches enabled.
        endpoint: The checkpoint whose outcomes are read: "selected" (best on validation data) or "final".
    """
    outcomes = {}
    for seed in sorted({row["seed"] for row in source.rows("mask_outcomes")}):
        runs = [
            source.mask_arrays(split, arm=format_arm_name(s), seed=seed, endpoint=endpoint) for s in SUBSETS
        ]
        predictions, ce = (np.concatenate([run[name] for run in runs]) for name in ("predictions", "ce"))
        outcomes[seed] = SeedOutcomes(runs[0]["labels"], predictions, ce)
    return outcomes
