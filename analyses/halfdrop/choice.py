"""The stage `order`, which makes the halfdrop study's choices on validation data before the freeze."""

import hashlib
from dataclasses import asdict
from typing import Any

from analyses.halfdrop.orders import rank_orders, score_order
from analyses.halfdrop.outcomes import SeedOutcomes, read_outcomes_by_seed
from analyses.halfdrop.pairing import check_runs_are_paired, read_pairing
from analyses.halfdrop.scaling import choose_temperatures
from analyses.halfdrop.subsets import ORDERS, SUBSETS, format_arm_name, format_order_name, list_prefix_subsets
from sealbook import Input, InputError, Job


def choose_order(job: Job) -> None:
    """Record the halfdrop study's choices as policies, and record their results on validation data.

    The policy `order` is the best sequence in which to enable random skipping, during training, for the four
    residual branches. The policy `gallery` has the numbers of example images to show in the report. The
    policy `temperature` is the fitted divisor of each run's logits, for temperature scaling.
    """
    runs = job.inputs("train")
    validation = read_outcomes_by_seed(job.input("validate"), "validation", "selected")
    spec = build_order_policy(runs, validation)
    job.policy("order", spec)
    job.policy("gallery", _validate_example_image_counts(job))
    ranks = {
        seed: [score.order for score in rank_orders([outcomes])] for seed, outcomes in validation.items()
    }
    for order in ORDERS:
        scores = {seed: score_order(order, [outcomes]) for seed, outcomes in validation.items()}
        errors = {seed: 100 * score.errors / score.predictions for seed, score in scores.items()}
        labels = {"order": format_order_name(order)}
        job.result("order_error_pct", errors, labels, note="validation error")
        job.result(
            "order_rank",
            {seed: 1 + ranked_orders.index(order) for seed, ranked_orders in ranks.items()},
            labels,
        )
        if list(order) == spec["order"]:
            job.result("frozen_order", errors, labels, note="validation error, %")
    for subset in SUBSETS:
        epochs = {
            row["seed"]: row["epoch"]
            for run in runs
            if run.params["arm"] == format_arm_name(subset)
            for row in run.rows("checkpoints")
            if row["endpoint"] == "selected"
        }
        job.result("subset_selected_epoch", epochs, {"arm": format_arm_name(subset)})
    choose_temperatures(job, validation)


def build_order_policy(runs: list[Input], validation: dict[int, SeedOutcomes]) -> dict[str, Any]:
    """Find the best sequence in which to enable random skipping of four residual branches in training.

    Args:
        runs: The training jobs.
        validation: Each seed's validation outcomes. The sequence whose networks make the fewest errors on
            them is best.

    Returns:
        A dict with the best sequence, the scores of all 24 sequences, each seed's ranking of them, and hashes
        of the inputs.

    Raises:
        CheckError: Two runs of one seed differ in their initial weights, data or random draws.
    """
    pairings = [read_pairing(run) for run in runs]
    check_runs_are_paired(pairings)
    scores = rank_orders(validation.values())
    return {
        "order": list(scores[0].order),
        "subsets": list_prefix_subsets(scores[0].order),
        "scores": [asdict(score) | {"order": format_order_name(score.order)} for score in scores],
        "seed_rankings": {
            str(seed): [format_order_name(score.order) for score in rank_orders([outcomes])]
            for seed, outcomes in validation.items()
        },
        "validation_sha256": {
            str(seed): [_hash_subset_outcomes(outcomes, subset) for subset in SUBSETS]
            for seed, outcomes in validation.items()
        },
        "pairing": [asdict(pairing) for pairing in sorted(pairings, key=lambda run: (run.seed, run.arm))],
    }


def _validate_example_image_counts(job: Job) -> dict[str, int]:
    """Return the job's parameters `panel` and `flipped`, which say how many example images to show.

    `panel` is the number of images per class that are always shown. `flipped` is the number per class that
    change from correct to wrong, and also from wrong to correct. They are validated here because the stage
    that uses them runs only after the opening.

    Raises:
        InputError: Either parameter is not a positive integer.
    """
    rule = {name: job.params[name] for name in ("panel", "flipped")}
    for name, count in rule.items():
        if type(count) is not int or count < 1:
            raise InputError(f'The parameter "{name}" cannot be {count!r}. Set it to a whole number above 0.')
    return rule


def _hash_subset_outcomes(outcomes: SeedOutcomes, subset: int) -> str:
    return hashlib.sha256(outcomes.predictions[subset].tobytes() + outcomes.ce[subset].tobytes()).hexdigest()
