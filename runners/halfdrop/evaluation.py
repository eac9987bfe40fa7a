"""The stages `validate` and `evaluate`, which score every trained network with no layer skipped.

Each network is compared with the one of the same seed that skipped no layers in training (`subset0`).
"""

import math
from itertools import product

import numpy as np
from torch import Tensor

from runners.depth.checkpoints import read_networks
from runners.depth.evaluation import compute_cross_entropy, compute_logits
from runners.depth.examples import to_examples
from runners.depth.model import BRANCHES, FULL_MASK, count_mask_macs
from sealbook import Arrays, CheckError, Input, Job, Reference

ARMS = tuple(f"subset{subset}" for subset in range(2**BRANCHES))
ENDPOINTS = ("selected", "final")


def validate(job: Job) -> None:
    """Record the predictions and losses of every trained checkpoint on the validation split.

    The logits are also saved, as `logits_ARM_SEED_ENDPOINT`, for temperature scaling. ARM is the experimental
    condition, and ENDPOINT is the checkpoint's name.
    """
    _score_runs(job, "validation", keep_details=False)


def evaluate(job: Job) -> None:
    """Record the predictions, losses and correctness of every trained checkpoint on the test split.

    Each example's logits, probabilities, confidence and logit margins are also saved, as the artifact
    `ARM_SEED_ENDPOINT`. ARM is the experimental condition, and ENDPOINT is the checkpoint's name.
    """
    _score_runs(job, "test", keep_details=True)


def _score_runs(job: Job, split: str, *, keep_details: bool) -> None:
    columns, runs = job.split(split), _get_complete_runs(job)
    examples = to_examples(columns, job.device)
    states = list(product(sorted({seed for _, seed in runs}), ENDPOINTS, ARMS))
    networks = read_networks([(runs[arm, seed], endpoint) for seed, endpoint, arm in states], job.device)
    for (seed, endpoint, arm), network in zip(states, networks, strict=True):
        outputs = compute_logits(network, examples.inputs)
        if not outputs.isfinite().all():
            raise CheckError(f"{arm}, seed {seed}, {endpoint}, gives a {split} logit that is not finite.")
        example_details = compute_per_example_predictions(outputs, examples.labels)
        if arm == ARMS[0]:
            reference = Reference(arm, example_details["predictions"])
        job.mask_outcomes(
            split,
            masks=np.array([FULL_MASK]),
            labels=columns["label"],
            predictions=example_details["predictions"][None],
            ce=example_details["ce"][None],
            macs=np.array([count_mask_macs(network.widths)]),
            reference=reference,
            arm=arm,
            seed=seed,
            endpoint=endpoint,
        )
        if keep_details:
            scores = {
                "correct": example_details["predictions"] == columns["label"],
                "ce": example_details["ce"],
            }
            job.scores(split, scores, arm=arm, seed=seed, endpoint=endpoint)
            job.save(f"{arm}_{seed}_{endpoint}", example_details)
        else:
            job.save(f"logits_{arm}_{seed}_{endpoint}", {"logits": example_details["logits"]})


def _get_complete_runs(job: Job) -> dict[tuple[str, int], Input]:
    """Return the training jobs that `job` depends on, keyed by experimental condition (arm) and seed.

    Raises:
        CheckError: A condition is missing, a condition and seed occur twice, or a job diverged.
    """
    inputs = job.inputs("train")
    runs = {(run.params["arm"], run.params["seed"]): run for run in inputs}
    if len(runs) != len(inputs) or {arm for arm, _ in runs} != set(ARMS):
        raise CheckError(
            "The study needs one run of each of subset0 to subset15 a seed. Restore train's grid."
        )
    if diverged := [key for key, run in runs.items() if run.status != "done"]:
        arm, seed = diverged[0]
        raise CheckError(
            f"The study is incomplete: {len(diverged)} of {len(runs)} runs diverged, such as {arm} with "
            f"seed {seed}. Lower train.rate."
        )
    return runs


def compute_per_example_predictions(outputs: Tensor, labels: Tensor) -> Arrays:
    """Return per-example arrays computed from the logits `outputs` and the true `labels`.

    They are the logits, probabilities, prediction, cross-entropy, confidence, and two logit margins: between
    the top two classes, and between the true class and the best other class.
    """
    z, label_index = outputs.double(), labels[:, None]
    probabilities, top = z.softmax(1), z.topk(2).values
    columns = {
        "logits": outputs,
        "probabilities": probabilities,
        "predictions": outputs.argmax(1),
        "ce": compute_cross_entropy(outputs, labels),
        "confidence": probabilities.amax(1),
        "top_two_margin": top[:, 0] - top[:, 1],
        "true_margin": z.gather(1, label_index)[:, 0] - z.scatter(1, label_index, -math.inf).amax(1),
    }
    return {name: column.cpu().numpy() for name, column in columns.items()}
