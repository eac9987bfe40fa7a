"""Evaluate a router policy, a decision tree that gives each image a bit mask of the layers to run.

The policy is `{"kind": "router", "patch": 4, "nodes": [...]}`, root first. A node is a leaf, `{"mask": m}`,
or `{"feature": i, "threshold": t, "left": a, "right": b}`, which sends an image left when feature i <= t.
Feature i is the mean of the i-th square patch in row-major order, divided by the white level in float64 and
cast to float32. Pixels beyond the last whole patch are not used.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runners.depth.model import FULL_MASK

MAX_PIXEL_VALUE = 255


class Router:
    """A decision tree that gives each uint8 image a bit mask of the layers to run, entirely on the device.

    The tree `spec` compares the mean brightness of image patches with thresholds. Each threshold is converted
    once, on the CPU, to a limit on the patch's integer pixel sum. The comparisons are then exact, and the
    same on every device. `shape` is an image's height and width, and `white` is the pixel value that scales
    to 1.
    """

    def __init__(
        self, spec: Mapping[str, Any], shape: Sequence[int], white: int, device: torch.device | str = "cpu"
    ) -> None:
        nodes, patch = spec["nodes"], spec["patch"]
        patches = _build_patch_indices(shape, patch)
        self._shape = tuple(shape)
        self._depth = _measure_tree_depth(nodes, len(patches))
        sums = torch.arange(MAX_PIXEL_VALUE * patch**2 + 1, dtype=torch.float64)
        features = (sums / patch**2 / white).float().double()

        # A leaf is its own child, so that every image can take the same number of steps.
        limits = [int((features <= node.get("threshold", 0.0)).sum()) for node in nodes]
        left, right = (
            [node.get(side, index) for index, node in enumerate(nodes)] for side in ("left", "right")
        )
        self._pixels = patches[[node.get("feature", 0) for node in nodes]].to(device)  # [nodes, patch^2]
        self._limits = torch.tensor(limits, device=device)
        self._left, self._right = torch.tensor(left, device=device), torch.tensor(right, device=device)
        self._masks = torch.tensor([node.get("mask", FULL_MASK) for node in nodes], device=device)

    def route_images(self, images: Tensor) -> Tensor:
        """Return the bit mask of layers to run that the tree gives each of `images` [n, height, width].

        Raises:
            ValueError: `images` is not uint8, or does not have the router's image shape.
        """
        if images.dtype != torch.uint8 or images.shape[1:] != self._shape:
            raise ValueError(
                f"This router takes unscaled uint8 images of shape {self._shape}, "
                f"not {images.dtype} of shape {tuple(images.shape[1:])}."
            )
        sums = images.flatten(1)[:, self._pixels].sum(2)  # [n, nodes]
        next_nodes = torch.where(sums < self._limits, self._left, self._right)
        node = next_nodes[:, :1]
        for _ in range(self._depth - 1):
            node = next_nodes.gather(1, node)
        return self._masks[node[:, 0]]


def _build_patch_indices(shape: Sequence[int], patch: int) -> Tensor:
    """Return the pixel indices [patches, patch^2] of each square of side `patch` in an image of `shape`."""
    height, width = shape
    if not 1 <= patch <= min(height, width):
        raise ValueError(f"The router's patch size {patch} does not fit images of {height} x {width}.")
    pixels = torch.arange(height * width).view(height, width)
    return pixels.unfold(0, patch, patch).unfold(1, patch, patch).reshape(-1, patch**2)


def _measure_tree_depth(nodes: Sequence[Mapping[str, Any]], feature_count: int) -> int:
    """Validate a decision tree that chooses which layers an image runs, and return the tree's depth.

    All indices are checked here, because an invalid index on a GPU would abort the process.

    Args:
        nodes: The nodes, root first. A leaf has a `mask` of the layers to run. Any other node has the index
            of the `feature` that it tests, and the indices of its `left` and `right` children.
        feature_count: The number of features that a node can test.

    Raises:
        ValueError: A node, feature or mask index is out of range, or the nodes form a cycle.
    """
    level = {0}
    for depth in range(len(nodes)):
        for index in level:
            if not 0 <= index < len(nodes):
                raise ValueError(f"The router points to node {index}, but has only {len(nodes)} nodes.")
            key, limit = ("mask", FULL_MASK + 1) if "mask" in nodes[index] else ("feature", feature_count)
            if not 0 <= nodes[index][key] < limit:
                raise ValueError(
                    f"Router node {index} has {key} {nodes[index][key]}, outside 0 to {limit - 1}."
                )
        level = {
            nodes[index][side] for index in level if "mask" not in nodes[index] for side in ("left", "right")
        }
        if not level:
            return depth
    raise ValueError("The router's nodes are not a tree: some path from the root never reaches a mask.")
