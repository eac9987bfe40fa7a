"""The stages of the early-exit study that record its results after the opening.

The results are each policy's test errors, and the computation and time that exiting early saves.
"""

import numpy as np

from analyses.earlyexit.measures import (
    Measures,
    compute_message_scores,
    count_risk_errors,
    measure_outcome,
    record_measures,
)
from sealbook import Arrays, Input, Job


def compute_time_saving_by_repetition(calls: Arrays) -> dict[int, float]:
    """Return the fraction of time that exiting early saves against full depth, for each timing repetition.

    Args:
        calls: One row for each timed model call, with its `repeat` index, its `milliseconds`, and its `path`
            ("full" or "early").
    """
    full, early = (
        np.bincount(calls["repeat"], calls["milliseconds"] * (calls["path"] == path))
        for path in ("full", "early")
    )
    return dict(enumerate((1 - early / full).tolist()))


def _get_seed(evaluation: Input) -> int:
    return int(evaluation.rows("policy_outcomes")[0]["seed"])


def _measure_test_outcome(evaluation: Input, policy: str) -> tuple[Measures, np.ndarray, list[int]]:
    exits = evaluation.load("exits")["depths"].tolist()
    arrays = evaluation.policy_arrays(policy, "test")
    return measure_outcome(arrays, exits[-1]), arrays["depth"], exits


def _compute_test_scores(evaluation: Input, policy: str) -> Arrays:
    blocks, arrays = evaluation.load("exits")["depths"][-1], evaluation.policy_arrays(policy, "test")
    return compute_message_scores(
        arrays["labels"], arrays["predictions"], arrays["depth"], arrays["reference"], blocks
    )


def report(job: Job) -> None:
    """Record the test measures of each frozen early-exit or abstention policy.

    If a policy was selected under an error limit, also record that limit and the observed error rate.
    """
    evaluation = job.input("evaluate")
    seed, arm = _get_seed(evaluation), job.params["arm"]
    for stage in job.params["policies_from"]:
        for name, policy in job.input(stage).policies.items():
            measures, depth, exits = _measure_test_outcome(evaluation, name)
            record_measures(job, seed, name, "test", measures, depth, exits)
            certificate = policy.get("certificate")  # one with several risks has no single alpha
            promised = certificate.get("alpha") if certificate else policy.get("tolerance")
            if promised is not None:
                errors, n = count_risk_errors(policy["rule"], measures)
                labels = {"arm": arm, "policy": name, "split": "test"}
                job.result("promised_error", {seed: promised}, labels)
                job.result("achieved_error", {seed: errors / n if n else None}, labels)


def savings(job: Job) -> None:
    """Record how one early-exit policy compares with the full-depth model in accuracy and speed.

    The policy is the one that the stage `nominate` selected for timing. The results are the test scores of
    the policy and of the full-depth model, and the fraction of model blocks that the policy skips. For each
    batch size, they also include both latencies and the fraction of time saved.
    """
    nominee = job.input("nominate").policies["timed"]
    evaluation = next(
        candidate for candidate in job.inputs("evaluate") if candidate.params["arm"] == nominee["head"]
    )
    seed = _get_seed(evaluation)
    for arm, policy in (("full", "full"), ("timed", nominee["policy"])):
        job.scores("test", _compute_test_scores(evaluation, policy), arm=arm, seed=seed)
    full, early = (_measure_test_outcome(evaluation, name)[0] for name in ("full", nominee["policy"]))
    job.result("full_accuracy", {seed: full.correct / full.n})
    job.result("timed_accuracy", {seed: early.correct / early.n})
    job.result("projected_saving", {seed: early.projected_skipped}, note="blocks skipped, not time")
    for timing in job.inputs("timing"):
        calls, batch = timing.load("calls"), timing.params["batch"]
        job.result(
            "measured_saving",
            compute_time_saving_by_repetition(calls),
            {"batch": batch},
            note="interval over passes",
        )
        for path in ("full", "early"):
            passes = {
                repeat: calls["milliseconds"][(calls["path"] == path) & (calls["repeat"] == repeat)]
                for repeat in range(nominee["passes"])
            }
            labels = {"batch": batch, "path": path}
            job.result("mean_ms", {k: float(ms.mean()) for k, ms in passes.items()}, labels)
            job.result("p95_ms", {k: float(np.percentile(ms, 95)) for k, ms in passes.items()}, labels)
