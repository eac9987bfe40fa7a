"""Train several jobs together, and record each job's metrics, progress, divergence and checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from runners.depth.checkpoints import THREADS
from runners.depth.engines.selection import choose_engine
from runners.depth.examples import to_examples
from runners.depth.model import Network
from runners.depth.training import snapshots
from runners.depth.training.settings import Settings, Trial
from runners.depth.training.trainer import EpochReport, Result, Trainer
from sealbook import Job


@dataclass(frozen=True, eq=False)
class Endpoint:
    """The name and epoch of a checkpoint: "selected" (lowest validation loss) or "final" (latest weights)."""

    name: str
    epoch: int


@dataclass(frozen=True, eq=False)
class TrainingPause:
    """The state, between two epochs, of training runs that are trained together.

    `train_jobs` yields it so that callers can take measurements that do not count as training time. It is
    valid until the next epoch starts. Compute on the device only through `trainer.map_runs` or
    `map_checkpoints`, which recover from running out of memory.
    """

    trainer: Trainer
    jobs: Mapping[int, Job]
    """The jobs of the runs that have not diverged, by run number."""
    reports: Mapping[int, EpochReport]
    """Each run's report of the epoch that just ended. Empty at the first pause."""
    is_first: bool = False
    """Whether this is the first pause: before epoch 1, or after the epoch from which training resumes."""
    is_snapshot_due: bool = False
    """Whether a snapshot follows. If so, callers must now write their state to each job's `workdir`."""

    @property
    def runs(self) -> list[int]:
        """The indices of the runs that have not diverged."""
        return list(self.jobs)

    @property
    def is_last(self) -> bool:
        """Whether the final epoch has just ended."""
        return self.trainer.epoch == self.trainer.settings.epochs

    def map_checkpoints(
        self, function: Callable[[Network], Result]
    ) -> Iterator[tuple[Job, Endpoint, Result]]:
        """Call `function` on two networks of each run: its best one so far, and its latest one.

        The best network is the one with the lowest validation cross-entropy. A network may be on the host, or
        be a view of the engine's state, so `function` must copy it before running it.

        Yields:
            The run's job, an `Endpoint` that says which of the two networks was used, and the result of
            `function`.
        """
        trainer = self.trainer

        def map_run_checkpoints(run: int) -> list[tuple[Job, Endpoint, Result]]:
            selected, job = trainer.selected[run], self.jobs[run]
            return [
                (job, Endpoint("selected", selected.epoch), function(selected.network)),
                (job, Endpoint("final", trainer.epoch), function(trainer.engine.get_network(run))),
            ]

        for _, results in trainer.map_runs(self.runs, lambda runs: list(map(map_run_checkpoints, runs))):
            yield from results


def train_jobs(
    jobs: Sequence[Job], trials: Sequence[Trial], *, save_checkpoints: bool = False
) -> Iterator[TrainingPause]:
    """Train one network for each of `jobs`, yielding a `TrainingPause` before and after each epoch.

    Jobs with equal layer widths, epoch count, batch size and validation interval are trained together. A job
    whose loss diverges is marked as diverged and left out of later pauses.

    An interrupted job continues from its saved training state. Such jobs may have saved it after different
    epochs, so only jobs with the same number of completed epochs are trained together.

    Args:
        trials: Each job's regularisation method, seed and learning rate.
        save_checkpoints: Whether to save the best and the final weights of each job that did not diverge.
    """
    groups: dict[tuple[Settings, int], list[tuple[Job, Trial]]] = defaultdict(list)
    for job, trial in zip(jobs, trials, strict=True):
        groups[Settings.from_params(job.params), snapshots.count_completed_epochs(job)].append((job, trial))
        # Every job reads the splits, so that the lineage of each one shows them.
        splits = [job.split(name) for name in ("train", "validation")]
    training, validation = (to_examples(split, jobs[0].device) for split in splits)
    for (settings, completed_epochs), group in groups.items():
        make_engine = choose_engine(jobs[0].device, jobs[0].together, settings.batch)
        snapshot_states = [snapshots.read_snapshot(job) for job, _ in group] if completed_epochs else []
        trainer = Trainer(
            settings, [trial for _, trial in group], training, validation, make_engine, snapshot_states
        )
        for pause in _run_training_loop(trainer, [job for job, _ in group]):
            yield pause
            if save_checkpoints and pause.is_last:
                _save_checkpoints(pause)


def _save_checkpoints(pause: TrainingPause) -> None:
    def save_job_checkpoints(endpoints: Iterable[tuple[Job, Endpoint, Network]]) -> None:
        for job, endpoint, network in endpoints:
            job.checkpoint(endpoint.name, network.to_arrays(), epoch=endpoint.epoch)

    # A job may be written to from one thread only, so one thread stores both of its checkpoints.
    by_job = groupby(pause.map_checkpoints(lambda network: network.to("cpu")), key=itemgetter(0))
    with ThreadPoolExecutor(THREADS) as executor:
        list(executor.map(save_job_checkpoints, (list(endpoints) for _, endpoints in by_job)))


def _run_training_loop(trainer: Trainer, jobs: Sequence[Job]) -> Iterator[TrainingPause]:
    for run, job in enumerate(jobs):
        job.engine(" then ".join(trainer.list_engines(run)))
        if trainer.epoch == 0:
            job.log({"rate": trainer.trials[run].rate, "runs_on_clock": len(jobs)})
    scheduler = snapshots.SnapshotScheduler(jobs[0])
    yield TrainingPause(trainer, dict(enumerate(jobs)), {}, is_first=True)
    while not trainer.is_finished:
        reports = {}
        for run, report in trainer.train_epoch().items():
            job = jobs[run]
            job.log(_build_epoch_metrics(trainer, report), step=trainer.epoch)
            job.progress(trainer.epoch / trainer.settings.epochs)
            if report.divergence:
                job.diverged(f"{report.divergence} in epoch {trainer.epoch}")
            else:
                reports[run] = report
        active_jobs = {run: jobs[run] for run in reports}
        yield (
            pause := TrainingPause(
                trainer, active_jobs, reports, is_snapshot_due=scheduler.is_due and not trainer.is_finished
            )
        )
        if pause.is_snapshot_due:
            scheduler.take_snapshots(trainer, active_jobs)


def _build_epoch_metrics(trainer: Trainer, report: EpochReport) -> dict[str, float]:
    metrics = {
        "loss": report.loss,
        "epoch_seconds": report.seconds,
        "training_seconds": trainer.seconds,
        "steps": trainer.epoch * len(report.draws.uniforms),
    }
    metrics |= {f"drop_probability/branch{j}": p for j, p in enumerate(report.draws.probabilities, start=1)}
    if report.validation:
        metrics |= {"validation_ce": report.validation.ce, "validation_accuracy": report.validation.accuracy}
    return metrics
