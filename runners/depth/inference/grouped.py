"""Inference in which each image skips its own set of layers, by running images with equal sets together."""

import torch
from torch import Tensor

from runners.depth.evaluation import BATCH
from runners.depth.inference.static import compute_fixed_mask_logits
from runners.depth.model import Network


@torch.no_grad()
def compute_grouped_logits(network: Network, inputs: Tensor, masks: Tensor, batch: int = BATCH) -> Tensor:
    """Return the logits [n, classes] of `inputs`, running for each image only the layers that it selects.

    All n images are sorted by mask at once, so that even rare masks get large batches.

    Args:
        masks: One bit mask for each image. A set bit runs the corresponding branch (skippable layer).
        batch: The maximum batch size.
    """
    sorted_masks, order = masks.sort(stable=True)
    distinct_masks, counts = torch.stack(torch.unique_consecutive(sorted_masks, return_counts=True)).tolist()
    logits = inputs.new_empty(len(inputs), network.widths[-1])
    for mask, group in zip(distinct_masks, order.split_with_sizes(counts), strict=True):
        for rows in torch.split(group, batch):
            logits[rows] = compute_fixed_mask_logits(network, inputs.index_select(0, rows), mask, batch)
    return logits
