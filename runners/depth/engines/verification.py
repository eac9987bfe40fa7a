"""The self-test of a training engine: train a tiny network briefly, and compare with `ReferenceEngine`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from runners.depth.engines.interface import Engine, EngineFactory, Epoch, Examples, Run, UnitDropout
from runners.depth.engines.reference import ReferenceEngine
from runners.depth.model import LAYER_NAMES, Layer, convert_mask_to_gains, initialise_network
from sealbook import CheckError

WIDTHS = (70, 100, 90, 70, 50, 40, 10)  # wide enough for several tiles, and no multiple of the tile size
EXAMPLES = 256
# One mask for each step. The repeat tests replaying a graph, and the skips test that a skipped branch keeps
# its momentum.
MASKS = (15, 5, 10, 15)
# Each run's residual flag, unit dropout and gain on a kept branch.
RECIPES = ((False, 0.0, 1.0), (True, 0.2, 1.0), (True, 0.0, 1.25))
RATE = 0.05

# TF32 keeps ten mantissa bits, which flips a few ReLUs. That changes an update's direction, but hardly its
# norm. Each tolerance is over twice the largest gap seen under emulated TF32.
LOSS_TOLERANCE = 0.002
NORM_TOLERANCE = 0.04
DISTANCE_TOLERANCE = 0.25


def verify_engine(factory: EngineFactory, batch: int, device: torch.device) -> None:
    """Check that a training engine (SGD implementation) agrees with plain autograd on tiny networks.

    Args:
        factory: Builds the engine to check.
        batch: The training batch size.

    Raises:
        CheckError: A loss or a weight update differs by more than TF32 rounding explains.
    """
    for description, relative_error, tolerance in measure_engine_errors(factory, batch, device):
        if not relative_error <= tolerance:
            raise CheckError(
                f"{description} is off by {relative_error:.1%}, where TF32 explains {tolerance:.1%}"
            )


def measure_engine_errors(
    factory: EngineFactory, batch: int, device: torch.device
) -> Iterator[tuple[str, float, float]]:
    """Train tiny networks with an SGD implementation and with plain autograd, and yield the differences.

    Args:
        factory: Builds the implementation (engine) to test.
        batch: The training batch size.

    Yields:
        For each loss and weight update: a description, the relative error, and the tolerance for that error.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(EXAMPLES, WIDTHS[0], generator=generator)
    examples = Examples(inputs.to(device), inputs[:, : WIDTHS[-1]].argmax(1).to(device))
    gates = torch.tensor([convert_mask_to_gains(mask) for mask in MASKS])
    epochs = [
        Epoch(torch.randint(EXAMPLES, (len(MASKS), batch), generator=generator), gain * gates)
        for *_, gain in RECIPES
    ]
    engine, reference = (build(_create_test_runs(device), examples) for build in (factory, ReferenceEngine))
    losses = zip(engine.train_epoch(epochs), reference.train_epoch(epochs), strict=True)
    for index, (run, (loss, expected)) in enumerate(zip(_create_test_runs(device), losses, strict=True)):
        yield "the loss", abs(loss / expected - 1), LOSS_TOLERANCE
        updates = zip(
            LAYER_NAMES,
            _compute_weight_updates(engine, index, run),
            _compute_weight_updates(reference, index, run),
            strict=True,
        )
        for name, engine_update, reference_update in updates:
            for part, actual_tensor, expected_tensor in zip(
                Layer._fields, engine_update, reference_update, strict=True
            ):
                description = f"the update of {name}.{part}"
                yield (
                    f"the length of {description}",
                    abs(_compute_norm_ratio(actual_tensor, expected_tensor) - 1),
                    NORM_TOLERANCE,
                )
                yield (
                    description,
                    _compute_norm_ratio(actual_tensor - expected_tensor, expected_tensor),
                    DISTANCE_TOLERANCE,
                )


def _create_test_runs(device: torch.device) -> list[Run]:
    return [
        Run(
            initialise_network(WIDTHS, seed, residual=residual),
            RATE,
            UnitDropout(dropout, torch.Generator(device).manual_seed(seed)) if dropout else None,
        )
        for seed, (residual, dropout, _) in enumerate(RECIPES)
    ]


def _compute_weight_updates(engine: Engine, index: int, run: Run) -> list[Layer]:
    layers = zip(engine.get_network(index).copy("cpu").layers, run.network.layers, strict=True)
    return [
        Layer(current.weight - initial.weight, current.bias - initial.bias) for current, initial in layers
    ]


def _compute_norm_ratio(numerator: Tensor, denominator: Tensor) -> float:
    return float(numerator.norm() / denominator.norm())
