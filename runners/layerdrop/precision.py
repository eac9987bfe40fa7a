"""Run a network in float64, float32 or emulated TF32."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from runners.depth.model import Layer, Network

TF32_BITS = 11  # of the significand; float32 has 24


class EmulatedTF32(TorchFunctionMode):
    """A context manager that makes `F.linear` emulate a GPU's TF32 arithmetic on any device.

    The input and the weights are rounded to TF32, and their products are summed in float32.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is F.linear:
            args = (to_tf32(args[0]), to_tf32(args[1]), *args[2:])
        return func(*args, **(kwargs or {}))


def to_tf32(values: Tensor) -> Tensor:
    """Round `values` to the nearest TF32 numbers. For autograd, the rounding is the identity function."""
    significand, exponent = torch.frexp(values.detach())
    rounded = torch.ldexp((significand * 2**TF32_BITS).round(), exponent - TF32_BITS)
    return values + (rounded - values.detach())


class Precision(NamedTuple):
    """A floating-point precision in which a network can be run.

    Attributes:
        dtype: The dtype of the weights and inputs.
        mode: Creates the context manager in which to run the network, for example to emulate TF32.
    """

    dtype: torch.dtype
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext


PRECISIONS = {
    "float64": Precision(torch.float64),
    "float32": Precision(torch.float32),
    "tf32": Precision(torch.float32, EmulatedTF32),
}


def cast_network(network: Network, dtype: torch.dtype) -> Network:
    """Return `network` with its weights converted to `dtype`."""
    layers = tuple(Layer(layer.weight.to(dtype), layer.bias.to(dtype)) for layer in network.layers)
    return Network(layers, network.residual)
