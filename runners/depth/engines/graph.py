"""A GPU training engine that replays autograd steps from CUDA graphs, for one run at a time.

There is one graph for each combination of skipped branches. All graphs update the same network, into which
each run's weights are copied for its epoch. So runs share their graphs, and the graphs share the memory for
their gradients.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.sgd import sgd

from runners.depth.engines.cuda import use_device
from runners.depth.engines.graph_cache import GraphCache
from runners.depth.engines.interface import MOMENTUM, Epoch, Examples, Run
from runners.depth.engines.schedule import Schedule
from runners.depth.engines.serial import RunState, SerialEngine
from runners.depth.model import Layer, Network


class GraphEngine(SerialEngine):
    """The `Engine` that replays each SGD step from a CUDA graph, one run at a time.

    `fused` selects PyTorch's fused SGD update. With `fused=False` the update is PyTorch's `foreach` SGD, as
    in the published experiments that the built-in studies replicate.
    """

    name = "cuda-graph"

    def __init__(
        self, runs: Sequence[Run], examples: Examples, *, tf32: bool = True, fused: bool = True
    ) -> None:
        super().__init__(runs, examples)
        self._tf32, self._fused = tf32, fused
        self._trainer: _GraphTrainer | None = None

    def _train_run(self, run: Run, state: RunState, epoch: Epoch) -> tuple[RunState, float]:
        with use_device(self._device, tf32=self._tf32):
            if self._trainer is None or self._trainer.schedule.shape != epoch.order.shape:
                self._trainer = _GraphTrainer(run.network, self._examples, epoch.order.shape, self._fused)
            return self._trainer.train_epoch(run, state, epoch)


class _StepConfig(NamedTuple):
    """The settings of a training step that a CUDA graph fixes when it is captured.

    Each distinct combination of settings needs its own graph.
    """

    # For each branch: None if it is skipped, or else whether it has a gain other than 1. The gain itself is
    # read on the device, so a schedule that changes it every epoch needs no new graph.
    pattern: tuple[bool | None, ...]
    residual: bool
    dropout: bool
    rate: float

    @property
    def layers(self) -> list[int]:
        """The indices of the layers that are not skipped."""
        return [layer for layer, scaled in enumerate((False, *self.pattern, False)) if scaled is not None]


class _GraphTrainer:
    def __init__(self, template: Network, examples: Examples, shape: Sequence[int], fused: bool) -> None:
        device = examples.inputs.device
        self.schedule = Schedule(1, shape, device)
        self._examples, self._fused, self._hidden = examples, fused, list(template.widths[1:-1])
        self._weights = template.copy(device).layers
        self._momentum = tuple(Layer(*map(torch.zeros_like, layer)) for layer in self._weights)
        self._scales = torch.ones(self.schedule.batch, sum(self._hidden), device=device)
        self._factors = torch.zeros(self.schedule.batch * 2 * sum(template.widths), device=device)
        self._graphs = GraphCache(device)

    def train_epoch(self, run: Run, state: RunState, epoch: Epoch) -> tuple[RunState, float]:
        """Train `run` on the batches of `epoch`, starting from the weights and momentum in `state`.

        Returns:
            The run's new state, and its mean loss.
        """
        run_settings = (run.network.residual, run.dropout is not None, run.rate)
        steps = [
            _StepConfig(tuple(gain != 1 if gain else None for gain in gains), *run_settings)
            for gains in epoch.gains.tolist()
        ]
        replays = {
            step: self._graphs.get_or_capture_graph(
                step, partial(self._train_step, step), self.schedule.clear
            )
            for step in dict.fromkeys(steps)
        }
        for target, source in zip(
            self._weights + self._momentum, state.weights + state.momentum, strict=True
        ):
            target.copy_from(source)
        self.schedule.load_epochs([epoch])
        for step in steps:
            if run.dropout:
                # Drawn outside the graph, which would replay the same mask.
                run.dropout.fill_dropout_multipliers(self._scales)
            replays[step]()

        new_state = RunState(
            tuple(layer.copy() for layer in self._weights),
            tuple(layer.copy() for layer in self._momentum),
            self._compute_gradient(steps[-1]),
        )
        return new_state, self.schedule.compute_mean_losses()[0]

    def _compute_gradient(self, last_step: _StepConfig) -> tuple[Layer | None, ...]:
        """Recompute each layer's gradient at the last training step, with None for a skipped layer.

        The original gradient cannot be read, because the CUDA graphs reuse its memory.
        """
        shapes = [self._weights[layer].weight.shape for layer in last_step.layers]
        widths = [width for shape in shapes for width in shape]
        factors = self._get_gradient_factor_buffer(sum(widths)).split_with_sizes(widths, dim=1)
        gradients = {
            layer: Layer(error.T @ source, error.sum(0))
            for layer, error, source in zip(last_step.layers, factors[::2], factors[1::2], strict=True)
        }
        return tuple(map(gradients.get, range(len(self._weights))))

    def _get_gradient_factor_buffer(self, columns: int) -> Tensor:
        """Return a [batch, `columns`] view of the buffer from which weight gradients are recomputed.

        For each layer that the last step executed, the buffer holds the gradient at its output and then its
        input. The product of those two is the layer's weight gradient.
        """
        return self._factors[: self.schedule.batch * columns].view(-1, columns)

    def _train_step(self, step: _StepConfig) -> None:
        (rows,), (gains,) = self.schedule.get_current_step()
        # New leaf tensors keep autograd from reusing the CUDA stream of an earlier step.
        layers = {
            layer: Layer(*(tensor.detach().requires_grad_() for tensor in self._weights[layer]))
            for layer in step.layers
        }
        sources, affines = self._run_forward_pass(
            layers, self._examples.inputs.index_select(0, rows), step, gains
        )
        loss = F.cross_entropy(affines[-1], self._examples.labels.index_select(0, rows))
        parameters = [tensor for layer in layers.values() for tensor in layer]
        all_gradients = torch.autograd.grad(loss, [*parameters, *affines])
        gradients, errors = all_gradients[: len(parameters)], all_gradients[len(parameters) :]
        with torch.no_grad():
            sgd(
                parameters,
                [gradient.contiguous() for gradient in gradients],
                [tensor for layer in layers for tensor in self._momentum[layer]],
                foreach=not self._fused,
                fused=self._fused,
                lr=step.rate,
                momentum=MOMENTUM,
                dampening=0.0,
                weight_decay=0.0,
                nesterov=False,
                maximize=False,
            )
            self.schedule.finish_step(loss)
            factors = [factor for pair in zip(errors, sources, strict=True) for factor in pair]
            torch.cat(
                factors,
                dim=1,
                out=self._get_gradient_factor_buffer(sum(factor.shape[1] for factor in factors)),
            )

    def _run_forward_pass(
        self, layers: dict[int, Layer], h: Tensor, step: _StepConfig, gains: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Run the forward pass, and return the inputs and the affine outputs of the layers that ran.

        Args:
            layers: The weights and biases, by layer index.
            h: The batch of flattened images.
            step: Which layers are skipped or scaled, and whether residual connections and dropout are used.
            gains: The multiplier of each layer's affine output. It is read only on the device, so that a CUDA
                graph can capture this method.
        """
        scales = self._scales.split_with_sizes(self._hidden, dim=1)
        sources, affines = [], []
        for layer, scaled in enumerate((False, *step.pattern)):
            bypass = h[:, : self._hidden[layer]]
            if scaled is None:
                h = bypass
            else:
                sources.append(h)
                affines.append(F.linear(h, *layers[layer]))
                affine = gains[layer] * affines[-1] if scaled else affines[-1]
                h = F.relu(bypass + affine if step.residual and layer else affine)
            if step.dropout:
                h = h * scales[layer]
        return [*sources, h], [*affines, F.linear(h, *layers[len(self._hidden)])]
