"""Choose an arm on validation data. The freeze fixes this choice before the test split can be read."""

from sealbook import Job


def choose(job: Job) -> None:
    totals: dict[str, float] = {}
    for run in job.inputs("train"):
        last = run.history("validation_accuracy")[-1]
        totals[run.params["arm"]] = totals.get(run.params["arm"], 0.0) + (last.value or 0.0)
    job.policy("best_arm", {"arm": max(totals, key=totals.__getitem__)})
