"""Per-image predictions and cross-entropies, and checks that recomputed ones agree with stored ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from runners.depth.evaluation import compute_cross_entropy
from sealbook import CheckError

CE_TOLERANCE = 3e-5  # absolute, or relative for a CE above 1
# Different devices round float32 sums differently, which can swap two logits that are this close.
NEAR_TIE = 1e-4  # absolute, or relative if the image has a logit above 1 in size

_ADVICE = "Check that both stages ran the same weights, in float32."


@dataclass(frozen=True, eq=False)
class Outcomes:
    """A network's predicted class and cross-entropy for each image.

    The arrays have the shape [images], or [subsets, images] if the network was evaluated with several subsets
    of its layers.
    """

    predictions: NDArray[Any]
    ce: NDArray[Any]
    contenders: NDArray[np.bool_] | None = None
    """Flags [..., class] for the classes that nearly tie with the prediction. None for a stored record."""

    @classmethod
    def from_logits(cls, logits: Tensor, labels: Tensor) -> "Outcomes":
        """Compute each image's predicted class and cross-entropy, for several subsets of a network's layers.

        Args:
            logits: The logits, as [subsets, images, classes].
            labels: The true class of each image.
        """
        ce = torch.stack([compute_cross_entropy(mask_logits, labels) for mask_logits in logits])
        tolerance = NEAR_TIE * logits.abs().amax(-1, keepdim=True).clamp_min(1)
        contenders = logits >= logits.amax(-1, keepdim=True) - tolerance
        return cls(*(tensor.cpu().numpy() for tensor in (logits.argmax(-1), ce, contenders)))

    def select_masks(self, masks: int | slice) -> "Outcomes":
        """Return the predictions and losses for only some of the layer subsets that were evaluated.

        Args:
            masks: An index or slice of the arrays' first axis, which has one entry for each subset.
        """
        contenders = None if self.contenders is None else self.contenders[masks]
        return Outcomes(self.predictions[masks], self.ce[masks], contenders)


def is_cross_entropy_close(actual: ArrayLike, recorded: ArrayLike) -> bool:
    """Return whether all `actual` and `recorded` cross-entropies agree within `CE_TOLERANCE`."""
    scale = np.maximum(np.minimum(actual, recorded), 1)
    return bool(np.all(np.abs(np.asarray(actual) - np.asarray(recorded)) <= CE_TOLERANCE * scale))


def check_predictions_match(actual: Outcomes, recorded: NDArray[Any], description: str) -> int:
    """Check that the predictions in `actual` equal `recorded`, except where rounding may have swapped them.

    Returns:
        The number of predictions that differ only because the two classes' logits are nearly tied.

    Raises:
        CheckError: Any other prediction differs. The message starts with `description`.
    """
    differs = actual.predictions != recorded
    near_tie_count = (
        0 if actual.contenders is None else int(actual.contenders[differs, recorded[differs]].sum())
    )
    if changed := int(differs.sum()) - near_tie_count:
        raise CheckError.quoting(
            f"{description}:", f" {changed}", f" predictions differ by more than a near-tie. {_ADVICE}"
        )
    return near_tie_count


def check_outcomes_match(actual: Outcomes, recorded: Outcomes, description: str) -> int:
    """Check that `actual` has the same predictions and mean cross-entropy as `recorded`, up to rounding.

    Returns:
        The number of predictions that differ only because the two classes' logits are nearly tied.

    Raises:
        CheckError: They differ by more than rounding. The message starts with `description`.
    """
    near_tie_count = check_predictions_match(actual, recorded.predictions, description)
    actual_ce, recorded_ce = actual.ce.mean(axis=-1), recorded.ce.mean(axis=-1)
    if not is_cross_entropy_close(actual_ce, recorded_ce):
        drift = np.max(np.abs(actual_ce - recorded_ce))
        raise CheckError.quoting(
            f"{description}: the mean CE differs by",
            f" {drift:.1e}, which is",
            f" more than rounding. {_ADVICE}",
        )
    return near_tie_count
