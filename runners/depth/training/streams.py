"""The random number generators of a training run.

Each depends only on the seed, so runs with the same seed get the same random numbers and can be compared in
pairs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from runners.depth.engines.interface import Epoch, UnitDropout
from runners.depth.model import BRANCHES
from runners.depth.training.recipes import compute_branch_gains

ORDER_OFFSET = 100_000
GATE_OFFSET = 200_000
DROPOUT_OFFSET = 300_000


@dataclass(frozen=True, eq=False)
class Draws:
    """One epoch's random numbers, and the batches and skipped layers that they determine.

    Attributes:
        permutation: The shuffled example indices [n], with the incomplete last batch that training leaves
            out.
        uniforms: One uniform random number [steps, 4] for each step and skippable layer.
        probabilities: Each skippable layer's drop probability. A step skips it if its random number is lower.
        steps: The resulting batches and layer multipliers.
    """

    permutation: Tensor  # int64
    uniforms: Tensor  # [steps, 4] float32
    probabilities: tuple[float, ...]
    steps: Epoch

    def with_drop_probabilities(self, probabilities: tuple[float, ...]) -> "Draws":
        """Return a copy with the same random numbers, but with layers dropped at the new `probabilities`."""
        steps = Epoch(self.steps.order, compute_branch_gains(self.uniforms, probabilities))
        return Draws(self.permutation, self.uniforms, probabilities, steps)


class RandomStreams:
    """Seeded generators that shuffle the training examples and decide which layers each step skips."""

    def __init__(self, seed: int, examples: int, batch: int) -> None:
        self._examples, self._batch = examples, batch
        self._order = torch.Generator().manual_seed(seed + ORDER_OFFSET)
        self._gates = torch.Generator().manual_seed(seed + GATE_OFFSET)

    def sample_epoch_order_and_skips(self, probabilities: tuple[float, ...] = (0.0,) * BRANCHES) -> Draws:
        """Draw the next epoch's example order, and which layers each of its steps skips.

        `probabilities` holds each skippable layer's drop probability. Random numbers are drawn for all of
        these layers, even where the probability is 0.
        """
        steps = self._examples // self._batch
        permutation = torch.randperm(self._examples, generator=self._order)
        uniforms = torch.rand(steps, BRANCHES, generator=self._gates)
        order = permutation[: steps * self._batch].view(steps, self._batch)
        return Draws(
            permutation, uniforms, probabilities, Epoch(order, compute_branch_gains(uniforms, probabilities))
        )


def create_unit_dropout(probability: float, seed: int, device: torch.device) -> UnitDropout | None:
    """Return the dropout generator for `seed` on `device`, or None if `probability` is 0."""
    if not probability:
        return None
    return UnitDropout(probability, torch.Generator(device).manual_seed(seed + DROPOUT_OFFSET))
