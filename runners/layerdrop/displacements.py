"""Measure how skipping one layer changes the hidden state, and how the logits respond to that change."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.engines.interface import Examples
from runners.depth.model import BRANCHES, Network


class Displacement(NamedTuple):
    """Per-image measurements of the effect of skipping one layer.

    The hidden state after the layer is h if it runs, and q if it is skipped. Derivatives at h are taken in
    two directions: q - h, and a Gaussian random vector of the same length.
    """

    skipped: Tensor  # [image, class]: the logits without the branch
    norm: Tensor  # [image]: |q - h| / |h|
    angle: Tensor  # [image]: NaN where h or q is zero
    autograd: Tensor  # [image]: the slope of the CE along q - h, by backpropagation
    exact: Tensor  # [direction, image, class]: the derivative of the logits
    differences: Tensor  # [direction, step, image, class]: its central finite differences
    steepest: Tensor  # [image]: |gradient| |q - h|, the steepest slope of the CE along a move of that length


def measure_layer_skip_effects(
    network: Network, examples: Examples, steps: Sequence[float], seed: int
) -> Displacement:
    """Measure the effect on `examples` of skipping each of the four middle layers of `network` in turn.

    Args:
        steps: The step sizes of the finite differences.
        seed: The seed of the random directions that serve as a control.

    Returns:
        The measurements in the dtype of `network`, with a new first axis for the skipped layer.
    """
    generator = torch.Generator().manual_seed(seed)
    h = F.relu(F.linear(examples.inputs, *network.layers[0]))
    per_branch = []
    for branch in range(1, BRANCHES + 1):
        h, q = network.apply_branch(branch, h), network.apply_branch(branch, h, gain=0)
        noise = torch.randn(h.shape, generator=generator).to(h)
        with warnings.catch_warnings():
            # The first `torch.func.jvp` calls `torch.jit.script`, and torch warns about its own call.
            warnings.filterwarnings("ignore", "`torch.jit.script` is not supported", FutureWarning)
            per_branch.append(
                _measure_single_layer_skip_effect(network, branch, h, q, noise, examples.labels, steps)
            )
    return Displacement(*map(torch.stack, zip(*per_branch, strict=True)))


def _measure_single_layer_skip_effect(
    network: Network, branch: int, h: Tensor, q: Tensor, noise: Tensor, labels: Tensor, steps: Sequence[float]
) -> Displacement:
    def forward_remaining_layers(state: Tensor) -> Tensor:
        for later_branch in range(branch + 1, BRANCHES + 1):
            state = network.apply_branch(later_branch, state)
        return F.linear(state, *network.layers[-1])

    def compute_central_difference(direction: Tensor, step: float) -> Tensor:
        return (
            forward_remaining_layers(h + step * direction) - forward_remaining_layers(h - step * direction)
        ) / (2 * step)

    delta = q - h
    length = delta.norm(dim=1)
    directions = (delta, F.normalize(noise) * length[:, None])
    leaf = h.detach().requires_grad_()
    logits = forward_remaining_layers(leaf)
    loss = F.cross_entropy(logits, labels, reduction="sum")
    (gradient,) = torch.autograd.grad(loss, leaf, retain_graph=True)
    return Displacement(
        skipped=forward_remaining_layers(q),
        norm=length / h.norm(dim=1).clamp_min(1e-12),
        angle=compute_row_angles(h, q),
        autograd=(gradient * delta).sum(dim=1),
        exact=torch.stack([torch.func.jvp(forward_remaining_layers, (h,), (v,))[1] for v in directions]),
        differences=torch.stack(
            [torch.stack([compute_central_difference(v, step) for step in steps]) for v in directions]
        ),
        steepest=compute_gradient_norm(logits, labels, leaf) * length,
    )


def compute_gradient_norm(logits: Tensor, labels: Tensor, state: Tensor) -> Tensor:
    """Return the norm of each image's cross-entropy gradient with respect to the hidden `state`.

    `logits` must have been computed from `state`. The cross-entropy is softplus(x), where x is the log odds
    of a mistake. Differentiating it in that form keeps the true class's term, which ordinary backpropagation
    rounds away on a confidently classified image, even in float64.
    """
    label_index = labels[:, None]
    log_odds = (
        logits.scatter(1, label_index, -torch.inf).logsumexp(dim=1) - logits.gather(1, label_index)[:, 0]
    )
    (gradient,) = torch.autograd.grad(log_odds.sum(), state)
    return log_odds.detach().sigmoid() * gradient.square().sum(dim=1).sqrt()


def compute_row_angles(first: Tensor, second: Tensor) -> Tensor:
    """Return the angle in radians between matching rows. Unlike arccos, this is accurate for small angles."""
    u, v = (rows / rows.norm(dim=1, keepdim=True) for rows in (first, second))
    return 2 * torch.atan2((u - v).norm(dim=1), (u + v).norm(dim=1))
