"""Run a network under a policy, a rule that chooses which layers to skip for each image.

The constructors do all setup and only the methods do inference, so construct these objects before timing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from runners.depth.engines import self_test
from runners.depth.engines.cuda import get_triton_unavailable_reason
from runners.depth.evaluation import BATCH
from runners.depth.inference.grouped import compute_grouped_logits
from runners.depth.inference.router import Router
from runners.depth.inference.static import compute_fixed_mask_logits
from runners.depth.inference.verification import verify_tiled_network
from runners.depth.model import Network

TILED, GROUPED = "triton-router", "grouped"


@cache
def select_router_engine(device: torch.device) -> str:
    """Return the name of the inference implementation for `device` that lets each image skip its own layers.

    The result is "triton-router" if the Triton kernel can run on `device` and passes a correctness test
    there. Otherwise it is "grouped", which is plain PyTorch.
    """
    if device.type != "cuda":
        return GROUPED
    if cause := get_triton_unavailable_reason(device) or self_test.run_self_test(
        verify_tiled_network, device
    ):
        self_test.report_fallback(device, TILED, GROUPED, cause)
        return GROUPED
    return TILED


class PerImageMaskNetwork:
    """A network that takes a bit mask with each image, and runs only the layers that the mask selects.

    It uses the fastest implementation that works on the network's device.
    """

    def __init__(self, network: Network, batch: int = BATCH) -> None:
        self._logits: Callable[[Tensor, Tensor], Tensor] = partial(
            compute_grouped_logits, network, batch=batch
        )
        if select_router_engine(network.device) == TILED:
            from runners.depth.inference.tiled import TiledNetwork  # imports Triton

            self._logits = TiledNetwork(network).compute_logits

    def compute_logits(self, inputs: Tensor, masks: Tensor) -> Tensor:
        """Return the logits [n, classes] of the scaled images `inputs` [n, pixels].

        Args:
            masks: One int64 bit mask for each image. A set bit runs the corresponding branch (skippable
                layer).
        """
        return self._logits(inputs, masks)


class PolicyNetwork:
    """A network combined with a policy, a rule that gives each image a bit mask of the layers to run.

    Args:
        spec: The policy. `{"kind": "static", "mask": m}` gives all images the same mask. `{"kind": "router",
            "patch": p, "nodes": [...]}` is a decision tree over the mean brightness of p x p image patches.
        shape: An image's height and width.
        white: The pixel value that scales to 1.
        batch: The maximum batch size.
    """

    def __init__(
        self, network: Network, spec: Mapping[str, Any], shape: Sequence[int], white: int, batch: int = BATCH
    ) -> None:
        if spec.get("kind") not in ("static", "router"):
            raise ValueError(f'A policy of kind {spec.get("kind")!r} cannot run. Use "static" or "router".')
        self._network, self._batch = network, batch
        self._mask: int | None = spec["mask"] if spec["kind"] == "static" else None
        tree = spec if self._mask is None else {"patch": 1, "nodes": [{"mask": self._mask}]}
        self._router = Router(tree, shape, white, network.device)
        self._per_image_network = PerImageMaskNetwork(network, batch)

    def assign_masks(self, images: Tensor) -> Tensor:
        """Return the bit mask of layers to run for each of the unscaled uint8 `images` [n, height, width]."""
        return self._router.route_images(images)

    def compute_logits(self, inputs: Tensor, images: Tensor) -> Tensor:
        """Return the logits [n, classes] of a batch, running only the layers that the policy selects.

        Args:
            inputs: The images, flattened and scaled, as [n, pixels]. The network reads these.
            images: The same images as unscaled uint8, as [n, height, width]. The policy reads these.
        """
        if self._mask is not None:
            return compute_fixed_mask_logits(self._network, inputs, self._mask, self._batch)
        return self._per_image_network.compute_logits(inputs, self.assign_masks(images))
