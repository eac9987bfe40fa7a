"""The stages `pilot` and `train`."""

from runners.depth.model import count_layer_macs
from runners.depth.training.jobs import train_jobs
from runners.depth.training.settings import Trial
from runners.halfdrop.recorder import Recorder
from sealbook import CheckError, Job


def pilot(jobs: list[Job]) -> None:
    """Train a network for each of `jobs` as a short test before the stage `train`.

    No weights are saved. A job takes its experimental condition from the parameter `pilot`, and not from the
    usual parameter `arm`, so that the study's results cannot use it.
    """
    _train_and_record_metrics(
        jobs,
        [Trial.from_params({**job.params, "arm": job.params["pilot"]}) for job in jobs],
        save_checkpoints=False,
    )


def train(jobs: list[Job]) -> None:
    """Train `jobs`, log detailed statistics, and save their checkpoints.

    Raises:
        CheckError: A job of the preceding stage `pilot` diverged.
    """
    for job in jobs:
        if diverged := [run.params["pilot"] for run in job.inputs("pilot") if run.status != "done"]:
            raise CheckError(f"The pilot of {diverged[0]} diverged. Lower the rate in both pilot and train.")
    _train_and_record_metrics(jobs, [Trial.from_params(job.params) for job in jobs], save_checkpoints=True)


def _train_and_record_metrics(jobs: list[Job], trials: list[Trial], *, save_checkpoints: bool) -> None:
    for pause in train_jobs(jobs, trials, save_checkpoints=save_checkpoints):
        if pause.is_first:
            recorder = Recorder(pause)
            if pause.trainer.epoch:  # the snapshot has all that was recorded of this epoch
                continue
            for job, trial in zip(pause.jobs.values(), pause.trainer.trials, strict=True):
                job.log(
                    {"nominal_work": compute_expected_mac_fraction(pause.trainer.widths, trial.recipe.drop)}
                )
        recorder.record_epoch(pause)
        if pause.is_last and save_checkpoints:
            recorder.log_final_training_scores(pause)


def compute_expected_mac_fraction(widths: tuple[int, ...], drop: tuple[float, ...]) -> float:
    """Return the expected multiply-accumulates of a forward pass, as a fraction of one that skips no layer.

    Args:
        widths: The network's layer sizes, from the inputs to the classes.
        drop: The probability of skipping each of the four middle layers.
    """
    macs = count_layer_macs(widths)
    return 1 - sum(p * branch for p, branch in zip(drop, macs[1:-1], strict=True)) / sum(macs)
