"""The stage `cost`, which records the training cost of the halfdrop study's networks.

Measured training time and the computation estimated from multiply-accumulate counts are separate results.
"""

from collections import defaultdict
from statistics import median

from analyses.halfdrop.subsets import BASELINE, EVERY_BRANCH, SUBSETS, format_arm_name
from sealbook import Job


def summarise_cost(job: Job) -> None:
    """Record the training cost for each subset of residual branches that training randomly skips.

    The results are the measured time per step, the percentage of time saved compared with skipping no branch,
    and the computation estimated from multiply-accumulate counts.
    """
    passes: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    rows = job.input("time").rows("timings")
    for row in rows:
        passes[row["arm"]][row["seed"]].append(row["seconds"] / row["items"])
    step_seconds = {
        arm: {seed: median(pass_seconds) for seed, pass_seconds in seeds.items()}
        for arm, seeds in passes.items()
    }
    work = {
        (run.params["arm"], run.params["seed"]): run.history("nominal_work")[0].value
        for run in job.inputs("train")
    }
    baseline, steps = step_seconds[format_arm_name(BASELINE)], rows[0]["items"]
    note = f"each run timed alone over {steps:,} steps"
    for subset in SUBSETS:
        arm = format_arm_name(subset)
        saved_percent = {
            seed: 100 * (1 - seconds / baseline[seed]) for seed, seconds in step_seconds[arm].items()
        }
        job.result(
            "subset_step_ms",
            {seed: 1000 * s for seed, s in step_seconds[arm].items()},
            {"arm": arm},
            note=note,
        )
        job.result("subset_time_saved_pct", saved_percent, {"arm": arm}, note=note)
        nominal = {seed: work[arm, seed] for seed in saved_percent}
        job.result("subset_nominal_work", nominal, {"arm": arm}, note="projected from MACs, not measured")
        if subset == EVERY_BRANCH:
            job.result(
                "time_saved_pct", saved_percent, {"steps": steps}, note=f"subset15 against subset0, {note}"
            )
