"""The stage `gallery`, which selects example test images for the halfdrop study's report.

The images compare a network that randomly skipped residual branches in training with a baseline network that
skipped none. An image is harmed if only the baseline classifies it correctly, and repaired if only the other
network does. The selected images are illustrations; no count or rate is computed from them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analyses.halfdrop.outcomes import Flags, SeedOutcomes, read_outcomes_by_seed
from analyses.halfdrop.subsets import BASELINE, ENDPOINTS, SUBSETS, format_arm_name
from sealbook import Arrays, Job


@dataclass(frozen=True)
class GalleryRule:
    """How many images of each class a gallery shows. Those with the lowest indices are taken."""

    panel: int
    """The number in the fixed panel, which is chosen from the labels alone."""
    flipped: int
    """The number of harmed images, and also the number of repaired ones. These are chosen by outcome."""


def build_galleries(job: Job) -> None:
    """Select example test images for each seed and checkpoint, and save them for the report.

    The predictions go in the artifacts `gallery_SEED_ENDPOINT`, and the pixels in the artifact `images`.
    """
    rule, source = GalleryRule(**job.input("order").policy("gallery")), job.input("evaluate")
    indices = []
    for endpoint in ENDPOINTS:
        for seed, outcomes in read_outcomes_by_seed(source, "test", endpoint).items():
            details = (source.load(f"{format_arm_name(subset)}_{seed}_{endpoint}") for subset in SUBSETS)
            probabilities = np.stack([run["probabilities"] for run in details])
            parts = [build_example_image_table(outcomes, probabilities, subset, rule) for subset in SUBSETS]
            gallery = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            job.save(f"gallery_{seed}_{endpoint}", gallery)
            indices.append(gallery["index"])
    image_indices = np.unique(np.concatenate(indices))
    job.save(
        "images",
        {"index": image_indices}
        | {name: column[image_indices] for name, column in job.split("test").items()},
    )


def build_example_image_table(
    outcomes: SeedOutcomes, probabilities: NDArray[np.float64], subset: int, rule: GalleryRule
) -> Arrays:
    """Return a table of example images with the predictions of one network and of the baseline network.

    The baseline skipped no residual branch in training. The table has the first `rule.panel` images of each
    class, whatever their predictions. For each class, it also has the first `rule.flipped` images that only
    the baseline classifies correctly, and as many that only the other network does. Rows are in image order.

    Args:
        outcomes: The per-image predictions and losses of all networks trained with one seed.
        probabilities: The predicted probabilities, as [subset, image, class].
        subset: The network to compare, as the bit mask of the branches that were randomly skipped in its
            training.
    """
    labels, harmed, repaired = outcomes.labels, outcomes.flag_harmed(subset), outcomes.flag_repaired(subset)
    panel = select_first_per_class(labels, np.ones(len(labels), bool), rule.panel)
    by_outcome = select_first_per_class(labels, harmed, rule.flipped)
    by_outcome |= select_first_per_class(labels, repaired, rule.flipped)
    image_indices = np.flatnonzero(panel | by_outcome)
    columns = {
        "arm": np.full(len(labels), format_arm_name(subset)),
        "label": labels,
        "in_panel": panel,
        "picked_by_outcome": by_outcome,
        "category": np.select([harmed, repaired], ["harmed", "repaired"], "unchanged"),
    }
    for prefix, run in (("", subset), ("reference_", BASELINE)):
        columns[f"{prefix}prediction"] = outcomes.predictions[run]
        columns[f"{prefix}ce"] = outcomes.ce[run]
        columns[f"{prefix}probabilities"] = probabilities[run]
    return {"index": image_indices} | {name: column[image_indices] for name, column in columns.items()}


def select_first_per_class(labels: NDArray[np.int64], eligible: Flags, count: int) -> Flags:
    """Return a mask of the first `count` images of each class among those flagged `eligible`."""
    chosen = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        chosen[np.flatnonzero(eligible & (labels == label))[:count]] = True
    return chosen
