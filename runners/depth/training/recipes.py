"""The regularisation settings of each arm (experimental condition): which layers and units it drops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from runners.depth.model import BRANCHES, convert_mask_to_gains
from sealbook import InputError


@dataclass(frozen=True)
class Recipe:
    """A run's regularisation: residual connections, per-layer drop probabilities and unit dropout."""

    residual: bool = True
    drop: tuple[float, ...] = (0.0,) * BRANCHES
    """Each branch's probability of being skipped in the first epoch."""
    decreasing: bool = False
    """Whether those probabilities fall linearly, to zero in the last epoch."""
    unit_dropout: float = 0.0

    def get_drop_probabilities(self, epoch: int, epochs: int) -> tuple[float, ...]:
        """Return the probability of skipping each skippable layer in `epoch`, counted from 1 to `epochs`."""
        remaining = 1 - (epoch - 1) / max(epochs - 1, 1) if self.decreasing else 1
        return tuple(probability * remaining for probability in self.drop)


def _make_linear_drop_schedule(last_probability: float) -> tuple[float, ...]:
    return tuple(last_probability * branch / BRANCHES for branch in range(1, BRANCHES + 1))


RECIPES = {
    "plain": Recipe(residual=False),
    "residual": Recipe(),
    "unit_dropout": Recipe(unit_dropout=0.2),
    "sd_constant": Recipe(drop=_make_linear_drop_schedule(0.4)),
    "sd_decreasing": Recipe(drop=_make_linear_drop_schedule(0.8), decreasing=True),
} | {
    f"subset{n}": Recipe(drop=tuple(0.5 * bit for bit in convert_mask_to_gains(n)))
    for n in range(2**BRANCHES)
}


def get_recipe(arm: object) -> Recipe:
    """Return the regularisation settings of the experimental condition named `arm`, such as "residual".

    Raises:
        InputError: `arm` is not a key of `RECIPES`.
    """
    if not isinstance(arm, str) or arm not in RECIPES:
        arm_names = ", ".join(name for name in RECIPES if not name.startswith("subset"))
        raise InputError(f"There is no arm {arm!r}. Use {arm_names}, or subset0 to subset15.")
    return RECIPES[arm]


def compute_branch_gains(uniforms: Tensor, probabilities: tuple[float, ...]) -> Tensor:
    """Return the stochastic-depth multiplier [steps, 4] of each skippable layer in each training step.

    For a layer that is skipped with probability p, the multiplier is 0 if the step's random number is below
    p. Otherwise it is 1 / (1 - p), so that its expected value is 1.

    Args:
        uniforms: A uniform random number for each step and layer, as [steps, 4].
        probabilities: Each layer's probability p of being skipped.
    """
    is_kept = uniforms >= torch.tensor(probabilities)
    return is_kept * torch.tensor([1 / (1 - p) for p in probabilities])
