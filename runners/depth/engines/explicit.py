"""The CPU training engine: a hand-written backward pass over preallocated buffers.

With narrow layers, autograd spends most of a step on bookkeeping. Here a step is little more than its matrix
products, for three reasons. First, activations are stored as [features, batch], so the leading features that
a skipped branch passes on are contiguous, and a row of ones makes the bias one more column of the weights.
Second, each weight gradient is added to the momentum by the product that forms it. Third, outputs that a
skipped branch would discard are not computed.

Each run finishes its epoch before the next one starts. Its state then stays in the CPU cache, and no library
call ever sees two runs, so its results cannot depend on the other runs in its group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.engines.interface import MOMENTUM, Epoch, Examples, Run
from runners.depth.engines.memory import halve_run_count
from runners.depth.model import BRANCHES, Layer, Network

HEAD = BRANCHES + 1
VECTOR_WIDTH = 8  # floats in an AVX register; matrix products are fastest on multiples of it

# A dead unit's momentum decays into the denormal range and sticks there, where many CPUs are far slower. So
# values below NEGLIGIBLE are set to zero every SWEEP_EVERY updates. They are too small to move a weight, and
# anything larger cannot decay to a denormal in that many updates.
NEGLIGIBLE = 1e-25
SWEEP_EVERY = 128

_DECAY = torch.tensor(MOMENTUM)  # converting a Python float on every call would cost more than the product


class ExplicitEngine:
    """The CPU `Engine`, which trains one run at a time with a hand-written backward pass."""

    name = "explicit"

    def __init__(self, runs: Sequence[Run], examples: Examples) -> None:
        pixels = examples.inputs.shape[1]
        inputs = F.pad(examples.inputs, (0, _compute_padded_width(pixels) - pixels))
        inputs[:, pixels] = 1
        self._run_trainers = [_RunTrainer(run, Examples(inputs, examples.labels)) for run in runs]
        self.max_resident_runs = len(runs)

    def halve_resident_runs(self) -> None:
        """Halve `max_resident_runs`, the number of runs that callers should process at once.

        Nothing is moved, because this engine keeps all runs in host memory.
        """
        self.max_resident_runs = halve_run_count(self.max_resident_runs)

    def train_epoch(self, epochs: Sequence[Epoch | None]) -> list[float]:
        """Train each of this engine's networks for one epoch, and return the mean loss of each.

        Args:
            epochs: For each network, the epoch's batches and skipped layers. With None, that network is not
                trained and its loss is NaN.
        """
        with torch.inference_mode():
            pairs = zip(self._run_trainers, epochs, strict=True)
            return [trainer.train_epoch(epoch) if epoch else math.nan for trainer, epoch in pairs]

    def get_network(self, run: int) -> Network:
        """Return the current weights of the run at index `run`."""
        trainer = self._run_trainers[run]
        return Network(
            tuple(map(_unpack_layer, trainer.weights, trainer.widths)), trainer.run.network.residual
        )

    def get_momentum(self, run: int) -> tuple[Layer, ...]:
        """Return each layer's SGD momentum for the run at index `run`."""
        trainer = self._run_trainers[run]
        return tuple(map(_unpack_layer, trainer.momentum, trainer.widths))

    def compute_gradient(self, run: int) -> tuple[Layer | None, ...]:
        """Recompute each layer's gradient at the last SGD step of the training run at index `run`.

        The entry is None for a layer that the step skipped.
        """
        trainer = self._run_trainers[run]
        gradients: list[Layer | None] = [None] * len(trainer.weights)
        for buffers in trainer.last_buffers:
            packed = torch.zeros_like(buffers.weights)
            packed[: len(buffers.d_out)] = (
                trainer.last_gains[buffers.layer] * buffers.d_out @ buffers.source_t
            )
            gradients[buffers.layer] = _unpack_layer(packed, trainer.widths[buffers.layer])
        return tuple(gradients)


@dataclass(frozen=True, eq=False, slots=True)
class _LayerBuffers:
    """The views of preallocated tensors that one layer's forward and backward pass read and write.

    The layer writes its output directly to the input buffer of the next layer that is not skipped.
    """

    layer: int
    dropouts: range  # the ReLUs that its output passes: its own, and those of the branches skipped after it
    weights: Tensor  # [outputs, inputs + 1 + padding]
    momentum: Tensor
    live_weights: Tensor  # the rows whose outputs are read
    live_momentum: Tensor
    idle_momentum: Tensor | None  # the other rows, whose gradient is zero
    back_weights: Tensor  # [inputs, live]: transposed, without the bias
    source: Tensor  # [inputs + 1 + padding, batch]
    source_t: Tensor
    bypass: Tensor | None  # [live, batch]
    out: Tensor  # [live, batch]
    active: Tensor  # [live, batch]: scratch space for the ReLU's derivative
    d_out: Tensor  # [live, batch]: the loss's gradient before the ReLU
    d_bypass: Tensor  # [inputs, batch]: `d_out`, padded with rows of zeros
    d_source: Tensor  # [inputs, batch]


class _RunTrainer:
    def __init__(self, run: Run, examples: Examples) -> None:
        self.run, self.examples, self.widths = run, examples, run.network.widths
        self.weights = [_pack_layer(layer) for layer in run.network.layers]
        self.momentum = list(
            map(_pack_layer, run.momentum) if run.momentum else map(torch.zeros_like, self.weights)
        )
        self.last_buffers: Sequence[_LayerBuffers] = ()
        self.last_gains: Sequence[float] = ()
        self._updates = list(run.updates or [0] * len(self.weights))
        self._allocate_buffers(0)

    def train_epoch(self, epoch: Epoch) -> float:
        """Take an SGD step on each batch of `epoch` and return the mean loss."""
        steps, batch = epoch.order.shape
        if batch != self._batch:
            self._allocate_buffers(batch)
        labels = self.examples.labels[epoch.order]
        logits = torch.empty(steps, self.widths[-1], batch)
        targets = torch.zeros_like(logits).scatter_(1, labels[:, None], -1 / batch)
        gains = F.pad(epoch.gains, (1, 1), value=1).tolist()
        for arguments in zip(epoch.order, gains, logits, targets, strict=True):
            self._train_step(*arguments)
        return float(F.cross_entropy(logits, labels, reduction="none").double().mean())

    def _train_step(self, rows: Tensor, gains: Sequence[float], logits: Tensor, targets: Tensor) -> None:
        pattern = tuple(map(bool, gains))
        if pattern not in self._buffers_by_pattern:
            self._buffers_by_pattern[pattern] = self._build_active_layer_buffers(pattern)
        self.last_buffers, self.last_gains = self._buffers_by_pattern[pattern], gains
        *hidden, head = self.last_buffers
        scales = (
            self.run.dropout.sample_dropout_multipliers(self._batch, self.widths[1:-1])
            if self.run.dropout
            else None
        )

        torch.index_select(self.examples.inputs, 0, rows, out=self._images)
        for buffers in hidden:
            if buffers.bypass is None:
                buffers.out.addmm_(buffers.live_weights, buffers.source, beta=0, alpha=gains[buffers.layer])
            else:
                torch.addmm(
                    buffers.bypass,
                    buffers.live_weights,
                    buffers.source,
                    alpha=gains[buffers.layer],
                    out=buffers.out,
                )
            buffers.out.relu_()
            if scales:
                for relu in buffers.dropouts:
                    buffers.out.mul_(scales[relu].T[: len(buffers.out)])
        torch.mm(head.weights, head.source, out=logits)

        torch.add(targets, logits.softmax(0), alpha=1 / self._batch, out=head.d_out)
        torch.hardshrink(head.d_out, NEGLIGIBLE, out=head.d_out)
        self._backpropagate_layer(head, 1.0)
        for buffers in reversed(hidden):
            buffers.d_out.mul_(torch.sign(buffers.out, out=buffers.active))
            if self.run.dropout:
                # A dropped unit's output is 0, so the line above has already dropped its gradient.
                buffers.d_out.div_((1 - self.run.dropout.probability) ** len(buffers.dropouts))
            self._backpropagate_layer(buffers, gains[buffers.layer])

    def _backpropagate_layer(self, buffers: _LayerBuffers, gain: float) -> None:
        """Compute the gradient at one layer's input, then apply the SGD update to that layer's weights.

        Args:
            gain: The factor by which the forward pass multiplied the layer's affine output.
        """
        if buffers.bypass is not None:
            torch.addmm(
                buffers.d_bypass, buffers.back_weights, buffers.d_out, alpha=gain, out=buffers.d_source
            )
        elif buffers.layer > 0:
            buffers.d_source.addmm_(buffers.back_weights, buffers.d_out, beta=0, alpha=gain)
        buffers.live_momentum.addmm_(buffers.d_out, buffers.source_t, beta=MOMENTUM, alpha=gain)
        if buffers.idle_momentum is not None:
            buffers.idle_momentum.mul_(_DECAY)
        buffers.weights.sub_(buffers.momentum, alpha=self.run.rate)
        self._updates[buffers.layer] += 1
        if self._updates[buffers.layer] % SWEEP_EVERY == 0:
            torch.hardshrink(buffers.momentum, NEGLIGIBLE, out=buffers.momentum)

    def _allocate_buffers(self, batch: int) -> None:
        """Allocate each layer's input and gradient buffers for batches of size `batch`.

        An input buffer has the shape [features, batch], and is filled with zeros. The row after the last
        feature is set to 1, so that the bias can be one more column of the weight matrix.
        """
        self._batch = batch
        self._images = torch.zeros(batch, _compute_padded_width(self.widths[0]))
        self._sources = [
            self._images.T,
            *(torch.zeros(_compute_padded_width(width), batch) for width in self.widths[1:]),
        ]
        for source, width in zip(self._sources, self.widths, strict=True):
            source[width] = 1
        self._deltas = [torch.zeros(max(self.widths[1:]), batch) for _ in self.widths]
        self._buffers_by_pattern: dict[tuple[bool, ...], list[_LayerBuffers]] = {}

    def _build_active_layer_buffers(self, pattern: Sequence[bool]) -> list[_LayerBuffers]:
        active_layers = [layer for layer, is_active in enumerate(pattern) if is_active]
        return [
            self._build_layer_buffers(layer, next_layer)
            for layer, next_layer in pairwise([*active_layers, HEAD + 1])
        ]

    def _build_layer_buffers(self, layer: int, next_layer: int) -> _LayerBuffers:
        inputs, live = self.widths[layer], self.widths[next_layer]
        weights, momentum, source = self.weights[layer], self.momentum[layer], self._sources[layer]
        return _LayerBuffers(
            layer=layer,
            dropouts=range(layer, next_layer),
            weights=weights,
            momentum=momentum,
            live_weights=weights[:live],
            live_momentum=momentum[:live],
            idle_momentum=momentum[live:] if live < len(momentum) else None,
            back_weights=weights[:live, :inputs].T,
            source=source,
            source_t=source.T,
            bypass=source[:live] if self.run.network.residual and 0 < layer < HEAD else None,
            out=self._sources[next_layer][:live],
            active=self._deltas[0][:live],  # the images need no gradient, so their buffer is spare
            d_out=self._deltas[next_layer][:live],
            d_bypass=self._deltas[next_layer][:inputs],
            d_source=self._deltas[layer][:inputs],
        )


def _compute_padded_width(inputs: int) -> int:
    return math.ceil((inputs + 1) / VECTOR_WIDTH) * VECTOR_WIDTH


def _pack_layer(layer: Layer) -> Tensor:
    inputs = layer.weight.shape[1]
    return F.pad(torch.column_stack(layer), (0, _compute_padded_width(inputs) - inputs - 1))


def _unpack_layer(packed: Tensor, inputs: int) -> Layer:
    # Contiguous, so that evaluating this network rounds exactly as evaluating its checkpoint does.
    return Layer(packed[:, :inputs].contiguous(), packed[:, inputs].contiguous())
