"""A GPU training engine that advances many runs at once, with one CUDA graph of 13 Triton kernels per step.

A step is bound by memory traffic. It passes five times over a matrix the size of the weights: one read in the
forward pass, and a read and a write of the weights and of their momentum in the backward pass.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from runners.depth.engines import kernels
from runners.depth.engines.cuda import use_device
from runners.depth.engines.graph_cache import GraphCache
from runners.depth.engines.interface import MOMENTUM, Epoch, Examples, Run
from runners.depth.engines.memory import halve_run_count, retry_on_out_of_memory
from runners.depth.engines.schedule import Schedule
from runners.depth.engines.stack import ALIGNMENT, MAX_BATCH, RunStack
from runners.depth.model import LAYER_NAMES, Layer, Network
from sealbook import InputError

MEMORY_SHARE = 0.7  # of free device memory; the rest is for validation and telemetry
# Columns per Triton program. It is fixed: tuning it to the cohort's size would change a run's rounding.
TILE = 64


class FusedEngine:
    """The `Engine` that trains all runs together with fused Triton kernels.

    If the runs need more than `memory` bytes, they are stored on the host, and each epoch copies them to the
    device in chunks.
    """

    name = "triton-cohort"

    def __init__(
        self, runs: Sequence[Run], examples: Examples, *, tf32: bool = True, memory: float | None = None
    ) -> None:
        self._runs, self._examples, self._tf32 = runs, examples, tf32
        self._device, self._widths = examples.inputs.device, runs[0].network.widths
        self._last_gains = [[0.0] * len(LAYER_NAMES) for _ in runs]
        self._batch = 0
        self._cohort: _Cohort | None = None
        self._all_runs = RunStack.allocate_zeros(self._widths, 0, "cpu")
        self.max_resident_runs = len(runs)
        memory = _get_memory_budget(self._device) if memory is None else memory
        run_bytes = RunStack.compute_row_size(self._widths) * torch.float32.itemsize
        while self.max_resident_runs > 1 and self.max_resident_runs * run_bytes > memory:
            self.max_resident_runs = halve_run_count(self.max_resident_runs)
        self._all_runs = retry_on_out_of_memory(self, self._initialise_stack)

    def train_epoch(self, epochs: Sequence[Epoch | None]) -> list[float]:
        """Train each of this engine's networks for one epoch, and return the mean loss of each.

        Args:
            epochs: For each network, the epoch's batches and skipped layers. With None, that network is not
                trained and its loss is NaN.
        """
        active_epochs = {run: epoch for run, epoch in enumerate(epochs) if epoch}
        for run, epoch in active_epochs.items():
            self._batch = _validate_batch_size(epoch.order.shape[1])
            self._last_gains[run] = [1.0, *epoch.gains[-1].tolist(), 1.0]
        losses: dict[int, float] = {}
        with use_device(self._device, tf32=self._tf32):
            while pending_runs := [run for run in active_epochs if run not in losses]:
                losses |= self._train_chunk(pending_runs[0], active_epochs)
        return [losses[run] if run in active_epochs else math.nan for run in range(len(epochs))]

    def get_network(self, run: int) -> Network:
        """Return the current weights of the run at index `run`, on the device."""
        return Network(self._all_runs.get_layers(run), self._runs[run].network.residual).to(self._device)

    def get_momentum(self, run: int) -> tuple[Layer, ...]:
        """Return each layer's SGD momentum for the run at index `run`, on the device."""
        return tuple(layer.to(self._device) for layer in self._all_runs.get_momentum(run))

    def compute_gradient(self, run: int) -> tuple[Layer | None, ...]:
        """Recompute each layer's gradient at the last SGD step of the training run at index `run`.

        The entry is None for a layer that the step skipped.
        """
        return tuple(
            self._all_runs.compute_gradient(run, layer, gain, self._batch, self._device) if gain else None
            for layer, gain in enumerate(self._last_gains[run])
        )

    def halve_resident_runs(self) -> None:
        """Halve `max_resident_runs`, and move all runs to the host."""
        self.max_resident_runs = halve_run_count(self.max_resident_runs)
        self._all_runs, self._cohort = RunStack(self._widths, self._all_runs.rows.cpu()), None

    @property
    def _is_chunked(self) -> bool:
        return self.max_resident_runs < len(self._runs)

    def _initialise_stack(self) -> RunStack:
        stack = RunStack.allocate_zeros(
            self._widths, len(self._runs), "cpu" if self._is_chunked else self._device
        )
        for index, run in enumerate(self._runs):
            stack.load_run(index, run)
        return stack

    def _train_chunk(self, first: int, active_epochs: Mapping[int, Epoch]) -> dict[int, float]:
        # All allocations happen before any weight changes, so retrying after running out of memory is safe.
        chunk, cohort, step = retry_on_out_of_memory(self, partial(self._load_chunk, first, active_epochs))
        draws = [
            (dropout, cohort.stack.scales[slot, : self._batch])
            for slot, run in enumerate(chunk)
            if (dropout := self._runs[run].dropout) and run in active_epochs
        ]
        for _ in range(cohort.schedule.steps):
            for dropout, scales in draws:
                dropout.fill_dropout_multipliers(
                    scales
                )  # drawn outside the graph, which would replay the same mask
            step()
        if self._is_chunked:
            self._all_runs.rows[chunk.start : chunk.stop].copy_(cohort.stack.rows[: len(chunk)])
        return dict(zip(chunk, cohort.schedule.compute_mean_losses(), strict=False))

    def _load_chunk(
        self, first: int, active_epochs: Mapping[int, Epoch]
    ) -> tuple[range, "_Cohort", Callable[[], None]]:
        shape = active_epochs[first].order.shape
        if self._cohort is None or self._cohort.schedule.shape != shape:
            self._cohort = None
            stack = (
                RunStack.allocate_zeros(self._widths, self.max_resident_runs, self._device)
                if self._is_chunked
                else self._all_runs
            )
            self._cohort = _Cohort(stack, self._examples, shape, "tf32" if self._tf32 else "ieee")
        cohort, step = self._cohort, self._cohort.capture_step()
        chunk = range(len(self._runs))[first if self._is_chunked else 0 :][: self.max_resident_runs]
        if self._is_chunked:
            cohort.stack.rows[: len(chunk)].copy_(self._all_runs.rows[chunk.start : chunk.stop])
        cohort.schedule.load_epochs([active_epochs.get(run) for run in chunk])
        return chunk, cohort, step


class _Cohort:
    """The training runs that are currently on the device, and the CUDA graph that takes one step for all."""

    def __init__(self, stack: RunStack, examples: Examples, shape: Sequence[int], precision: str) -> None:
        self.stack, self._examples, self._precision = stack, examples, precision
        self.schedule = Schedule(len(stack.rows), shape, stack.rows.device)
        self._graphs = GraphCache(stack.rows.device)

    def capture_step(self) -> Callable[[], None]:
        """Return a function that replays one training step, capturing its CUDA graph on first use.

        Capturing executes warm-up steps. They change no weights, because every layer is marked as skipped
        first.
        """
        return self._graphs.get_or_capture_graph("step", self._train_step, self.schedule.clear)

    def _train_step(self) -> None:
        rows, gains = self.schedule.get_current_step()
        stack = self.stack
        stack.sources[0][:, : self.schedule.batch, : stack.widths[0]] = self._examples.inputs[rows]
        self.schedule.finish_step(
            _launch_step_kernels(stack, self._examples.labels[rows], gains, self._precision)
        )


def _validate_batch_size(batch: int) -> int:
    if batch > MAX_BATCH:
        raise InputError(f"The cohort kernels take batches of at most {MAX_BATCH}, not {batch}.")
    return batch


def _launch_step_kernels(stack: RunStack, labels: Tensor, gains: Tensor, precision: str) -> Tensor:
    """Take one SGD step for each of several training runs, and return each run's loss.

    Args:
        stack: The runs' weights, momentum and activations. The batch of images must already be in
            `stack.sources[0]`.
        labels: The class labels of the batch, as [runs, batch size].
        gains: The multiplier of each layer's affine output, as [runs, 6]. 0 skips the layer.
        precision: The precision of matrix products, "tf32" or "ieee".
    """
    runs, batch = labels.shape
    padded = [source.shape[2] for source in stack.sources]
    block_m = max(triton.next_power_of_2(batch), 16)  # the smallest size that tl.dot accepts
    shared = {"STRIDE": stack.rows.shape[1], "BLOCK_M": block_m, "enable_fp_fusion": True}
    # Large batches get fewer pipeline stages, so that their tiles fit in the 99 KiB of shared memory of the
    # smallest GPUs with TF32.
    tuning = {"num_warps": 4, "num_stages": 3} if block_m <= TILE else {"num_warps": 8, "num_stages": 2}
    layers = [
        {"LAYER": layer, "K": padded[layer], "N": padded[layer + 1], "PRECISION": precision} | shared | tuning
        for layer in range(len(LAYER_NAMES))
    ]

    for index, constants in enumerate(layers):
        # The head has no dropout, and never reads the scales that it is given.
        scales = stack.scales[:, :, sum(stack.widths[1 : index + 1]) % stack.scales.shape[2] :]
        kernels.forward_layer[triton.cdiv(padded[index + 1], TILE), runs](
            stack.sources[index], stack.weights[index], stack.biases[index], stack.sources[index + 1],
            scales, stack.settings, gains,
            WIDTH=stack.widths[index + 1], BATCH=batch, SCALES_ROW=stack.scales.shape[2],
            BLOCK_N=TILE, BLOCK_K=TILE, **constants,
        )  # fmt: skip
    losses = gains.new_empty(runs)
    kernels.compute_loss_and_gradient[1, runs](
        stack.sources[-1], stack.deltas[-1], labels, losses,
        N=padded[-1], WIDTH=stack.widths[-1], BATCH=batch,
        BLOCK_N=triton.next_power_of_2(padded[-1]), **shared,
    )  # fmt: skip
    for index, constants in reversed(list(enumerate(layers))):
        kernels.backward_layer[triton.cdiv(padded[index], TILE), runs](
            stack.sources[index], stack.weights[index], stack.biases[index],
            stack.weight_momentum[index], stack.bias_momentum[index],
            stack.deltas[index + 1], stack.deltas[index], stack.settings, gains,
            MOMENTUM=MOMENTUM, BLOCK_N=ALIGNMENT, BLOCK_K=TILE, **constants,
        )  # fmt: skip
    return losses


def _get_memory_budget(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    torch.cuda.empty_cache()
    return MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
