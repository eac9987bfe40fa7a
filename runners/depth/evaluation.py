"""Compute the logits, cross-entropy and accuracy of a network, with no layer skipped and no dropout."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.engines.interface import Examples
from runners.depth.model import Network

BATCH = 2048


@dataclass(frozen=True)
class Score:
    """A network's mean cross-entropy and accuracy on a split."""

    ce: float
    accuracy: float


@torch.no_grad()
def compute_logits(network: Network, inputs: Tensor) -> Tensor:
    """Return the logits [n, classes] of `inputs` [n, pixels], computed in batches without gradients."""
    return torch.cat([network.forward(batch) for batch in torch.split(inputs, BATCH)])


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each example's cross-entropy in float64, because float32 rounds very small losses to 0."""
    return F.cross_entropy(logits.double(), labels, reduction="none")


def score_network(network: Network, examples: Examples) -> Score:
    """Return the mean cross-entropy and accuracy of `network` on `examples`."""
    return score_logits([compute_logits(network, examples.inputs)], examples.labels)[0]


def score_logits(outputs: Iterable[Tensor], labels: Tensor) -> list[Score]:
    """Return a `Score` for each tensor in `outputs`, which holds the logits of one network each.

    A score's cross-entropy and accuracy are NaN if any of that network's logits is not finite. Each network's
    means are computed separately, so their rounding does not depend on the number of networks. All scores are
    copied from the device in one transfer.
    """
    rows = []
    for network_logits in outputs:
        means = torch.stack(
            [
                compute_cross_entropy(network_logits, labels).mean(),
                (network_logits.argmax(1) == labels).double().mean(),
            ]
        )
        rows.append(means.where(network_logits.isfinite().all(), math.nan))
    return [Score(*row) for row in torch.stack(rows).tolist()]
