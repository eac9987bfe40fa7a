"""Time two implementations (engines) of the training loop on the same runs and the same random draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.harness import Ratio, check_agreement, report_speedup, time_interleaved
from runners.depth.engines.interface import Engine, EngineFactory, Epoch, Examples, Run
from runners.depth.model import Network, initialise_network
from runners.depth.training.recipes import get_recipe
from runners.depth.training.streams import RandomStreams, create_unit_dropout

BATCH_SIZE, LEARNING_RATE = 64, 0.01
CHECKED_STEPS = 8  # few, since over many steps one flipped ReLU grows into a large difference


@dataclass(frozen=True)
class EngineComparison:
    """A workload on which two implementations of the training loop (engines) are timed.

    Attributes:
        trials: The name of the training method and the seed of each run.
        widths: The network's layer widths.
        rounds: The number of epochs to time.
    """

    trials: Sequence[tuple[str, int]]
    widths: tuple[int, ...]
    examples: Examples
    rounds: int

    def measure_speedup(
        self,
        candidate: EngineFactory,
        baseline: EngineFactory,
        *,
        baseline_name: str,
        target: float | None,
        tolerance: float,
    ) -> Ratio:
        """Time the training implementations `candidate` and `baseline`, and return the former's speedup.

        Args:
            target: The speedup to report as met or missed, if any.
            tolerance: The largest relative difference allowed between their weight updates, which are
                compared first.
        """
        engines = [
            create_engine(self._create_runs(), self.examples) for create_engine in (candidate, baseline)
        ]
        first_epochs, warm_up_epochs, *timed_epochs = self._sample_epoch_batches_and_masks(self.rounds + 2)
        for engine in engines:
            engine.train_epoch(
                [Epoch(epoch.order[:CHECKED_STEPS], epoch.gains[:CHECKED_STEPS]) for epoch in first_epochs]
            )
        check_agreement(
            "largest relative gap between updates", self._compute_update_error(*engines), tolerance
        )

        def prepare_epoch_runner(engine: Engine) -> Callable[[], list[float]]:
            engine.train_epoch(warm_up_epochs)
            return partial(next, map(engine.train_epoch, timed_epochs))

        name = f"{engines[0].name}, {len(self.trials)} run{'s' * (len(self.trials) > 1)}"
        implementations = dict(zip((name, baseline_name), map(prepare_epoch_runner, engines), strict=True))
        candidate_timing, baseline_timing = time_interleaved(implementations, self.rounds)
        return report_speedup(
            candidate_timing,
            baseline_timing,
            target,
            item_count=len(self.trials) * len(warm_up_epochs[0].order),
            item_name="step of a run",
        )

    def _create_runs(self) -> list[Run]:
        device = self.examples.inputs.device
        return [
            Run(
                initialise_network(self.widths, seed, residual=get_recipe(arm).residual),
                LEARNING_RATE,
                create_unit_dropout(get_recipe(arm).unit_dropout, seed, device),
            )
            for arm, seed in self.trials
        ]

    def _sample_epoch_batches_and_masks(self, count: int) -> list[list[Epoch]]:
        """Return the random draws for `count` epochs of training, indexed by epoch and then by run.

        The draws determine each step's minibatch, and the residual branches that the step skips. If a
        training method decreases its skip probability over time, the probability reaches zero over these
        `count` epochs.
        """
        streams = [
            (get_recipe(arm), RandomStreams(seed, len(self.examples.labels), BATCH_SIZE))
            for arm, seed in self.trials
        ]
        return [
            [
                stream.sample_epoch_order_and_skips(recipe.get_drop_probabilities(epoch, count)).steps
                for recipe, stream in streams
            ]
            for epoch in range(1, count + 1)
        ]

    def _compute_update_error(self, candidate: Engine, baseline: Engine) -> float:
        """Return the largest relative difference, over runs, between the weight updates of two trainers.

        It is the distance between the weights of `candidate` and `baseline`, divided by the distance that
        `baseline` moved from the initial weights.
        """
        errors = []
        for index, run in enumerate(self._create_runs()):
            initial, actual, expected = map(
                _flatten_parameters, (run.network, candidate.get_network(index), baseline.get_network(index))
            )
            errors.append((actual - expected).norm() / (expected - initial).norm())
        return float(torch.stack(errors).max())


def _flatten_parameters(network: Network) -> torch.Tensor:
    return torch.cat([tensor.cpu().flatten() for layer in network.layers for tensor in layer])
