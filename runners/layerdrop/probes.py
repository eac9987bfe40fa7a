"""The stage that measures how each checkpoint responds when a layer is skipped or its output is scaled.

It uses a few images of the split `fit`, and provides the data for the study's hypotheses H3 and H4.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from runners.depth.engines.interface import Examples
from runners.depth.examples import take_first_examples, to_examples
from runners.depth.inference.sweep import compute_all_mask_logits
from runners.depth.model import BRANCHES, Network
from runners.depth.training.recipes import get_recipe
from runners.depth.training.settings import Count, Parameters
from runners.layerdrop.displacements import measure_layer_skip_effects
from runners.layerdrop.precision import PRECISIONS, cast_network
from runners.layerdrop.states import State, iter_checkpoints
from sealbook import Arrays, Job

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ProbeSettings(Parameters):
    """The job parameters of the stage that measures a network's response to skipped and scaled layers.

    Attributes:
        images: The number of images to use.
        steps: The step sizes of the finite differences.
        gains: The factors by which to scale a layer's output.
        noise_seed: The seed of the random directions that serve as a control.
    """

    images: Count
    steps: Annotated[tuple[Positive, ...], Field(min_length=2)]
    gains: Annotated[tuple[Positive, ...], Field(min_length=1)]
    noise_seed: Annotated[int, Field(ge=0, lt=2**63)]


def probe(job: Job) -> None:
    """Measure and save how each trained checkpoint responds when a layer is skipped or scaled.

    The effect of skipping is measured in each of `PRECISIONS`, and the effect of scaling in float64.
    """
    settings = ProbeSettings.from_params(job.params)
    examples = take_first_examples(to_examples(job.split("fit"), job.device), settings.images)
    steps = settings.steps
    job.save(
        "probe",
        _convert_to_numpy({"labels": examples.labels, "steps": torch.tensor(steps, dtype=torch.float64)}),
    )
    for state in iter_checkpoints(job):
        for precision, (dtype, mode) in PRECISIONS.items():
            network, probed = (
                cast_network(state.network, dtype),
                Examples(examples.inputs.to(dtype), examples.labels),
            )
            with mode():
                full = network.forward(probed.inputs)
                measured = measure_layer_skip_effects(network, probed, steps, settings.noise_seed)
            job.save(f"{state.name}/{precision}", _convert_to_numpy({"full": full, **measured._asdict()}))
        network, inputs = cast_network(state.network, torch.float64), examples.inputs.double()
        gains = compute_scaled_branch_logits(
            network, inputs, settings.gains, _get_survival_probabilities(state)
        )
        job.save(f"{state.name}/gains", _convert_to_numpy(gains))


def compute_scaled_branch_logits(
    network: Network, inputs: Tensor, gains: Sequence[float], survival: Sequence[float]
) -> dict[str, Tensor]:
    """Return the logits of `inputs` with the outputs of the four middle layers scaled in several ways.

    Args:
        gains: The scale factors to try, first on one layer at a time and then on all four at once.
        survival: For each middle layer, the probability that training did not skip it.

    Returns:
        Five tensors by name. `corners` has the logits for all 16 ways to scale the four layers by 0 or 1.
        `points` has one row of four factors for each scaling that was built from `gains`, and `logits` has
        the logits for each of those rows. `boosted` has the logits with one layer at a time scaled by 1 / its
        survival probability, as in training. `survival` is a copy of that argument.
    """

    def build_single_branch_gains(branch: int, gain: float) -> list[float]:
        return [gain if other == branch else 1.0 for other in range(BRANCHES)]

    points = [build_single_branch_gains(branch, gain) for branch in range(BRANCHES) for gain in gains]
    points += [[gain] * BRANCHES for gain in gains]
    boosts = [
        build_single_branch_gains(branch, 1 / probability) for branch, probability in enumerate(survival)
    ]
    return {
        "corners": compute_all_mask_logits(network, inputs),
        "points": torch.tensor(points, dtype=torch.float64),
        "logits": torch.stack([network.forward(inputs, point) for point in points]),
        "survival": torch.tensor(survival, dtype=torch.float64),
        "boosted": torch.stack([network.forward(inputs, boost) for boost in boosts]),
    }


def _get_survival_probabilities(state: State) -> list[float]:
    """Return each skippable layer's probability of running in the last epoch of the checkpoint `state`."""
    recipe = get_recipe(state.run.params["arm"])
    return [
        1 - probability
        for probability in recipe.get_drop_probabilities(state.epoch, state.run.params["epochs"])
    ]


def _convert_to_numpy(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
