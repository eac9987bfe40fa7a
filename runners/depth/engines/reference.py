"""The reference engine: autograd, one run at a time. Every other engine is checked against it."""

import torch
from torch.nn import functional as F

from runners.depth.engines.interface import MOMENTUM, Epoch, Run
from runners.depth.engines.serial import RunState, SerialEngine
from runners.depth.model import Layer, Network


class ReferenceEngine(SerialEngine):
    """The `Engine` that uses plain autograd, against which the others are checked."""

    name = "reference"

    def _train_run(self, run: Run, state: RunState, epoch: Epoch) -> tuple[RunState, float]:
        network = Network(state.weights, run.network.residual).copy(self._device)
        momentum = tuple(layer.copy(self._device) for layer in state.momentum)
        parameters = [tensor.requires_grad_() for layer in network.layers for tensor in layer]
        velocities = [tensor for layer in momentum for tensor in layer]
        losses = []
        for rows, gains in zip(epoch.order.to(self._device), epoch.gains.tolist(), strict=True):
            dropout = (
                run.dropout.sample_dropout_multipliers(len(rows), network.widths[1:-1])
                if run.dropout
                else None
            )
            logits = network.forward(self._examples.inputs[rows], gains, dropout)
            loss = F.cross_entropy(logits, self._examples.labels[rows])
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            with torch.no_grad():
                for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
                    # A zero gradient would still decay the momentum, so a skipped branch gets no update.
                    if gradient is not None:
                        velocity.mul_(MOMENTUM).add_(gradient)
                        parameter.sub_(velocity, alpha=run.rate)
            losses.append(loss.detach())
        weights = tuple(Layer(w.detach(), b.detach()) for w, b in network.layers)
        pairs = zip(gradients[::2], gradients[1::2], strict=True)
        last_gradient = tuple(None if weight is None else Layer(weight, bias) for weight, bias in pairs)
        return RunState(weights, momentum, last_gradient), float(torch.stack(losses).double().mean())
