"""Select and encode the example digit images that the halfdrop report shows for each pair of networks.

The stage `gallery` stores examples only for comparisons with the network that drops no branch. This module
selects examples for the other pairs by the same rule.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyses.halfdrop.galleries import GalleryRule, select_first_per_class
from analyses.halfdrop.outcomes import Flags, SeedOutcomes
from analyses.halfdrop.subsets import SUBSETS, format_arm_name
from analyses.pages.explorers import encode_image_url
from analyses.pages.study import StudyReader
from sealbook import Arrays


def build_example_image_data(
    study: StudyReader,
    split: str,
    outcomes: Mapping[str, Mapping[int, SeedOutcomes]],
    pairs: Sequence[tuple[int, int]],
) -> dict[str, Any]:
    """Return the report's example images, and their predictions for each checkpoint and seed, as a dict.

    Args:
        outcomes: The per-image predictions and losses on `split`, by checkpoint ("selected" or "final") and
            then by seed.
        pairs: The pairs of networks to compare. A network is identified by the bit mask of the residual
            branches that were randomly skipped in its training.
    """
    if (stored := study.load_artifact("gallery", "images")) is None:
        return {"galleries": {}}
    rule = GalleryRule(
        **json.loads(study.query_rows("policies", "spec", stage="order", name="gallery")[0]["spec"])
    )
    full_split = study.load_split(split)
    pixels: Arrays = (
        stored if full_split is None else full_split | {"index": np.arange(len(full_split["label"]))}
    )
    labels = next(seed_outcomes.labels for seeds in outcomes.values() for seed_outcomes in seeds.values())
    has_pixels = np.isin(np.arange(len(labels)), pixels["index"])
    panel = select_first_per_class(labels, has_pixels, rule.panel)

    by_endpoint: dict[str, list[dict[str, Any]]] = {endpoint: [] for endpoint in outcomes}
    is_displayed = np.zeros(len(labels), bool)
    for endpoint, seeds in outcomes.items():
        for seed, seed_outcomes in seeds.items():
            changes, needed = _select_discordant_images(seed_outcomes, pairs, panel, has_pixels, rule.flipped)
            answers = [
                _encode_predictions(study, f"{format_arm_name(s)}_{seed}_{endpoint}", needed[s])
                for s in SUBSETS
            ]
            by_endpoint[endpoint].append({"seed": seed, "changes": changes, "answers": answers})
            is_displayed |= needed.any(axis=0)
    images = {
        int(index): {
            "label": labels[index],
            "src": encode_image_url(pixels["image"][row], pixels["white"][row]),
        }
        for row, index in enumerate(pixels["index"])
        if is_displayed[index]
    }
    return {
        "galleries": by_endpoint,
        "images": images,
        "panel": np.flatnonzero(panel),
        "has_every_image": full_split is not None,
    }


def _select_discordant_images(
    outcomes: SeedOutcomes, pairs: Sequence[tuple[int, int]], panel: Flags, has_pixels: Flags, count: int
) -> tuple[dict[str, dict[str, Any]], NDArray[np.bool_]]:
    """For each pair of networks, select example images that exactly one of the two classifies correctly.

    Args:
        outcomes: The per-image predictions of all networks trained with one seed.
        pairs: The (network, reference network) indices into `outcomes`.
        panel: A boolean mask of the images that are always shown.
        has_pixels: A boolean mask of the images that are available for display.
        count: The number of images to select for each class and direction of change.

    Returns:
        A dict and a boolean mask. The dict's keys are a pair's two indices joined by a space. For the images
        that only the reference gets right ("harmed"), and those that only the other network gets right
        ("repaired"), each value has the total count and the selected indices. The mask [network, image] marks
        the predictions that the report displays.
    """
    changes: dict[str, dict[str, Any]] = {}
    needed = np.tile(panel, (len(SUBSETS), 1))
    for subset, reference in pairs:
        pair_changes = changes[f"{subset} {reference}"] = {}
        for category, flags in (("harmed", outcomes.flag_harmed), ("repaired", outcomes.flag_repaired)):
            changed = flags(subset, reference)
            picked = changed & panel | select_first_per_class(outcomes.labels, changed & has_pixels, count)
            pair_changes[category] = {"total": changed.sum(), "shown": np.flatnonzero(picked)}
            needed[[subset, reference]] |= picked
    return changes, needed


def _encode_predictions(study: StudyReader, run: str, needed: Flags) -> dict[int, str]:
    """Return a dict from image index to a string that encodes the predicted class and the probabilities.

    Probabilities are rounded to thousandths. Zero is written ".", and any other number as two base-36 digits,
    because JSON lists would make up most of the page's size.

    Args:
        run: The name of the artifact in which the stage `evaluate` saved one checkpoint's predictions.
        needed: A boolean mask of the images to encode.
    """
    details = study.load_artifact("evaluate", run)
    assert details is not None  # The stage that wrote the run's outcomes saved these with them.
    thousandths = np.rint(1000 * details["probabilities"][needed]).astype(int)
    rows = np.column_stack([details["predictions"][needed], thousandths]).tolist()
    return {
        index: "".join(np.base_repr(number, 36).zfill(2) if number else "." for number in row)
        for index, row in zip(np.flatnonzero(needed).tolist(), rows, strict=True)
    }
