"""Tests that every engine must pass. A subclass supplies the fixtures `factory` and `device`."""

import math

import pytest

from runners.depth.engines.reference import ReferenceEngine
from runners.depth.engines.verification import DISTANCE_TOLERANCE, NORM_TOLERANCE
from tests.runners.depth.engines.cases import (
    RECIPES,
    assert_matches_autograd,
    assert_same_bits,
    copy_run_state,
    make_epoch,
    make_examples,
    make_run,
)


class EngineContract:
    @pytest.mark.parametrize("recipe", RECIPES)
    def test_every_gate_pattern_matches_autograd(self, factory, device, recipe):
        assert_matches_autograd(factory, [recipe], [[range(15, 7, -1)], [range(8)]], device=device)

    @pytest.mark.parametrize(
        ("widths", "batch"),
        [((1, 1, 1, 1, 1, 1, 2), 1), ((130, 97, 65, 64, 32, 31, 70), 64), ((8, 9, 8, 7, 7, 7, 3), 100)],
    )
    def test_unaligned_and_extreme_sizes_match_autograd(self, factory, device, widths, batch):
        schedule = [[[15, 6], [15, 9]]]
        assert_matches_autograd(factory, ["plain", "unit_dropout"], schedule, widths, device, batch)

    def test_a_skipped_branch_keeps_its_weights_and_momentum(self, factory, device):
        engine = factory([make_run("sd_constant", device=device)], make_examples(device=device))
        engine.train_epoch([make_epoch("sd_constant", [15])])
        before = copy_run_state(engine, 0)
        engine.train_epoch([make_epoch("sd_constant", [0b1010, 0b1010])])
        weights, momentum, gradient = copy_run_state(engine, 0)
        for skipped in (1, 3):
            assert_same_bits([weights[skipped], momentum[skipped]], [before[0][skipped], before[1][skipped]])
            assert momentum[skipped][0].any()
        assert [layer is None for layer in gradient] == [False, True, False, True, False, False]

    def test_a_run_is_bit_identical_in_any_cohort_even_with_diverging_runs(self, factory, device):
        run_epoch, other_epoch = make_epoch("unit_dropout", [15, 5]), make_epoch("plain", [15, 15], seed=2)
        single = factory([make_run("unit_dropout", device=device)], make_examples(device=device))
        runs = [make_run("residual", rate=1e30), make_run("plain"), make_run("unit_dropout", device=device)]
        group = factory(runs, make_examples(device=device))

        losses = group.train_epoch([other_epoch, other_epoch, run_epoch])
        assert [math.isfinite(loss) for loss in losses] == [False, True, True]
        assert losses[2:] == single.train_epoch([run_epoch])
        losses = group.train_epoch([None, None, run_epoch])
        assert math.isnan(losses[0])
        assert losses[2:] == single.train_epoch([run_epoch])
        assert_same_bits(copy_run_state(group, 2), copy_run_state(single, 0))

    def test_epochs_may_change_shape_between_calls(self, factory, device):
        engines = [
            build([make_run("residual")], make_examples(device=device))
            for build in (factory, ReferenceEngine)
        ]
        for masks, batch in [([15], 20), ([15, 15], 5)]:
            actual, expected = (
                engine.train_epoch([make_epoch("residual", masks, batch)]) for engine in engines
            )
            assert actual == pytest.approx(expected, rel=1e-4)

    def test_the_starting_network_is_left_unchanged(self, factory, device):
        start = make_run("residual")
        factory([start], make_examples(device=device)).train_epoch([make_epoch("residual", [15])])
        assert_same_bits(start.network.layers, make_run("residual").network.layers)

    def test_gains_may_change_between_epochs(self, factory, device):
        engines = [
            build([make_run("residual")], make_examples(device=device))
            for build in (factory, ReferenceEngine)
        ]
        for recipe in ("sd_decreasing", "sd_constant"):
            actual, expected = (engine.train_epoch([make_epoch(recipe, [15, 15])]) for engine in engines)
            assert actual == pytest.approx(expected, rel=1e-4)


def assert_tf32_approximates_autograd(factory, device):
    """TF32 can flip a ReLU, so this compares whole updates, not single weights."""
    widths, recipes = (784, 500, 400, 300, 200, 100, 10), ["plain", "unit_dropout", "sd_constant"]
    epochs = [make_epoch(recipe, [15, 15, 15, 5, 5, 5], batch=64) for recipe in recipes]
    engine, reference = (
        build([make_run(recipe, widths, device) for recipe in recipes], make_examples(widths, device))
        for build in (factory, ReferenceEngine)
    )
    assert engine.train_epoch(epochs) == pytest.approx(reference.train_epoch(epochs), rel=1e-2)
    start = make_run("plain", widths).network.copy(device)
    for index in range(len(recipes)):
        layers = zip(
            start.layers, engine.get_network(index).layers, reference.get_network(index).layers, strict=True
        )
        for (initial, _), (actual, _), (expected, _) in layers:
            length = (expected - initial).norm()
            assert (actual - expected).norm() < DISTANCE_TOLERANCE * length
            assert abs((actual - initial).norm() - length) < NORM_TOLERANCE * length
