"""Factories for runs of every recipe, and assertions that two engines agree."""

import torch

from runners.depth.engines.interface import Epoch, Examples, Run, UnitDropout
from runners.depth.engines.reference import ReferenceEngine
from runners.depth.model import convert_mask_to_gains, initialise_network

UNALIGNED_WIDTHS = (19, 70, 33, 33, 17, 3, 5)
# Each recipe's (residual, unit dropout, gain of each kept branch).
RECIPES = {
    "plain": (False, 0, (1, 1, 1, 1)),
    "residual": (True, 0, (1, 1, 1, 1)),
    "unit_dropout": (True, 0.2, (1, 1, 1, 1)),
    "sd_constant": (True, 0, (1 / 0.9, 1 / 0.8, 1 / 0.7, 1 / 0.6)),
    "sd_decreasing": (True, 0, (1 / 0.8, 1 / 0.6, 1 / 0.4, 1 / 0.2)),
    "plain_scaled": (False, 0.5, (2, 1, 2, 1)),  # no study trains this, but the interface allows it
}


def make_examples(widths=UNALIGNED_WIDTHS, device="cpu", n=200):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(n, widths[0], generator=generator)
    return Examples(inputs.to(device), torch.randint(widths[-1], (n,), generator=generator).to(device))


def make_run(recipe, widths=UNALIGNED_WIDTHS, device="cpu", seed=1, rate=0.02):
    residual, probability, _ = RECIPES[recipe]
    dropout = UnitDropout(probability, torch.Generator(device).manual_seed(seed)) if probability else None
    return Run(initialise_network(widths, seed, residual=residual), rate, dropout)


def make_epoch(recipe, masks, batch=13, seed=1, n=200):
    order = torch.randint(n, (len(masks), batch), generator=torch.Generator().manual_seed(seed))
    return Epoch(
        order,
        torch.tensor([convert_mask_to_gains(mask) for mask in masks]) * torch.tensor(RECIPES[recipe][2]),
    )


def copy_run_state(engine, index):
    """Return CPU copies of a run's weights, momentum and last gradient."""
    parts = engine.get_network(index).layers, engine.get_momentum(index), engine.compute_gradient(index)
    return [[layer and [tensor.cpu().clone() for tensor in layer] for layer in part] for part in parts]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_matches_autograd(factory, recipes, schedule, widths=UNALIGNED_WIDTHS, device="cpu", batch=13):
    """Compare an engine with `ReferenceEngine`. `schedule[epoch][run]` lists the mask of each step."""
    engine, reference = (
        build(
            [make_run(recipe, widths, device, seed) for seed, recipe in enumerate(recipes)],
            make_examples(widths, device),
        )
        for build in (factory, ReferenceEngine)
    )
    assert engine.compute_gradient(0) == (None,) * 6
    for seed, masks in enumerate(schedule):
        epochs = [
            make_epoch(recipe, run_masks, batch, seed)
            for recipe, run_masks in zip(recipes, masks, strict=True)
        ]
        torch.testing.assert_close(
            engine.train_epoch(epochs), reference.train_epoch(epochs), rtol=1e-4, atol=1e-6
        )
        for index in range(len(recipes)):
            assert engine.get_network(index).residual == reference.get_network(index).residual
            torch.testing.assert_close(
                copy_run_state(engine, index), copy_run_state(reference, index), rtol=1e-4, atol=2e-6
            )
