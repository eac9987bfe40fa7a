"""Build, score and select policies that choose which residual branches run for each image (hypothesis H5).

A policy is plain JSON. A static one, such as `{"kind": "static", "mask": 13}`, uses one branch mask for all
images. A router is a decision tree, `{"kind": "router", "patch": 4, "nodes": [...]}`, with its root first. A
node is either `{"feature": 24, "threshold": 0.5, "left": 1, "right": 2}` or a leaf such as `{"mask": 13}`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from analyses.layerdrop.masks import FULL, MASKS, Sweep
from analyses.layerdrop.values import Floats, Ints

type Policy = Mapping[str, Any]


class RouterInputs:
    """A split's images, with a cache of their patch means, which decision trees use as features."""

    def __init__(self, split: Mapping[str, Ints]) -> None:
        self._pixels, self._white = split["image"], split["white"]
        self.side: int = min(self._pixels.shape[1:])
        self._features: dict[int, Floats] = {}

    def __len__(self) -> int:
        return len(self._pixels)

    def get_patch_features(self, patch: int) -> Floats:
        """Return the mean pixel value of each `patch` x `patch` square, as float32 [images, patches].

        The means are divided by the image's pixel value for white. The squares do not overlap and are in
        row-major order. Incomplete squares at the edges are omitted.
        """
        if patch not in self._features:
            rows, columns = (side // patch for side in self._pixels.shape[1:])
            squares = self._pixels[:, : rows * patch, : columns * patch].reshape(
                -1, rows, patch, columns, patch
            )
            means = squares.mean(axis=(2, 4), dtype=np.float64).reshape(len(self), -1)
            self._features[patch] = (means / self._white[:, None]).astype(np.float32)
        return self._features[patch]


@dataclass(frozen=True)
class PolicyCounts:
    """How a policy that skips branches compares with the full network on one split.

    Attributes:
        n: The number of images.
        harmed: The number of images that only the full network classifies correctly.
        repaired: The number of images that only the policy classifies correctly.
        mac_saving: The fraction of the full network's multiply-accumulates that the policy avoids.
    """

    n: int
    harmed: int
    repaired: int
    mac_saving: float

    @property
    def net_errors(self) -> int:
        """The policy's number of errors minus the full network's."""
        return self.harmed - self.repaired

    def is_within_tolerance(self, tolerance: float) -> bool:
        """Return whether the net errors are at most `tolerance` times `n`, in exact arithmetic."""
        # In floating point 0.009 * 3000 is less than 27.
        return self.net_errors <= Fraction(str(tolerance)) * self.n


@dataclass(frozen=True)
class PolicyScore:
    """The accuracy, cross-entropy and cost of a policy that skips branches, averaged over images.

    Attributes:
        harm: The fraction of images that only the full network classifies correctly.
        repair: The fraction of images that only the policy classifies correctly.
        mac_saving: The fraction of multiply-accumulates avoided. It is counted, and is not a measured time.
    """

    accuracy: float
    ce: float
    harm: float
    repair: float
    mac_saving: float


@dataclass(frozen=True)
class Candidate:
    """A policy that assigns branch masks to images, with its error counts and compute saving on one split."""

    policy: Policy
    tally: PolicyCounts

    def build_spec(self, tolerance: float) -> dict[str, Any]:
        """Return the policy as a dict to store, with its counts and the `tolerance` it was selected under."""
        return {**self.policy, "tolerance": tolerance, "chosen_on": asdict(self.tally)}

    def to_json(self) -> dict[str, Any]:
        """Return the policy and its counts as a JSON-serialisable dict."""
        return {"policy": dict(self.policy), **asdict(self.tally)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Candidate":
        """Rebuild a candidate from the dict that `to_json` returns."""
        counts = dict(stored)
        return cls(counts.pop("policy"), PolicyCounts(**counts))


def make_static_policy(mask: int) -> Policy:
    """Return a policy that runs, for every image, the residual branches whose bits are set in `mask`."""
    return {"kind": "static", "mask": mask}


def list_static_policies() -> list[Policy]:
    """Return the 16 policies that use one branch mask for all images, from mask 15 down to mask 0.

    `choose_candidate` breaks its remaining ties by this order.
    """
    return [make_static_policy(mask) for mask in reversed(MASKS)]


def fit_tree(features: Floats, sweep: Sweep, *, depth: int, min_leaf: int, seed: int) -> Any:
    """Fit a regression tree that predicts, from an image's `features`, the error that each branch mask adds.

    The target for each mask is the image's 0/1 error under that mask minus its error under the full network.

    Args:
        sweep: The network's per-image outcomes under every branch mask.
        depth: The tree's maximum depth.
        min_leaf: The minimum number of images in a leaf.

    Returns:
        The `tree_` attribute of the fitted scikit-learn regressor.
    """
    extra_errors = sweep.correct[FULL].astype(np.float64) - sweep.correct
    tree = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=min_leaf, random_state=seed)
    return tree.fit(features, extra_errors.T).tree_


def select_best_mask(extra_error: Floats, macs: Ints, penalty: float) -> int:
    """Return the branch mask that minimises its added error plus `penalty` times its relative cost.

    Ties go to the higher cost, and then to the higher mask.

    Args:
        extra_error: Each mask's predicted error rate minus the full network's.
        macs: Each mask's multiply-accumulate count. The relative cost is this count divided by the full
            network's.
    """
    objective = extra_error + penalty * (macs / macs[FULL])
    return min(MASKS, key=lambda mask: (objective[mask], -macs[mask], -mask))


def build_routers(tree: Any, macs: Ints, penalties: Sequence[float], patch: int) -> list[Policy]:
    """Return routing policies that assign a branch mask to each leaf of the regression `tree`.

    There is one policy for each of `penalties`, in ascending order, and a last one that always runs all
    branches.

    Args:
        macs: The multiply-accumulate count of each mask.
        penalties: The weights of compute cost against predicted error when a leaf's mask is selected.
        patch: The side, in pixels, of the image patches that are the tree's features.
    """

    def build_node(index: int, penalty: float) -> dict[str, Any]:
        if tree.children_left[index] < 0:
            return {"mask": select_best_mask(tree.value[index, :, 0], macs, penalty)}
        return {
            "feature": int(tree.feature[index]),
            "threshold": float(tree.threshold[index]),
            "left": int(tree.children_left[index]),
            "right": int(tree.children_right[index]),
        }

    def build_router(penalty: float | None, nodes: list[dict[str, Any]]) -> Policy:
        return {"kind": "router", "patch": patch, "penalty": penalty, "nodes": nodes}

    fitted = [
        build_router(penalty, [build_node(index, penalty) for index in range(tree.node_count)])
        for penalty in sorted(penalties)
    ]
    return [*fitted, build_router(None, [{"mask": FULL}])]


def apply_routing_policy(policy: Policy, images: RouterInputs) -> Ints:
    """Return the branch mask that `policy` assigns to each of `images`.

    In a decision tree, an image goes to the left child if its feature is at most the node's threshold.
    """
    if policy["kind"] == "static":
        return np.full(len(images), policy["mask"])
    features = images.get_patch_features(policy["patch"])

    def route_from_node(index: int) -> Ints:
        node = policy["nodes"][index]
        if "mask" in node:
            return np.full(len(features), node["mask"])
        # A threshold lies between two float32 values, and in float32 could round to the upper one.
        left = features[:, node["feature"]].astype(np.float64) <= node["threshold"]
        return np.where(left, route_from_node(node["left"]), route_from_node(node["right"]))

    return route_from_node(0)


def shuffle_masks(masks: Ints, seed: int) -> Ints:
    """Return a random permutation of `masks`, which has one branch mask for each image.

    The permutation is determined by `seed`. It leaves the total compute cost unchanged.
    """
    return masks[np.random.default_rng(seed).permutation(len(masks))]


def compute_gain_over_shuffles(masks: Ints, sweep: Sweep) -> float:
    """Return how much more accurate the per-image branch `masks` are than a random permutation of them.

    The expectation over permutations is exact. It is computed in integers, so that the result is exactly 0 if
    all images have the same mask.
    """
    n, correct_by_mask = len(masks), sweep.correct.sum(axis=1)
    routed = int(sweep.correct[masks, np.arange(n)].sum())
    return (n * routed - int(correct_by_mask[masks].sum())) / n**2


def compute_mac_saving(masks: Ints, macs: Ints) -> float:
    """Return the fraction of the full network's multiply-accumulates (MACs) saved by skipping branches.

    The MACs are summed as integers, so that policies of equal cost get exactly equal results.

    Args:
        masks: For each image, the bit mask of the residual branches that run.
        macs: The MAC count for one image, indexed by mask.
    """
    return 1 - int(macs[masks].sum()) / (len(masks) * int(macs[FULL]))


def count_policy_outcomes(masks: Ints, sweep: Sweep) -> PolicyCounts:
    """Count the errors that the per-image branch `masks` add to and remove from the full network's.

    The result also has the fraction of multiply-accumulates saved.
    """
    full, routed = sweep.correct[FULL], sweep.correct[masks, np.arange(len(masks))]
    return PolicyCounts(
        len(masks),
        int(np.sum(full & ~routed)),
        int(np.sum(~full & routed)),
        compute_mac_saving(masks, sweep.macs),
    )


def score_policy(masks: Ints, sweep: Sweep) -> PolicyScore:
    """Return the accuracy, loss and compute saving of running each image with its branch mask in `masks`.

    The outcomes are looked up in `sweep`. The result also has the fractions of images that change from
    correct to wrong, and from wrong to correct, relative to the full network.
    """
    selection, counts = (masks, np.arange(len(masks))), count_policy_outcomes(masks, sweep)
    return PolicyScore(
        accuracy=float(sweep.correct[selection].mean()),
        ce=float(sweep.ce[selection].mean()),
        harm=counts.harmed / counts.n,
        repair=counts.repaired / counts.n,
        mac_saving=counts.mac_saving,
    )


def evaluate_candidates(policies: Sequence[Policy], images: RouterInputs, sweep: Sweep) -> list[Candidate]:
    """Apply each of `policies` to `images`, and return it with its error counts and compute saving.

    Args:
        sweep: The network's stored outcomes on `images` under every branch mask.
    """
    return [
        Candidate(policy, count_policy_outcomes(apply_routing_policy(policy, images), sweep))
        for policy in policies
    ]


def choose_candidate(candidates: Sequence[Candidate], tolerance: float) -> Candidate:
    """Return the cheapest of the `candidates` that raise the error rate by at most `tolerance`.

    Ties go to the more accurate candidate, and then to the earlier one.
    """
    feasible = [candidate for candidate in candidates if candidate.tally.is_within_tolerance(tolerance)]
    return min(feasible, key=lambda candidate: (-candidate.tally.mac_saving, candidate.tally.net_errors))
