import numpy as np
import pytest

from analyses.layerdrop.resilience import (
    Cell,
    CorrectImages,
    Strata,
    assign_margin_bins,
    build_strata,
    compute_digit_variance,
    compute_margin_edges,
    compute_raw_contrast,
    compute_standardised_resilience,
    contrast_first_with_rest,
    run_permutation_test,
    summarize_digit,
    summarize_digit_by_bin,
)
from analyses.layerdrop.values import Undefined
from tests.analyses.layerdrop.sweeps import make_sweep

SHUFFLES = {"rounds": 200, "seed": 20260913}


def make_images(*groups):
    """Return images from groups of (count, digit, margin, resilience)."""
    counts, *columns = zip(*groups, strict=True)
    return CorrectImages(*(np.repeat(column, counts) for column in columns))


def test_only_images_that_the_full_network_gets_right_count():
    correct = np.ones((16, 2))
    correct[15, 0], correct[[3, 5], 1] = 0, 0
    actual = CorrectImages.from_sweep(make_sweep(correct, labels=[0, 1]), np.array([[0.0, 1, 0], [2, 7, 4]]))
    assert (actual.labels.tolist(), actual.margins.tolist(), actual.resilience.tolist()) == (
        [1],
        [3],
        [4 / 6],
    )


def test_edges_are_interpolated_deciles_with_duplicates_merged():
    assert compute_margin_edges(make_images((1, 0, 0.0, 1), (1, 0, 10.0, 1)), 10) == pytest.approx(
        range(1, 10)
    )
    assert compute_margin_edges(make_images((50, 0, 2.0, 1)), 10) == [2.0]


def test_a_margin_on_an_edge_goes_to_the_upper_bin():
    assert assign_margin_bins(
        make_images((1, 0, 0.9, 1), (1, 0, 1.0, 1), (1, 0, 2.0, 1)), [1.0, 2.0]
    ).tolist() == [0, 1, 2]


def test_support_needs_each_compared_digit_and_weights_count_all_digits():
    calibration = make_images(
        *[(20, digit, margin, 1) for digit in (1, 4, 9) for margin in (0.5, 2.5)],
        (120, 7, 2.5, 1),
        *[(count, digit, 1.5, 1) for count, digit in ((99, 1), (99, 4), (19, 9))],
    )
    strata = build_strata(calibration, [1.0, 2.0], [1, 4, 9], 20)
    assert (strata.support, strata.weights) == ([0, 2], [0.25, 0.75])


def test_adjustment_removes_a_difference_that_margins_explain():
    test = make_images(
        *[(1, 1, 0.5, 0.5), (9, 1, 1.5, 1.0), (5, 1, 2.5, 1.0)],
        *[group for digit in (4, 9) for group in ((9, digit, 0.5, 0.5), (1, digit, 1.5, 1.0))],
    )
    actual = run_permutation_test(
        test, Strata([1, 4, 9], [1.0, 2.0], [0, 1], [0.3, 0.7]), contrast_first_with_rest, **SHUFFLES
    )
    assert compute_raw_contrast(test, [1, 4, 9]) == pytest.approx(14.5 / 15 - 0.55)
    assert (actual.adjusted, actual.p, actual.coverage) == (pytest.approx(0), 1, 30 / 35)


def test_the_variance_is_that_of_the_population_of_digits():
    test = make_images((6, 0, 1.0, 0.0), (6, 1, 1.0, 0.5), (6, 2, 1.0, 1.0))
    actual = run_permutation_test(test, Strata([0, 1, 2], [], [0], [1.0]), compute_digit_variance, **SHUFFLES)
    assert (actual.adjusted, actual.p) == (pytest.approx(1 / 6), 1 / 201)


@pytest.mark.parametrize("seed", range(3))
def test_the_permutation_test_matches_a_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    test = CorrectImages(rng.choice([1, 4, 7, 9], 150), rng.uniform(0, 3, 150), rng.integers(7, size=150) / 6)
    bins, weights = test.margins.astype(int), {0: 0.4, 2: 0.6}

    def compute_contrast(labels):
        r = {
            d: sum(w * test.resilience[(labels == d) & (bins == b)].mean() for b, w in weights.items())
            for d in (1, 4, 9)
        }
        return r[1] - (r[4] + r[9]) / 2

    shuffler, reached = np.random.default_rng(20260913), 0
    for _ in range(200):
        labels = test.labels.copy()
        for b in weights:
            rows = np.flatnonzero((bins == b) & (test.labels != 7))
            labels[rows] = shuffler.permutation(labels[rows])
        reached += compute_contrast(labels) >= compute_contrast(test.labels) - 1e-15

    actual = run_permutation_test(
        test, Strata([1, 4, 9], [1.0, 2.0], [0, 2], [0.4, 0.6]), contrast_first_with_rest, **SHUFFLES
    )
    assert (actual.adjusted, actual.p) == (pytest.approx(compute_contrast(test.labels)), (1 + reached) / 201)


def test_empty_support_and_an_empty_cell_are_undefined_with_their_reasons():
    test = make_images((3, 1, 0.5, 1.0), (3, 4, 0.5, 1.0))
    unsupported = run_permutation_test(
        test, build_strata(test, [], [1, 4, 9], 1), contrast_first_with_rest, **SHUFFLES
    )
    assert "no margin bin" in unsupported.adjusted.reason
    assert unsupported.coverage == 0
    empty = run_permutation_test(
        test, Strata([1, 4, 9], [], [0], [1.0]), contrast_first_with_rest, **SHUFFLES
    )
    assert empty.adjusted == empty.p == Undefined("margin bin 0 has no correct image of digit 9")
    assert compute_raw_contrast(test, [1, 4, 9]) == Undefined("no correct image of digit 9")


def test_any_digit_is_standardised_by_the_weights_of_the_supported_bins():
    test = make_images(
        (1, 7, 0.5, 0.0), (3, 7, 0.5, 1.0), (4, 7, 1.5, 0.0), (2, 7, 2.5, 0.5), (5, 3, 0.5, 1.0)
    )
    strata = Strata([1, 4, 9], [1.0, 2.0], [0, 2], [0.2, 0.8])
    assert summarize_digit_by_bin(test, strata.edges, 7) == [Cell(4, 0.75), Cell(4, 0), Cell(2, 0.5)]
    assert summarize_digit(test, 7) == Cell(10, 0.4)
    assert compute_standardised_resilience(test, strata, 7) == pytest.approx(0.2 * 0.75 + 0.8 * 0.5)
    assert [strata.get_weight(index) for index in range(3)] == [0.2, 0, 0.8]

    assert compute_standardised_resilience(test, strata, 3) == Undefined(
        "margin bin 2 has no correct image of digit 3"
    )
    assert summarize_digit(test, 5) == Cell(0, Undefined("no correct image of digit 5"))
    assert "no margin bin" in compute_standardised_resilience(test, Strata([1, 4], [], [], []), 7).reason
