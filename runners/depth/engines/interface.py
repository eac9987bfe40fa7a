"""The interface that every training engine implements.

An engine advances several runs of equal widths and batch size by mean cross-entropy SGD with momentum:
`v <- 0.9 v + gradient`, then `w <- w - rate * v`. A skipped branch's weights and momentum stay fixed. A run's
results never depend on the other runs in its group, even if one of them has diverged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from runners.depth.model import Layer, Network

MOMENTUM = 0.9


@dataclass(frozen=True, eq=False)
class Examples:
    """A split's flattened images and labels, as tensors on the training device."""

    inputs: Tensor  # [n, pixels] float32, scaled
    labels: Tensor  # [n] int64


@dataclass(frozen=True, eq=False)
class UnitDropout:
    """A random generator of dropout masks for the hidden units of one network during training.

    The units that are kept are scaled by 1 / (1 - `probability`). The generator's state persists across
    epochs.
    """

    probability: float
    generator: torch.Generator  # on the training device

    def sample_dropout_multipliers(self, batch: int, hidden: Sequence[int]) -> tuple[Tensor, ...]:
        """Draw one training step's dropout multipliers, each 0 or 1 / (1 - `probability`).

        Returns:
            One tensor of shape [`batch`, width] for each layer width in `hidden`.
        """
        scales = self.fill_dropout_multipliers(torch.empty(batch, sum(hidden), device=self.generator.device))
        return tuple(scales.split_with_sizes(list(hidden), dim=1))

    def fill_dropout_multipliers(self, scales: Tensor) -> Tensor:
        """Fill `scales` with random dropout multipliers, each 0 or 1 / (1 - `probability`), and return it.

        `scales` has the shape [batch, sum of the hidden layers' widths].
        """
        return scales.uniform_(generator=self.generator).ge_(self.probability).div_(1 - self.probability)


@dataclass(frozen=True, eq=False)
class Run:
    """The starting weights and the optimiser settings with which one network is trained.

    Attributes:
        network: The starting weights. Training changes a copy, so several runs may share one network.
        rate: The learning rate.
        dropout: The generator of dropout masks, or None for no dropout.
    """

    network: Network
    rate: float
    dropout: UnitDropout | None = None
    momentum: tuple[Layer, ...] | None = None  # `momentum` and `updates` are set when a run is resumed
    updates: tuple[int, ...] | None = None  # how many steps have updated each layer


@dataclass(frozen=True, eq=False)
class Epoch:
    """The input to one epoch of one training run, as CPU tensors.

    All epochs in one call of `Engine.train_epoch` have the same shape.

    Attributes:
        order: The indices [steps, batch], as int64, of the training examples in each step's batch.
        gains: The float32 multiplier [steps, 4] of each branch (skippable layer) in each step. 0 skips the
            branch.
    """

    order: Tensor
    gains: Tensor


class Engine(Protocol):
    """The interface of an SGD implementation that trains several networks, each of which is called a run.

    Construct one as `SomeEngine(runs, examples)`. It trains on the device that holds the training data
    `examples`, and its methods identify a run by its index in `runs`.

    `get_network`, `get_momentum` and `compute_gradient` may return views of the engine's state: read them
    before the next `train_epoch`, and never write to them.
    """

    @property
    def name(self) -> str:
        """The engine's name, which is recorded on each attempt that it trains."""

    @property
    def max_resident_runs(self) -> int:
        """The number of runs on the device at a time. The others are stored on the host."""

    def halve_resident_runs(self) -> None:
        """Halve `max_resident_runs`, rounding up, to free device memory. No run's results change."""

    def train_epoch(self, epochs: Sequence[Epoch | None]) -> list[float]:
        """Train each network for one epoch, wait for the device, and return each network's mean loss.

        A mean is NaN or infinite if the loss of any step was.

        Args:
            epochs: For each network, the epoch's batches and skipped layers. None means that the network's
                training has ended: its loss is NaN, and its state is never read again.
        """

    def get_network(self, run: int) -> Network:
        """Return the current weights of the run at index `run`."""

    def get_momentum(self, run: int) -> tuple[Layer, ...]:
        """Return each layer's SGD momentum for the run at index `run`."""

    def compute_gradient(self, run: int) -> tuple[Layer | None, ...]:
        """Return each layer's gradient at the last training step of the run at index `run`.

        A layer's entry is None if that step skipped the layer, or if no step has been taken.
        """


EngineFactory = Callable[[Sequence[Run], Examples], Engine]


class EngineClass(Protocol):
    """The type of an `Engine` class: a constructor that also has the engine's `name` as an attribute."""

    name: str

    def __call__(self, runs: Sequence[Run], examples: Examples) -> Engine: ...
