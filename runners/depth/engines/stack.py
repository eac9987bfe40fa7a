"""The fused engine's memory layout: all of one run's arrays in one row of a matrix.

A kernel then reaches any run with a single stride, and one copy moves a run on or off the device.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from runners.depth.engines.interface import Run
from runners.depth.model import Layer

ALIGNMENT = 32  # in floats, so that every row of every array starts on a 128-byte boundary
MAX_BATCH = 128  # a kernel holds a tile of the whole batch in shared memory


class RunStack:
    """The weights, momentum and activations of several training runs, as views into one matrix.

    The matrix `rows` has one row for each run. `widths` are the layer sizes that all runs share.
    """

    def __init__(self, widths: Sequence[int], rows: Tensor) -> None:
        self.widths, self.rows = tuple(widths), rows
        groups = _list_array_shapes(widths)
        sizes = [math.prod(shape) for group in groups for shape in group]
        parts = iter(rows.split_with_sizes(sizes, dim=1))
        (
            self.weights,
            self.weight_momentum,
            self.biases,
            self.bias_momentum,
            self.sources,  # each layer's input, then the logits
            self.deltas,  # the loss's gradient at each of them, before the ReLU
            (self.scales, self.settings),
        ) = ([next(parts).view(len(rows), *shape) for shape in group] for group in groups)

    @classmethod
    def allocate_zeros(cls, widths: Sequence[int], runs: int, device: torch.device | str) -> "RunStack":
        """Return a zero-filled `RunStack` on `device` for `runs` networks with the layer sizes `widths`."""
        return cls(widths, torch.zeros(runs, cls.compute_row_size(widths), device=device))

    @staticmethod
    def compute_row_size(widths: Sequence[int]) -> int:
        """Return the number of floats that one training run with the layer sizes `widths` occupies."""
        return sum(math.prod(shape) for group in _list_array_shapes(widths) for shape in group)

    def load_run(self, index: int, run: Run) -> None:
        """Copy the weights, momentum and settings of `run` into row `index`, which must be all zeros."""
        for target, source in zip(self.get_layers(index), run.network.layers, strict=True):
            target.copy_from(source)
        for target, source in zip(self.get_momentum(index), run.momentum or (), strict=False):
            target.copy_from(source)
        scale = 1 / (1 - run.dropout.probability) if run.dropout else 1.0
        self.settings[index, :3] = torch.tensor([run.rate, run.network.residual, scale])

    def get_layers(self, index: int) -> tuple[Layer, ...]:
        """Return views, without padding, of each layer's weight and bias for the run at `index`."""
        return self._strip_padding(index, self.weights, self.biases)

    def get_momentum(self, index: int) -> tuple[Layer, ...]:
        """Return views, without padding, of each layer's SGD momentum for the run at `index`."""
        return self._strip_padding(index, self.weight_momentum, self.bias_momentum)

    def compute_gradient(
        self, index: int, layer: int, gain: float, batch: int, device: torch.device
    ) -> Layer:
        """Recompute the gradient of `layer` for the run at `index`, from the last step's activations.

        The training kernels never store the gradient. It is computed on `device` even if the run is stored on
        the host, so that the rounding is always the same.

        Args:
            gain: The factor by which that step multiplied the layer's affine output.
            batch: That step's batch size.
        """
        delta = gain * self.deltas[layer + 1][index, :batch, : self.widths[layer + 1]].to(device)
        source = self.sources[layer][index, :batch, : self.widths[layer]].to(device).contiguous()
        return Layer(delta.T @ source, delta.sum(0))

    def _strip_padding(
        self, index: int, weights: Sequence[Tensor], biases: Sequence[Tensor]
    ) -> tuple[Layer, ...]:
        return tuple(
            Layer(weight[index, :outputs, :inputs], bias[index, :outputs])
            for weight, bias, (inputs, outputs) in zip(weights, biases, pairwise(self.widths), strict=True)
        )


def _list_array_shapes(widths: Sequence[int]) -> list[list[tuple[int, ...]]]:
    padded = [math.ceil(width / ALIGNMENT) * ALIGNMENT for width in widths]
    weights: list[tuple[int, ...]] = [(outputs, inputs) for inputs, outputs in pairwise(padded)]
    biases: list[tuple[int, ...]] = [(outputs,) for outputs in padded[1:]]
    sources: list[tuple[int, ...]] = [(MAX_BATCH, width) for width in padded]
    return [
        weights,
        weights,
        biases,
        biases,
        sources,
        sources,
        [(MAX_BATCH, sum(widths[1:-1])), (ALIGNMENT,)],
    ]
