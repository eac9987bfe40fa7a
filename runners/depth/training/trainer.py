"""The training loop, which also validates each run, keeps its best weights and detects divergence."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.engines.interface import EngineFactory, Examples, Run
from runners.depth.engines.memory import retry_on_out_of_memory
from runners.depth.evaluation import Score, compute_logits, score_logits
from runners.depth.model import LAYER_NAMES, Layer, Network, count_mask_macs, initialise_network
from runners.depth.training.settings import Settings, Trial
from runners.depth.training.streams import Draws, RandomStreams, create_unit_dropout
from sealbook import InputError

Result = TypeVar("Result")

# The most floats, in weights and logits, that `Trainer.map_runs` handles at once: ten runs at full width.
SLICE_FLOATS = 2**27


@dataclass(frozen=True, eq=False)
class SelectedCheckpoint:
    """A run's weights with the lowest validation cross-entropy so far."""

    network: Network  # on the CPU
    epoch: int
    validation: Score


@dataclass(frozen=True, eq=False)
class EpochReport:
    """The random draws, training loss, duration and validation score of one epoch of one training run."""

    draws: Draws
    loss: float
    seconds: float
    """The time of the training steps only, for the whole group of runs that were trained together."""
    validation: Score | None

    @property
    def divergence(self) -> str | None:
        """The reason that the run diverged in this epoch, or None."""
        if not math.isfinite(self.loss):
            return "the training loss is not finite"
        if self.validation and not math.isfinite(self.validation.ce):
            return "a validation logit is not finite"
        return None


@dataclass(frozen=True, eq=False)
class RunSnapshot:
    """The state from which a training run can resume after an epoch, on the CPU.

    The example order and the skipped layers are not stored, because they are regenerated from the run's seed.
    """

    epoch: int
    seconds: float
    engines: list[str]  # the names of the engines that have trained the run, in order
    network: Network
    momentum: tuple[Layer, ...]
    dropout: dict[str, Tensor]  # the dropout generator's state, if any, by device type
    selected: SelectedCheckpoint | None


class Trainer:
    """A training loop that advances several networks (runs) together, one epoch at a time.

    It also scores each run on the validation split, keeps its best weights, and stops it if it diverges.

    Args:
        settings: The hyperparameters that all runs share.
        trials: Each run's regularisation method, seed and learning rate.
        make_engine: Builds the SGD implementation that trains the runs.
        snapshots: To resume training, each run's saved state after the same epoch.
    """

    def __init__(
        self,
        settings: Settings,
        trials: Sequence[Trial],
        training: Examples,
        validation: Examples,
        make_engine: EngineFactory,
        snapshots: Sequence[RunSnapshot] = (),
    ) -> None:
        if settings.batch > len(training.labels):
            raise InputError(
                f"The {len(training.labels):,} training examples do not fill a batch of {settings.batch:,}. "
                'Lower the parameter "batch".'
            )
        self.settings, self.trials = settings, trials
        self.training, self.validation = training, validation
        classes = int(max(training.labels.max(), validation.labels.max())) + 1
        self.widths = widths = (training.inputs.shape[1], *settings.hidden, classes)
        create_initial_network = cache(initialise_network)  # runs of one seed start from the same weights
        runs = [
            Run(
                create_initial_network(widths, trial.seed, residual=trial.recipe.residual),
                trial.rate,
                create_unit_dropout(trial.recipe.unit_dropout, trial.seed, training.inputs.device),
            )
            for trial in trials
        ]
        self.initial = [run.network for run in runs]
        self._dropouts = [run.dropout for run in runs]
        self.epoch, self.seconds = (snapshots[0].epoch, snapshots[0].seconds) if snapshots else (0, 0.0)
        self.selected = {
            run: snapshot.selected for run, snapshot in enumerate(snapshots) if snapshot.selected
        }
        self._earlier_engines = {run: snapshot.engines for run, snapshot in enumerate(snapshots)}
        self._validation_logits: dict[int, Tensor] = {}  # cached for the current weights
        self._max_chunk_size = max(
            SLICE_FLOATS // (count_mask_macs(widths) + classes * len(training.labels)), 1
        )
        self._active_trials = dict(enumerate(trials))
        self._streams = self._create_streams()
        self.engine = make_engine(self._restore_runs(runs, snapshots) if snapshots else runs, training)

    @property
    def is_finished(self) -> bool:
        """Whether all epochs are complete or every run has diverged."""
        return self.epoch == self.settings.epochs or not self._active_trials

    def train_epoch(self) -> dict[int, EpochReport]:
        """Train each network that has not diverged for one epoch, and return its `EpochReport` by index.

        A network that diverges in this epoch still gets a report, but is not trained again.
        """
        self.epoch += 1
        self._validation_logits.clear()
        draws = self._sample_epoch_draws_by_run(self._streams, self.epoch)
        epochs = [draws[run].steps if run in draws else None for run in range(len(self.trials))]
        start = time.perf_counter()
        losses = self.engine.train_epoch(epochs)
        seconds = time.perf_counter() - start
        self.seconds += seconds
        finite_runs = [run for run in draws if math.isfinite(losses[run])]
        validation_scores = (
            dict(self.map_runs(finite_runs, self._validate_runs))
            if self.settings.should_validate_after(self.epoch)
            else {}
        )
        reports = {
            run: EpochReport(draws[run], losses[run], seconds, validation_scores.get(run)) for run in draws
        }
        self._active_trials = {
            run: trial for run, trial in self._active_trials.items() if not reports[run].divergence
        }
        return reports

    def map_runs(
        self, runs: Sequence[int], function: Callable[[Sequence[int]], Sequence[Result]]
    ) -> Iterator[tuple[int, Result]]:
        """Apply `function` to the run indices `runs` in chunks that fit in memory, and yield (index, result).

        `function` takes a chunk of indices and returns one result for each. If the device runs out of memory,
        it is called again with fewer indices, so it must not record anything on a job.
        """

        def map_first_chunk(pending_runs: Sequence[int]) -> list[tuple[int, Result]]:
            chunk = pending_runs[: min(self._max_chunk_size, self.engine.max_resident_runs)]
            return list(zip(chunk, function(chunk), strict=True))

        while runs:
            results = retry_on_out_of_memory(self.engine, partial(map_first_chunk, runs))
            yield from results
            runs = runs[len(results) :]

    def copy_network(self, run: int) -> Network:
        """Return a contiguous copy, on the device, of the weights of the run at index `run`.

        Memory layout affects rounding. Being contiguous, the copy gives the same logits as a saved checkpoint
        will.
        """
        return self.engine.get_network(run).copy()

    def get_validation_logits(self, run: int) -> Tensor:
        """Return the logits of the run at index `run` on the validation split.

        They are cached until the next epoch, because computing them in float32 is slow on a GPU.
        """
        if run not in self._validation_logits:
            self._validation_logits[run] = compute_logits(self.copy_network(run), self.validation.inputs)
        return self._validation_logits[run]

    def list_engines(self, run: int) -> list[str]:
        """Return the names of the SGD implementations (engines) that have trained the run at index `run`.

        They are in order of first use, and include those that were used before training was resumed.
        """
        return list(dict.fromkeys([*self._earlier_engines.get(run, ()), self.engine.name]))

    def create_snapshot(self, run: int) -> RunSnapshot:
        """Return the state from which `run` can resume.

        It may hold views of the engine's state, so store it before the next epoch.
        """
        dropout = self._dropouts[run]
        return RunSnapshot(
            self.epoch,
            self.seconds,
            self.list_engines(run),
            self.engine.get_network(run).to("cpu"),
            tuple(layer.to("cpu") for layer in self.engine.get_momentum(run)),
            {dropout.generator.device.type: dropout.generator.get_state()} if dropout else {},
            self.selected.get(run),
        )

    def regenerate_random_draws(self) -> Iterator[dict[int, Draws]]:
        """Regenerate the random numbers of each completed epoch from the seeds.

        Returns:
            One dictionary for each epoch, with the `Draws` of each run that has not diverged, by run index.
        """
        streams = self._create_streams()
        return (self._sample_epoch_draws_by_run(streams, epoch) for epoch in range(1, self.epoch + 1))

    def _create_streams(self) -> dict[int, RandomStreams]:
        examples, batch = len(self.training.labels), self.settings.batch
        return {trial.seed: RandomStreams(trial.seed, examples, batch) for trial in self.trials}

    def _sample_epoch_draws_by_run(self, streams: dict[int, RandomStreams], epoch: int) -> dict[int, Draws]:
        by_seed = {
            seed: seed_streams.sample_epoch_order_and_skips() for seed, seed_streams in streams.items()
        }
        return {
            run: by_seed[trial.seed].with_drop_probabilities(
                trial.recipe.get_drop_probabilities(epoch, self.settings.epochs)
            )
            for run, trial in self._active_trials.items()
        }

    def _restore_runs(self, runs: Sequence[Run], snapshots: Sequence[RunSnapshot]) -> list[Run]:
        """Return copies of the training `runs` with the weights and momentum that `snapshots` saved.

        The random generators for example order, layer skipping and dropout are also advanced to the saved
        epoch.
        """
        updates = torch.zeros(len(runs), len(LAYER_NAMES), dtype=torch.int64)
        for epoch in range(1, self.epoch + 1):
            for index, draws in self._sample_epoch_draws_by_run(self._streams, epoch).items():
                updates[index] += F.pad(draws.steps.gains, (1, 1), value=1).count_nonzero(0)
        for dropout, snapshot in zip(self._dropouts, snapshots, strict=True):
            if dropout and (state := snapshot.dropout.get(dropout.generator.device.type)) is not None:
                dropout.generator.set_state(state)
            elif dropout:  # another kind of device has another kind of generator
                dropout.generator.manual_seed(dropout.generator.initial_seed() + (self.epoch << 20))
        return [
            replace(run, network=snapshot.network, momentum=snapshot.momentum, updates=tuple(counts))
            for run, snapshot, counts in zip(runs, snapshots, updates.tolist(), strict=True)
        ]

    def _validate_runs(self, runs: Sequence[int]) -> list[Score]:
        results = score_logits(map(self.get_validation_logits, runs), self.validation.labels)
        for run, result in zip(runs, results, strict=True):
            if result.ce < (self.selected[run].validation.ce if run in self.selected else math.inf):
                self.selected[run] = SelectedCheckpoint(
                    self.engine.get_network(run).copy("cpu"), self.epoch, result
                )
        return results
