import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from analyses.layerdrop import interactions as h4
from analyses.layerdrop.counterexamples import (
    build_published_counterexamples,
    build_unpublished_counterexamples,
)
from analyses.layerdrop.values import Undefined

B1, B2, B3, B4 = (np.arange(16) >> bit & 1 for bit in range(4))
functions = arrays(np.float64, (16, 2), elements=st.floats(-100, 100))


def get_nonzero_terms(coefficients):
    return {subset: value for subset, value in enumerate(coefficients.tolist()) if value}


@given(functions)
def test_both_transforms_invert(values):
    assert h4.invert_walsh_transform(h4.apply_walsh_transform(values)) == pytest.approx(values, abs=1e-11)
    assert h4.invert_moebius_transform(h4.apply_moebius_transform(values)) == pytest.approx(values, abs=1e-11)


@given(functions)
def test_the_energies_add_up_to_the_mean_square(values):
    assert h4.compute_degree_energies(h4.apply_walsh_transform(values[:, None])).sum() == pytest.approx(
        np.mean(values**2)
    )


def test_walsh_recovers_a_polynomial_in_signs():
    values = 7.0 + 2 * (2 * B1 - 1) - 3 * (2 * B2 - 1) * (2 * B3 - 1) * (2 * B4 - 1)
    assert get_nonzero_terms(h4.apply_walsh_transform(values)) == {0: 7, 1: 2, 14: -3}


def test_moebius_recovers_a_polynomial_in_bits():
    assert get_nonzero_terms(h4.apply_moebius_transform(5.0 - B3 + 4 * B1 * B2)) == {0: 5, 4: -1, 3: 4}


def test_the_fraction_is_a_mean_over_images_and_ignores_a_shift_of_all_logits():
    additive, pair, unchanged = 100.0 * B1, 1.0 * B1 * B2, np.zeros(16)
    first_class = np.stack([additive, pair, unchanged], axis=1)
    logits = np.stack([first_class, np.zeros((16, 3))], axis=-1) + (B3 * B4)[:, None, None]
    energy = h4.compute_degree_energies(h4.apply_walsh_transform(h4.compute_logit_changes(logits)))
    # B1 B2 = (1 + s1 + s2 + s1 s2) / 4, so one of its three varying terms has degree two.
    assert h4.compute_higher_order_shares(energy) == pytest.approx([0, 1 / 3, np.nan], nan_ok=True)
    assert h4.average_higher_order_share(energy) == pytest.approx((0 + 1 / 3) / 2)
    assert isinstance(h4.average_higher_order_share(energy[:, 2:]), Undefined)


def test_double_deletion_finds_the_interacting_pair():
    loss = 3.0 * B2 * B4 + B1
    assert (h4.compute_deletion_interaction(loss, 2, 4), h4.compute_deletion_interaction(loss, 1, 2)) == (
        3,
        0,
    )


def test_a_multilinear_network_interpolates_exactly_but_not_to_degree_one():
    def compute_logits(gains):
        first = 2 * gains[:, 0] + 8 * gains[:, 1] * gains[:, 3]
        return np.stack([first, np.zeros(len(gains))], axis=-1)[:, None]

    points = np.array([[0.25, 0.5, 1, 0.75]])
    actual = h4.measure_interpolation_errors(
        compute_logits(np.stack([B1, B2, B3, B4], axis=1)), points, compute_logits(points)
    )
    # Degree one misses 8 x 0.5 x 0.75 = 3, which centring shares between two classes.
    assert (actual.multilinear_error, actual.degree_one_error) == pytest.approx((0, 1.5))


def test_a_linear_branch_has_an_unbiased_mixture_whose_excess_is_all_jensen_gap():
    logits = {"boosted": np.array([[4.0, 0]]), "skipped": np.array([[0.0, 0]]), "full": np.array([[1.0, 0]])}
    actual = h4.compare_stochastic_depth_to_full(0.25, **logits, labels=np.array([0]))
    gap = 0.25 * math.log1p(math.exp(-4)) + 0.75 * math.log(2) - math.log1p(math.exp(-1))
    assert (actual.bias, actual.excess_ce, actual.jensen_gap) == pytest.approx((0, gap, gap))


def test_the_counterexamples_give_the_published_figures():
    published = {
        "re_encoding": [1, 0.5],
        "low_degree": [0, 20, 0, 200],
        "loss_interaction": [0, 0.867562],
        "euler_stability": [3325.26, math.exp(10), 9.31323, 1],
        "coarser_integration": [1, 0.5, 1],
    }
    actual = {
        example.name: list(example.quantities.values()) for example in build_published_counterexamples()
    }
    assert actual == {name: pytest.approx(values, rel=2e-6) for name, values in published.items()}


def test_the_further_counterexamples_give_what_their_constructions_do_by_hand():
    assert {example.name: example.quantities for example in build_unpublished_counterexamples()} == {
        "inverse_survival": {"mean_output": 0.5, "output_at_gain_1": 0},
        "small_angle": {"angle": 0, "relative_increment": 9},
    }
