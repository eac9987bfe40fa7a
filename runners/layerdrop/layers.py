"""The stage that evaluates every checkpoint with each of the 64 subsets of its six layers.

A subset is a bit mask. From the least significant, the bits are the input layer (stem), the four middle
layers (branches) and the output layer (head).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from runners.depth.engines.interface import Examples
from runners.depth.examples import to_examples
from runners.depth.inference.sweep import compute_all_mask_logits, compute_all_mask_logits_from_stem
from runners.depth.model import LAYER_NAMES, Network, count_layer_macs
from runners.layerdrop.outcomes import Outcomes, check_outcomes_match
from runners.layerdrop.states import iter_checkpoints
from sealbook import Job, Reference

MASKS = np.arange(2 ** len(LAYER_NAMES))
KEPT = MASKS[:, None] >> np.arange(len(LAYER_NAMES)) & 1  # [mask, layer]
EMBEDDED = slice(33, None, 2)  # branch mask m, with the stem and the head, is 33 + 2m
ABSTAIN = -1


def sweep_layers(job: Job) -> None:
    """Record every checkpoint's test predictions and losses with each of the 64 subsets of its six layers.

    The 16 subsets that keep the first and last layers are checked against the results of the stage
    `test_sweep`.
    """
    test = to_examples(job.split("test"), job.device)
    near_ties = 0
    for state in iter_checkpoints(job):
        outcomes = compute_layer_outcomes(state.network, test)
        branches = job.input("test_sweep").mask_arrays("test", **state.identifiers)
        near_ties += check_outcomes_match(
            outcomes.select_masks(EMBEDDED),
            Outcomes(branches["predictions"], branches["ce"]),
            f"The layer masks of {state.name} do not reproduce its branch masks",
        )
        nominal = KEPT @ np.array(count_layer_macs(state.network.widths))
        job.mask_outcomes(
            "test",
            scope="layers",
            masks=MASKS,
            labels=test.labels.cpu().numpy(),
            predictions=outcomes.predictions,
            ce=outcomes.ce,
            macs=nominal * KEPT[:, -1],
            reference=Reference(f"mask {MASKS[-1]}", outcomes.predictions[-1]),
            **state.identifiers,
        )
        job.save(f"{state.name}/nominal_macs", {"mask": MASKS, "macs": nominal})
    job.log({"near_ties": near_ties})


def compute_layer_outcomes(network: Network, examples: Examples) -> Outcomes:
    """Return the predictions and losses of `network` on `examples` with each of the 64 subsets of its layers.

    A subset without the output layer has the prediction `ABSTAIN` and a loss of NaN.
    """
    without_stem = compute_all_mask_logits_from_stem(
        network, _apply_identity_first_layer(network, examples.inputs)
    )
    with_head = torch.stack([without_stem, compute_all_mask_logits(network, examples.inputs)], dim=1).flatten(
        0, 1
    )
    outcomes = Outcomes.from_logits(torch.cat([torch.zeros_like(with_head), with_head]), examples.labels)
    headless = KEPT[:, -1] == 0
    outcomes.predictions[headless], outcomes.ce[headless] = ABSTAIN, np.nan
    return outcomes


def _apply_identity_first_layer(network: Network, inputs: Tensor) -> Tensor:
    # Negative padding crops, for a stem narrower than the image.
    return F.relu(F.pad(inputs, (0, network.widths[1] - inputs.shape[1])))
