from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analyses.layerdrop.damage import compute_ablation_metrics, select_examples_by_resilience
from analyses.layerdrop.masks import PANEL
from analyses.layerdrop.values import Undefined
from tests.analyses.layerdrop.sweeps import FULL_SIZE_MACS, make_random_sweep, make_sweep


def test_the_panel_and_its_cost_match_the_published_ones():
    assert PANEL == (3, 5, 6, 9, 10, 12)
    assert FULL_SIZE_MACS[list(PANEL)].mean() / FULL_SIZE_MACS[15] == pytest.approx(0.5821, abs=5e-5)


@given(st.integers(0, 1000), st.sets(st.integers(0, 15), min_size=1))
def test_damage_is_the_mean_over_every_pair_of_image_and_mask(seed, masks):
    sweep = make_random_sweep(seed)
    pairs = [
        (sweep.predictions[m, i], sweep.predictions[15, i], sweep.labels[i], sweep.ce[m, i], sweep.ce[15, i])
        for m in masks
        for i in range(40)
    ]
    expected = [
        [masked == label for masked, _, label, *_ in pairs],
        [ce for *_, ce, _ in pairs],
        [ce - full_ce for *_, ce, full_ce in pairs],
        [full == label != masked for masked, full, label, *_ in pairs],
        [masked == label != full for masked, full, label, *_ in pairs],
        [masked != label for masked, full, label, *_ in pairs if full == label],
        [masked == full for masked, full, *_ in pairs],
    ]
    assert astuple(compute_ablation_metrics(sweep, sorted(masks))) == pytest.approx(
        [np.mean(terms) for terms in expected]
    )


def test_a_deletion_that_helps_has_negative_excess_ce_and_no_conditional_harm():
    correct = np.ones((16, 2))
    correct[15] = 0
    actual = compute_ablation_metrics(make_sweep(correct), PANEL)
    assert (actual.excess_ce, actual.harm, actual.repair) == (pytest.approx(-2), 0, 1)
    assert isinstance(actual.harm_if_correct, Undefined)


def test_illustrations_are_the_first_two_correct_images_of_each_kind_and_digit():
    correct = np.ones((16, 7))
    correct[15, 0] = 0  # the full network is wrong, so never shown
    correct[list(PANEL), 2] = 0
    correct[[3, 5, 6], 4] = 0
    selected = select_examples_by_resilience(make_sweep(correct, labels=[7, 7, 7, 7, 7, 7, 1]))
    assert [astuple(illustration) for illustration in selected] == [
        (1, "resilient", 6, 1.0),
        (7, "resilient", 1, 1.0),
        (7, "resilient", 3, 1.0),
        (7, "mixed", 4, 0.5),
        (7, "fragile", 2, 0.0),
    ]
