"""Time inference in which a decision tree picks each image's branch mask, against running all branches.

The time includes computing the tree's features and evaluating it. The tree is a hard case: it has eight
leaves of equal size, whose eight masks together save about a quarter of the multiply-accumulates.
"""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.device import CLASS_COUNT, IMAGE_SIDE, MAX_PIXEL_VALUE
from benchmarks.harness import Ratio, report_speedup
from benchmarks.inference import TEST_IMAGES, InferenceWorkload
from runners.depth.inference.grouped import compute_grouped_logits
from runners.depth.inference.policy import PerImageMaskNetwork, PolicyNetwork
from runners.depth.inference.static import compute_fixed_mask_logits, count_required_macs
from runners.depth.model import FULL_MASK, count_mask_macs

SPLITS = [
    {"feature": 7 * index, "threshold": 0.5, "left": 2 * index + 1, "right": 2 * index + 2}
    for index in range(7)
]
LEAVES = [{"mask": mask} for mask in (15, 13, 5, 11, 14, 7, 10, 9)]
SPEC = {"kind": "router", "patch": 4, "nodes": [*SPLITS, *LEAVES]}


def main(arguments: list[str] | None = None) -> list[Ratio]:
    """Time inference with a branch mask per image, and return its speedups over running all branches.

    The logits are checked first. There is one speedup for each implementation of per-image masks, relative to
    the fastest implementation of the full network.
    """
    workload = InferenceWorkload.from_arguments(
        arguments, __doc__, "A router", cpu_images=TEST_IMAGES, rounds=3
    )
    network, inputs = workload.network, workload.inputs
    policy = PolicyNetwork(network, SPEC, (IMAGE_SIDE, IMAGE_SIDE), MAX_PIXEL_VALUE)
    masks = policy.assign_masks(workload.images)
    for name, count_macs in (("nominal", count_mask_macs), ("executed", count_required_macs)):
        mean_macs = sum(count_macs(network.widths, mask) for mask in masks.tolist()) / len(masks)
        print(f"  {name} multiply-accumulates saved: {1 - mean_macs / count_mask_macs(network.widths):.1%}")
    expected = inputs.new_empty(len(inputs), CLASS_COUNT)
    for mask in set(masks.tolist()):
        expected[masks == mask] = workload.compute_baseline_logits(mask, rows=masks == mask)
    workload.check_logits(policy.compute_logits(inputs, workload.images), expected)

    routed: dict[str, Callable[[], torch.Tensor]] = {
        "routed": partial(policy.compute_logits, inputs, workload.images)
    }
    if network.device.type == "cuda":
        routed["routed, with a read-back"] = lambda: compute_grouped_logits(
            network, inputs, policy.assign_masks(workload.images), len(inputs)
        )
    dense = {"dense, ordinary forward": partial(workload.compute_baseline_logits, FULL_MASK)} | {
        f"dense, in place, batches of {batch:,}": partial(
            compute_fixed_mask_logits, network, inputs, FULL_MASK, batch
        )
        for batch in (512, 2048, len(inputs))
    }
    if network.device.type == "cuda":
        full_masks = torch.full_like(masks, FULL_MASK)
        dense["dense, by the router's own kernels"] = partial(
            PerImageMaskNetwork(network).compute_logits, inputs, full_masks
        )
    timings = workload.time_implementations({**routed, **dense})
    fastest = min(timings[len(routed) :], key=lambda timing: timing.median)
    for timing in timings[len(routed) :]:
        if timing is not fastest:
            print(f"  {timing.name:<44}{1000 * timing.median:>12.3f} ms a pass")
    return [report_speedup(timing, fastest, target=1) for timing in timings[: len(routed)]]


if __name__ == "__main__":
    main()
