"""Compute a network's logits for all 16 choices of which of its four branches (skippable layers) to run.

A choice is written as a bit mask. Masks that agree on their first branches share those activations, so one
walk over the tree of choices runs 15 branches where separate forward passes would run 32, and runs the first
layer once instead of 16 times.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.evaluation import BATCH
from runners.depth.model import BRANCHES, FULL_MASK, Network


@torch.no_grad()
def compute_all_mask_logits(network: Network, inputs: Tensor, batch: int = BATCH) -> Tensor:
    """Return the logits [16, n, classes] of `inputs` for each bit mask of the four skippable layers to run.

    Mask 15 runs all four. Its logits equal `network.forward` exactly, if that is run in batches of the same
    size `batch`.
    """
    stems = (F.linear(rows, *network.layers[0]).relu_() for rows in torch.split(inputs, batch))
    return torch.cat([_traverse_mask_tree(network, stem) for stem in stems], dim=1)


@torch.no_grad()
def compute_all_mask_logits_from_stem(network: Network, stem: Tensor, batch: int = BATCH) -> Tensor:
    """Return the logits [16, n, classes] for each bit mask of the four skippable layers to run.

    Args:
        stem: The output [n, width] of the network's first layer, after its ReLU.
    """
    return torch.cat([_traverse_mask_tree(network, rows) for rows in torch.split(stem, batch)], dim=1)


def _traverse_mask_tree(network: Network, stem: Tensor) -> Tensor:
    logits = stem.new_empty(FULL_MASK + 1, len(stem), network.widths[-1])

    # Depth first, so that only one activation per level is alive.
    def visit_branch(branch: int, mask: int, h: Tensor) -> None:
        if branch > BRANCHES:
            logits[mask] = F.linear(h, *network.layers[-1])
            return
        layer = network.layers[branch]
        bypass = h[:, : len(layer.bias)]  # already rectified, so a skip costs nothing
        visit_branch(branch + 1, mask, bypass)
        affine = F.linear(h, *layer)
        if network.residual:
            affine += bypass
        visit_branch(branch + 1, mask | 1 << branch - 1, affine.relu_())

    visit_branch(1, 0, stem)
    return logits
