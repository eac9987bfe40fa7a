"""The stage that measures inference latency on test images, with layers actually skipped."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from runners.depth.engines.cuda import use_device
from runners.depth.examples import to_examples
from runners.depth.inference.policy import PerImageMaskNetwork, PolicyNetwork, select_router_engine
from runners.depth.inference.static import compute_fixed_mask_logits
from runners.depth.model import FULL_MASK
from runners.depth.training.settings import Count, Parameters
from runners.layerdrop.outcomes import Outcomes, check_predictions_match
from runners.layerdrop.states import State, iter_checkpoints
from sealbook import Arrays, CheckError, Job

METHODS = ("full", "static", "router", "shuffled")
WARM_UPS = 2

type Method = Callable[[slice], Tensor]
"""A function from a slice of the split's rows to their logits."""


class LatencySettings(Parameters):
    """The job parameters of the stage that measures inference latency.

    Attributes:
        passes: The number of times that each measurement is repeated.
        batch: The batch size.
        single_images: The number of images that are also timed with a batch size of 1.
    """

    passes: Count
    batch: Count
    single_images: Count = 100


def latency(job: Job) -> None:
    """Time four ways of running each trained network on the test images, and record the timings.

    `full` runs all layers, and `static` skips the same layers for all images. `router` lets a decision tree
    choose the layers for each image. `shuffled` uses the tree's choices, randomly permuted among the images
    by the stage `evaluate`.

    All four use the same batches and, on a GPU, TF32 arithmetic. Each is also timed on the first test images
    with a batch size of 1, under its name with the prefix `single_`.
    """
    test, timing = job.split("test"), LatencySettings.from_params(job.params)
    items = len(test["label"])
    workloads = {"": (items, timing.batch), "single_": (min(items, timing.single_images), 1)}
    examples, images = to_examples(test, job.device), torch.tensor(test["image"], device=job.device)
    inputs, near_ties = examples.inputs, 0
    job.engine(select_router_engine(inputs.device))
    for index, state in enumerate(iter_checkpoints(job, endpoints=("selected",))):
        evaluated = {
            name: job.input("evaluate").policy_arrays(name, "test", **state.identifiers) for name in METHODS
        }
        near_ties += check_predictions_match(
            Outcomes.from_logits(
                compute_fixed_mask_logits(state.network, inputs, FULL_MASK)[None], examples.labels
            ).select_masks(0),
            evaluated["full"]["predictions"],
            f"The full network of {state.name} does not reproduce the sweep",
        )
        methods = _build_inference_methods(job, state, inputs, images, int(test["white"][0]), evaluated)
        with use_device(inputs.device, tf32=True):
            for prefix, (count, batch) in workloads.items():
                batches = [slice(first, first + batch) for first in range(0, count, batch)]
                seconds = time_inference_passes(
                    methods, batches, timing.passes, rotation=index, device=inputs.device
                )
                for name, method in methods.items():
                    changed = _count_changed_predictions(
                        torch.cat([method(rows) for rows in batches]), evaluated[name]
                    )
                    labels = {"batch": batch, "changed_predictions": changed}
                    job.timing(prefix + name, seconds[name], items=count, labels=labels, **state.identifiers)
    job.log({"near_ties": near_ties})


def _count_changed_predictions(logits: Tensor, evaluated: Arrays) -> int:
    return int(np.sum(logits.argmax(1).cpu().numpy() != evaluated["predictions"][: len(logits)]))


def _build_inference_methods(
    job: Job, state: State, inputs: Tensor, images: Tensor, white: int, evaluated: dict[str, Arrays]
) -> dict[str, Method]:
    network, choice = state.network, job.input("choose")
    image_count = len(inputs)  # the caller does the batching
    static, router = (
        PolicyNetwork(network, choice.policy(name, **state.identifiers), images.shape[1:], white, image_count)
        for name in ("static", "router")
    )
    if not np.array_equal(router.assign_masks(images).cpu().numpy(), evaluated["router"]["masks"]):
        raise CheckError(
            f"The router of {state.name} sends images to other masks than in the evaluation. "
            "Make the runner's features and the analysis's agree."
        )
    per_image_network = PerImageMaskNetwork(network, image_count)
    shuffled_masks = torch.tensor(evaluated["shuffled"]["masks"], dtype=torch.int64, device=job.device)
    return {
        "full": lambda rows: compute_fixed_mask_logits(network, inputs[rows], FULL_MASK, image_count),
        "static": lambda rows: static.compute_logits(inputs[rows], images[rows]),
        "router": lambda rows: router.compute_logits(inputs[rows], images[rows]),
        "shuffled": lambda rows: per_image_network.compute_logits(inputs[rows], shuffled_masks[rows]),
    }


def time_inference_passes(
    methods: dict[str, Method], batches: list[slice], passes: int, *, rotation: int, device: torch.device
) -> dict[str, list[float]]:
    """Run each of `methods` over all `batches` `passes` times, and return the seconds by method and pass.

    The order of the methods rotates by one with each pass. In the first pass it is rotated by `rotation`.
    """
    for method in methods.values():
        for _ in range(WARM_UPS):
            method(batches[0])
    names = list(methods)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for pass_index in range(rotation, rotation + passes):
        for name in names[pass_index % len(names) :] + names[: pass_index % len(names)]:
            start = _read_synchronised_clock(device)
            for rows in batches:
                methods[name](rows)
            seconds[name].append(_read_synchronised_clock(device) - start)
    return seconds


def _read_synchronised_clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
