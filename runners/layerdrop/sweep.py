"""The stage that evaluates every checkpoint with each of the 16 subsets of its four skippable layers."""

import numpy as np
import torch

from runners.depth import evaluation
from runners.depth.engines.interface import Examples
from runners.depth.examples import take_first_examples, to_examples
from runners.depth.inference.sweep import compute_all_mask_logits
from runners.depth.model import FULL_MASK, count_mask_macs
from runners.layerdrop.outcomes import Outcomes, check_outcomes_match, is_cross_entropy_close
from runners.layerdrop.states import State, iter_checkpoints
from sealbook import CheckError, Job, Reference

MASKS = np.arange(FULL_MASK + 1)
BITWISE_IMAGES = 128


def sweep(job: Job) -> None:
    """Record every checkpoint's predictions and losses with each of the 16 subsets of its skippable layers.

    The job parameter `splits` names the splits to evaluate. The logits of the full network are saved, and
    with the parameter `keep_logits` so are those of every subset.
    """
    splits = {name: to_examples(job.split(name), job.device) for name in job.params["splits"]}
    near_ties = 0
    for state in iter_checkpoints(job):
        macs = np.array([count_mask_macs(state.network.widths, int(mask)) for mask in MASKS])
        for split, examples in splits.items():
            logits = compute_all_mask_logits(state.network, examples.inputs)
            outcomes = Outcomes.from_logits(logits, examples.labels)
            if split == "validation":
                near_ties += verify_full_network_outcomes(state, examples, outcomes)
            job.mask_outcomes(
                split,
                masks=MASKS,
                labels=examples.labels.cpu().numpy(),
                predictions=outcomes.predictions,
                ce=outcomes.ce,
                macs=macs,
                reference=Reference(f"mask {FULL_MASK}", outcomes.predictions[FULL_MASK]),
                **state.identifiers,
            )
            job.save(f"{state.name}/{split}", {"macs": macs, "full_logits": logits[FULL_MASK].cpu().numpy()})
            if job.params.get("keep_logits"):
                job.save(f"{state.name}/{split}/logits", {"logits": logits.cpu().numpy()})
    if "validation" in splits:
        job.log({"near_ties": near_ties})


def verify_full_network_outcomes(state: State, validation: Examples, outcomes: Outcomes) -> int:
    """Check that a checkpoint, with no layer skipped, reproduces the validation results of its training.

    Also check that `compute_all_mask_logits`, which evaluates all subsets of layers at once, equals the
    ordinary forward pass exactly for the subset of all layers.

    Args:
        state: The checkpoint, and the training job that saved it.
        validation: The validation images and labels.
        outcomes: The checkpoint's predictions and losses on `validation` for each subset of layers.

    Returns:
        The number of predictions that differ from the training job's only because two logits are nearly tied.

    Raises:
        CheckError: Either check fails.
    """
    inputs = take_first_examples(validation, BITWISE_IMAGES).inputs
    sweep_output = compute_all_mask_logits(state.network, inputs)[FULL_MASK]
    if not torch.equal(sweep_output, evaluation.compute_logits(state.network, inputs)):
        raise CheckError(
            f"Mask {FULL_MASK} of {state.name} is not the ordinary forward pass, bit for bit. "
            "Make the sweep and the model compute the same thing."
        )
    record = state.run.load(f"validation_{state.endpoint}")
    near_ties = check_outcomes_match(
        outcomes.select_masks(FULL_MASK),
        Outcomes(record["predictions"], record["ce"]),
        f"Mask {FULL_MASK} of {state.name} does not reproduce training's validation",
    )
    # That record was computed from the saved weights, so it cannot show that the right ones were saved. The
    # logged curve can, because it came from the weights during training.
    logged = dict(state.run.history("validation_ce")).get(state.epoch)
    ce = float(outcomes.ce[FULL_MASK].mean())
    if logged is None or not is_cross_entropy_close(ce, logged):
        raise CheckError(
            f"The checkpoint {state.name} has a validation CE of {ce}, but training logged {logged} at its "
            f"epoch, {state.epoch}. Make training save the weights that it validated."
        )
    return near_ties
