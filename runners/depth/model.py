"""A six-layer MLP: an input layer (the stem), four skippable layers (the branches), and an output head.

A branch's gain multiplies its affine output, and a gain of 0 skips it. A mask is an integer whose bit j - 1
is set if branch j runs.

`widths` always has seven entries: the inputs, five hidden widths and the classes. The hidden widths never
grow, because a skipped branch passes on the leading coordinates of its input.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

BRANCHES = 4
FULL_MASK = 2**BRANCHES - 1
FULL_GAINS = (1.0,) * BRANCHES
LAYER_NAMES = ("stem", "branch1", "branch2", "branch3", "branch4", "head")


class Layer(NamedTuple):
    """An affine layer's parameters, or anything shaped like them, such as their momentum."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor  # [outputs]

    def to(self, device: torch.device | str) -> "Layer":
        """Return this layer on `device`, sharing its tensors if they are already there."""
        return Layer(self.weight.to(device), self.bias.to(device))

    def copy(self, device: torch.device | str | None = None) -> "Layer":
        """Return a contiguous copy, on `device` if passed, that shares no memory with this layer."""
        target = self.weight.device if device is None else device
        return Layer(*(t.detach().to(target, copy=True, memory_format=torch.contiguous_format) for t in self))

    def copy_from(self, source: "Layer") -> None:
        """Overwrite this layer's weight and bias with those of `source`."""
        self.weight.copy_(source.weight)
        self.bias.copy_(source.bias)


@dataclass(frozen=True, eq=False)
class Network:
    """An MLP's six affine layers, and whether the middle four (the branches) have residual connections."""

    layers: tuple[Layer, ...]
    residual: bool

    @property
    def widths(self) -> tuple[int, ...]:
        """The seven widths: the inputs, five hidden layers and the classes."""
        return (self.layers[0].weight.shape[1], *(len(layer.bias) for layer in self.layers))

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.layers[0].weight.device

    def forward(
        self, x: Tensor, gains: Sequence[float] = FULL_GAINS, dropout: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Return the logits [n, classes] of the images `x` [n, pixels].

        Args:
            gains: A multiplier for the affine output of each of the four middle layers. 0 skips the layer.
            dropout: A tensor of dropout multipliers for each of the five ReLU outputs.
        """
        h = F.relu(F.linear(x, *self.layers[0]))
        if dropout is not None:
            h = h * dropout[0]
        for branch, gain in enumerate(gains, start=1):
            h = self.apply_branch(branch, h, gain)
            if dropout is not None:
                h = h * dropout[branch]
        return F.linear(h, *self.layers[-1])

    def apply_branch(self, branch: int, h: Tensor, gain: float = 1.0) -> Tensor:
        """Return the output of the middle layer number `branch` (1 to 4) for its input `h`.

        `gain` multiplies the layer's affine output. With a gain of 0, the layer is skipped, and the leading
        columns of `h` are passed on.
        """
        layer = self.layers[branch]
        bypass = h[:, : len(layer.bias)]
        if gain == 0:
            return F.relu(bypass)
        affine = F.linear(h, *layer)
        if gain != 1:
            affine = gain * affine
        return F.relu(bypass + affine if self.residual else affine)

    def to(self, device: torch.device | str) -> "Network":
        """Return this network on `device`, sharing its tensors if they are already there."""
        return Network(tuple(layer.to(device) for layer in self.layers), self.residual)

    def copy(self, device: torch.device | str | None = None) -> "Network":
        """Return a contiguous copy, on `device` if passed, that shares no memory with this network."""
        return Network(tuple(layer.copy(device) for layer in self.layers), self.residual)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return a copy of this network as named NumPy arrays, which can be saved as a checkpoint.

        The keys are `LAYER.weight` and `LAYER.bias` for each name in `LAYER_NAMES`, and `residual`, which
        says whether the network has residual connections.
        """
        arrays = {
            f"{name}.{part}": tensor.numpy()
            for name, layer in zip(LAYER_NAMES, self.copy("cpu").layers, strict=True)
            for part, tensor in layer._asdict().items()
        }
        return arrays | {"residual": torch.tensor([self.residual]).numpy()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], device: torch.device | str = "cpu") -> "Network":
        """Build a network on `device` from the checkpoint `arrays` that `to_arrays` returns."""
        layers = tuple(
            Layer(*(torch.tensor(arrays[f"{name}.{part}"], device=device) for part in Layer._fields))
            for name in LAYER_NAMES
        )
        return cls(layers, bool(arrays["residual"].item()))


def initialise_network(widths: Sequence[int], seed: int, *, residual: bool = True) -> Network:
    """Return a new CPU network with the layer sizes `widths` and random weights from `seed`.

    The weights are exactly those of six `nn.Linear` layers created after `torch.manual_seed(seed)`.
    """
    generator = torch.Generator().manual_seed(seed)
    layers = []
    for inputs, outputs in pairwise(widths):
        weight, bias = torch.empty(outputs, inputs), torch.empty(outputs)
        torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5), generator=generator)
        bias.uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs), generator=generator)
        layers.append(Layer(weight, bias))
    return Network(tuple(layers), residual)


def convert_mask_to_gains(mask: int) -> tuple[float, ...]:
    """Return the four low bits of `mask` as floats, least significant first.

    These are the `gains` for `Network.forward`: 1 runs a skippable layer, and 0 skips it.
    """
    return tuple(float(mask >> bit & 1) for bit in range(BRANCHES))


def count_layer_macs(widths: Sequence[int]) -> tuple[int, ...]:
    """Return the multiply-accumulates per example of each layer of an MLP with the layer sizes `widths`."""
    return tuple(inputs * outputs for inputs, outputs in pairwise(widths))


def count_mask_macs(widths: Sequence[int], mask: int = FULL_MASK) -> int:
    """Return the multiply-accumulates per example of the layers that run under `mask`.

    Args:
        widths: The network's layer sizes, from the inputs to the classes.
        mask: A bit mask of the four skippable layers to run. The first and last layers always count.
    """
    stem, *branches, head = count_layer_macs(widths)
    return stem + head + sum(macs for bit, macs in enumerate(branches) if mask >> bit & 1)
