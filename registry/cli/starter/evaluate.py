"""Score every network on each test example. The registry computes the protocol's claims from these scores."""

import numpy as np
from numpy.typing import NDArray

from sealbook import Arrays, Job


def evaluate(job: Job) -> None:
    test, chosen = job.split("test"), job.input("choose").policies["best_arm"]["arm"]
    for run in job.inputs("train"):
        arm, seed = run.params["arm"], run.params["seed"]
        scores = {"correct": predict(run.weights("final"), test) == test["y"]}
        job.scores("test", scores, arm=arm, seed=seed)
        if arm == chosen:
            job.scores("test", scores, arm="chosen", seed=seed)


def predict(weights: Arrays, split: Arrays) -> NDArray[np.bool_]:
    h, last = split["x"], len(weights) // 2 - 1
    for i in range(last):
        h = np.maximum(h @ weights[f"weight{i}"] + weights[f"bias{i}"], 0)
    logit = h @ weights[f"weight{last}"] + weights[f"bias{last}"]
    return np.asarray(logit[:, 0] > 0)
