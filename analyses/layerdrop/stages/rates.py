"""The stage that selects the learning rate of one training method.

The training jobs' cache keys include the hash of this module's source and imports. It imports no other
analysis module, so that editing one of those does not cause retraining.
"""

from collections import defaultdict
from collections.abc import Sequence

from sealbook import CheckError, Input, Job


def choose_rate(job: Job) -> None:
    """Record, as the policy `rate`, the learning rate whose tuning run reached the lowest validation loss.

    The loss is the cross-entropy at any epoch. Diverged runs are ignored, and ties go to the lower rate.
    """
    runs = job.inputs("tune")
    best = {run.params["rate"]: _find_lowest_ce(run) for run in runs if run.status == "done"}
    if not best:
        raise CheckError(
            f"Training {job.params['arm']} diverged at every rate. "
            "Add a lower one to the grid of the stage tune."
        )
    rate = min(best, key=lambda rate: (best[rate], rate))
    job.policy("rate", {"rate": rate, "validation_ce": best[rate]})
    _record_tuning_results(job, runs, rate)


def _find_lowest_ce(run: Input) -> float:
    return min(point.value for point in run.history("validation_ce") if point.value is not None)


def _record_tuning_results(job: Job, runs: Sequence[Input], chosen: float) -> None:
    ce_by_rate: dict[float, dict[int, float | None]] = defaultdict(dict)
    for run in runs:
        ce_by_rate[run.params["rate"]][run.params["seed"]] = (
            _find_lowest_ce(run) if run.status == "done" else None
        )
    arm = job.params["arm"]
    job.result("tuned_rate", dict.fromkeys(ce_by_rate[chosen], chosen), {"arm": arm})
    for rate, by_seed in ce_by_rate.items():
        note = "training diverged" if None in by_seed.values() else None
        job.result("tuning_ce", by_seed, {"arm": arm, "rate": rate}, note=note)
