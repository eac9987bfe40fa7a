"""The stage `time`, which measures the training speed of each run alone.

The stage `train` trains many runs together, so it can measure only their total time.
"""

import math
import time
from collections.abc import Sequence

import torch

from runners.depth.engines.interface import Engine, Epoch
from runners.depth.engines.selection import choose_engine
from runners.depth.examples import to_examples
from runners.depth.training.settings import Count, Parameters, Settings, Trial
from runners.depth.training.streams import RandomStreams
from runners.depth.training.trainer import Trainer
from sealbook import Job


class TimingSettings(Parameters):
    """The job parameters of the stage that measures training speed.

    Attributes:
        steps: The number of training steps that one measurement times.
        passes: The number of times that the measurement is repeated.
    """

    steps: Count
    passes: Count = 3


def time_training(job: Job) -> None:
    """Measure the training speed of each job of the stage `train`, by repeating its first steps alone.

    The timings are recorded on `job`. The `items` field of each is the number of training steps that were
    timed.
    """
    timing, runs = TimingSettings.from_params(job.params), job.inputs("train")
    training, validation = (to_examples(job.split(name), job.device) for name in ("train", "validation"))
    settings, trials = Settings.from_params(runs[0].params), [Trial.from_params(run.params) for run in runs]
    seeds = sorted({trial.seed for trial in trials})
    for completed_count, seed in enumerate(seeds, start=1):
        seed_trials = [trial for trial in trials if trial.seed == seed]
        # A step's time depends on its gates and not on the weights, so one network serves the whole seed.
        engine = Trainer(
            settings, seed_trials[:1], training, validation, choose_engine(job.device, None)
        ).engine
        job.engine(engine.name)
        workloads = [
            replay_first_steps(trial, settings, len(training.labels), timing.steps) for trial in seed_trials
        ]
        for steps in build_warm_up_epochs(workloads):
            engine.train_epoch([steps])
        for trial, seconds in zip(
            seed_trials, time_training_passes(engine, workloads, timing.passes), strict=True
        ):
            job.timing("training", seconds, items=timing.steps, arm=trial.arm, seed=seed)
        job.progress(completed_count / len(seeds))


def replay_first_steps(trial: Trial, settings: Settings, example_count: int, steps: int) -> Epoch:
    """Regenerate the batches and skipped layers of the first `steps` steps of a training run.

    They are returned as one `Epoch`, even if they span several passes over the training data.

    Args:
        trial: The run's seed, and the regularisation method that sets how often layers are skipped.
        settings: The hyperparameters, of which only the batch size is used.
        example_count: The number of training examples.
    """
    streams = RandomStreams(trial.seed, example_count, settings.batch)
    count = math.ceil(steps / (example_count // settings.batch))
    epochs = [streams.sample_epoch_order_and_skips(trial.recipe.drop).steps for _ in range(count)]
    return Epoch(torch.cat([e.order for e in epochs])[:steps], torch.cat([e.gains for e in epochs])[:steps])


def build_warm_up_epochs(workloads: Sequence[Epoch]) -> list[Epoch]:
    """Return warm-up epochs that run each combination of skipped layers in `workloads` at least twice.

    Each combination needs its own CUDA graph. Training on these epochs first captures all of them, so that
    capturing is not timed.

    Args:
        workloads: The sequences of training steps that will be timed.
    """
    order, patterns = workloads[0].order, torch.unique(torch.cat([steps.gains for steps in workloads]), dim=0)
    passes = math.ceil(2 * len(patterns) / len(order))
    gains = patterns[torch.arange(passes * len(order)) % len(patterns)]
    return [Epoch(order, pass_gains) for pass_gains in gains.view(passes, len(order), -1)]


def time_training_passes(engine: Engine, workloads: Sequence[Epoch], passes: int) -> list[list[float]]:
    """Time each sequence of training steps in `workloads`, repeating the measurement `passes` times.

    The workloads are interleaved, so a temporary slowdown of the machine affects all of them.

    Args:
        engine: The SGD implementation that executes the steps.

    Returns:
        The durations in seconds, indexed by workload and then by repetition.
    """
    seconds: list[list[float]] = [[] for _ in workloads]
    for pass_index in range(passes):
        for offset in range(len(workloads)):
            run = (offset + pass_index * len(workloads) // passes) % len(workloads)
            start = time.perf_counter()
            engine.train_epoch([workloads[run]])
            seconds[run].append(time.perf_counter() - start)
    return seconds
