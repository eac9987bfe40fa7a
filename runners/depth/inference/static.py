"""Inference that skips the same layers for all images, and computes only outputs that affect the logits.

A skipped layer passes on only the leading columns of its input, so the layer before it need not compute the
other columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.evaluation import BATCH
from runners.depth.model import BRANCHES, FULL_MASK, Network


class LiveLayer(NamedTuple):
    """A layer that is not skipped during inference, and the part of its output that must be computed.

    Attributes:
        layer: The layer's index, from 0 to 5.
        outputs: The number of output units, counted from the first, that affect the logits.
    """

    layer: int
    outputs: int


def list_executed_layers(widths: Sequence[int], mask: int) -> tuple[LiveLayer, ...]:
    """Return the layers that run under `mask`, each with the number of its outputs that are needed.

    Args:
        widths: The network's layer sizes, from the inputs to the classes.
        mask: A bit mask of the four skippable layers to run. The first and last layers always run.
    """
    if not 0 <= mask <= FULL_MASK:
        raise ValueError(f"Mask {mask} does not exist. Masks run from 0 to {FULL_MASK}.")
    active_layers = [0, *(bit + 1 for bit in range(BRANCHES) if mask >> bit & 1), BRANCHES + 1]
    next_layers = [*active_layers[1:], BRANCHES + 2]
    return tuple(
        LiveLayer(layer, widths[next_layer])
        for layer, next_layer in zip(active_layers, next_layers, strict=True)
    )


def count_required_macs(widths: Sequence[int], mask: int) -> int:
    """Return the multiply-accumulates per example that affect the logits when some layers are skipped.

    The count leaves out the skipped layers, and also the hidden units that no later layer reads.

    Args:
        widths: The network's layer sizes, from the inputs to the classes.
        mask: A bit mask of the four skippable layers to run.
    """
    return sum(widths[layer] * outputs for layer, outputs in list_executed_layers(widths, mask))


@torch.no_grad()
def compute_fixed_mask_logits(network: Network, inputs: Tensor, mask: int, batch: int = BATCH) -> Tensor:
    """Return the logits [n, classes] of the images `inputs` [n, pixels], skipping the same layers for all.

    Hidden units that cannot affect the logits are not computed. This changes the result only by rounding.

    Args:
        mask: A bit mask of the four skippable layers to run.
        batch: The maximum batch size.
    """
    *hidden, _ = list_executed_layers(network.widths, mask)
    logits = []
    for h in torch.split(inputs, batch):
        for layer, outputs in hidden:
            weight, bias = network.layers[layer]
            affine = F.linear(h, weight[:outputs], bias[:outputs])
            if network.residual and layer > 0:
                affine += h[:, :outputs]
            h = affine.relu_()
        logits.append(F.linear(h, *network.layers[-1]))
    return torch.cat(logits)
