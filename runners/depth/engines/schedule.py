"""Keep an epoch's per-step inputs on the device, so that one CUDA graph can be replayed for every step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.engines.interface import Epoch
from runners.depth.model import LAYER_NAMES


class Schedule:
    """Device tensors with the inputs and losses of each step of an epoch, for several training runs.

    A step's inputs are the example indices of its batch, and each layer's gain: an output multiplier, where 0
    skips the layer. A counter on the device selects the current step. `shape` is (steps, batch size).
    """

    def __init__(self, runs: int, shape: Sequence[int], device: torch.device) -> None:
        self.steps, self.batch = self.shape = tuple(shape)
        self._order = torch.zeros(self.steps, runs, self.batch, dtype=torch.int64, device=device)
        self._gains = torch.zeros(self.steps, runs, len(LAYER_NAMES), device=device)
        self._losses = torch.zeros(self.steps, runs, device=device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)

    def clear(self) -> None:
        """Reset the step counter, and mark every layer of every run as skipped by setting its gain to 0."""
        self._gains.zero_()
        self._cursor.zero_()

    def load_epochs(self, epochs: Sequence[Epoch | None]) -> None:
        """Reset the step counter, and copy the next epoch's inputs for all training runs to the device.

        Args:
            epochs: For each run, the example indices and the layers' output multipliers of every step. With
                None, all layers of that run are skipped, so its weights and momentum do not change.
        """
        self.clear()
        for run, epoch in enumerate(epochs):
            if epoch:
                self._order[:, run] = epoch.order
                self._gains[:, run] = F.pad(epoch.gains, (1, 1), value=1)

    def get_current_step(self) -> tuple[Tensor, Tensor]:
        """Return the current step's example indices [runs, batch] and layer output multipliers [runs, 6]."""
        return self._order.index_select(0, self._cursor)[0], self._gains.index_select(0, self._cursor)[0]

    def finish_step(self, losses: Tensor) -> None:
        """Store the runs' `losses` for the current step, and increment the step counter."""
        self._losses.index_copy_(0, self._cursor, losses.view(1, -1))
        self._cursor += 1

    def compute_mean_losses(self) -> list[float]:
        """Wait for the device and return each run's mean loss.

        Each run's losses are summed separately, so the number of runs cannot change the rounding.
        """
        return [sum(losses) / self.steps for losses in self._losses.cpu().T.tolist()]
