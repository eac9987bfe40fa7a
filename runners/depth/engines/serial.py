"""The base of the engines that train one run at a time. It keeps each run's state between epochs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from runners.depth.engines.interface import Epoch, Examples, Run
from runners.depth.engines.memory import halve_run_count, retry_on_out_of_memory
from runners.depth.model import Layer, Network


@dataclass(frozen=True, eq=False)
class RunState:
    """A run's weights, momentum and last gradient.

    It is immutable, so an epoch that runs out of memory can be retried.
    """

    weights: tuple[Layer, ...]
    momentum: tuple[Layer, ...]
    gradient: tuple[Layer | None, ...]

    @classmethod
    def from_run(cls, run: Run) -> "RunState":
        """Return the initial state of `run`, with zero momentum unless it is resumed."""
        zero, network = torch.zeros(()), run.network
        momentum = run.momentum or tuple(Layer(*map(zero.expand_as, layer)) for layer in network.layers)
        return cls(network.layers, momentum, (None,) * len(momentum))

    def to(self, device: torch.device | str) -> "RunState":
        """Return this state on `device`, sharing the tensors that are already there."""
        return RunState(
            tuple(layer.to(device) for layer in self.weights),
            tuple(layer.to(device) for layer in self.momentum),
            tuple(layer and layer.to(device) for layer in self.gradient),
        )


class SerialEngine(ABC):
    """The base of the engines that train one run at a time.

    Between epochs, the first `max_resident_runs` runs stay on the device and the others on the host.
    """

    name: str

    def __init__(self, runs: Sequence[Run], examples: Examples) -> None:
        self._runs, self._examples, self._device = runs, examples, examples.inputs.device
        self._states = [RunState.from_run(run) for run in runs]
        self.max_resident_runs = len(runs)

    def train_epoch(self, epochs: Sequence[Epoch | None]) -> list[float]:
        """Train each of this engine's networks for one epoch, and return the mean loss of each.

        Args:
            epochs: For each network, the epoch's batches and skipped layers. With None, that network is not
                trained and its loss is NaN.
        """
        losses = [math.nan] * len(self._runs)
        for index, (run, epoch) in enumerate(zip(self._runs, epochs, strict=True)):
            if epoch:
                dropout_state = run.dropout.generator.get_state() if run.dropout else None
                losses[index] = retry_on_out_of_memory(
                    self, partial(self._train_and_store_run, index, epoch, dropout_state)
                )
        return losses

    def get_network(self, run: int) -> Network:
        """Return the current weights of the run at index `run`, on the device."""
        return Network(self._states[run].weights, self._runs[run].network.residual).to(self._device)

    def get_momentum(self, run: int) -> tuple[Layer, ...]:
        """Return each layer's SGD momentum for the run at index `run`, on the device."""
        return tuple(layer.to(self._device) for layer in self._states[run].momentum)

    def compute_gradient(self, run: int) -> tuple[Layer | None, ...]:
        """Return each layer's gradient at the last SGD step of the training run at index `run`.

        The entry is None for a layer that the step skipped.
        """
        return tuple(layer and layer.to(self._device) for layer in self._states[run].gradient)

    def halve_resident_runs(self) -> None:
        """Halve `max_resident_runs`, and move the runs that no longer fit that limit to host memory."""
        self.max_resident_runs = halve_run_count(self.max_resident_runs)
        for run in range(self.max_resident_runs, len(self._states)):
            self._states[run] = self._states[run].to("cpu")

    def _train_and_store_run(self, index: int, epoch: Epoch, dropout_state: Tensor | None) -> float:
        run = self._runs[index]
        if run.dropout and dropout_state is not None:
            # A retry must drop the same units as the first try.
            run.dropout.generator.set_state(dropout_state)
        state, loss = self._train_run(run, self._states[index], epoch)
        self._states[index] = state if index < self.max_resident_runs else state.to("cpu")
        return loss

    @abstractmethod
    def _train_run(self, run: Run, state: RunState, epoch: Epoch) -> tuple[RunState, float]:
        """Train `run` on `epoch`, starting from `state`, and return the new state and the mean loss.

        The new state must be in newly allocated tensors on the device.
        """
