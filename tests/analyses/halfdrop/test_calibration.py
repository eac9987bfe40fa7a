import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyses.halfdrop.calibration import (
    bin_by_confidence,
    compute_brier_score,
    compute_log_probabilities,
    compute_mean_cross_entropy,
    fit_temperature,
)
from analyses.halfdrop.scaling import CalibrationMetrics, build_temperature_policy
from tests.analyses.halfdrop.samples import compute_reference_ece


def test_brier_and_ece_match_the_published_example():
    p, labels = np.array([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]]), np.array([0, 0, 2])
    assert compute_brier_score(p, labels) == pytest.approx(0.7133333, abs=1e-7)
    assert bin_by_confidence(p, labels).ece == pytest.approx(0.5666667, abs=1e-7)


@pytest.mark.parametrize("k", range(2, 16))
def test_a_confidence_on_an_edge_falls_in_the_bin_below(k):
    confidence = np.array([k / 15, np.nextafter((k - 1) / 15, 1)])
    p = np.column_stack([confidence, *[(1 - confidence) / 19] * 19])
    assert bin_by_confidence(p, np.array([0, 1])).images.tolist() == [
        2 * (bin_number == k) for bin_number in range(1, 16)
    ]


def test_errors_cancel_within_a_bin_and_not_between_bins():
    p = np.array([[0.75, 0.25], [0.8, 0.2], [0.9, 0.1]])
    by_hand = 2 / 3 * abs(0.5 - 0.775) + 1 / 3 * abs(1 - 0.9)
    assert bin_by_confidence(p, np.array([0, 1, 0])).ece == pytest.approx(by_hand)


def test_the_temperature_makes_the_confidence_equal_the_accuracy():
    # Three of four are correct, so the scaled logit margin 4 / T must be log 3.
    spec = build_temperature_policy(np.tile(np.float32([4, 0]), (4, 1)), np.array([0, 0, 0, 1]))
    assert spec == {
        "temperature": pytest.approx(4 / math.log(3)),
        "bound": None,
        "validation_ce": pytest.approx(math.log(1 + math.exp(-4)) + 1),
        "validation_ce_scaled": pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25)),
    }


@pytest.mark.parametrize(
    ("margin", "labels", "temperature", "bound"),
    [
        (1, [0, 0], 0.05, "lower"),
        (500, [0, 0], 0.05, "lower"),
        (1, [1, 1], 20, "upper"),
        (1e30, [0, 0, 1], 20, "upper"),
        (0, [0, 1], 1, None),
    ],
)
def test_a_fit_that_reaches_a_bound_reports_the_bound(margin, labels, temperature, bound):
    spec = build_temperature_policy(np.tile(np.float32([margin, 0]), (len(labels), 1)), np.array(labels))
    assert (spec["temperature"], spec["bound"]) == (temperature, bound)


def test_a_mistake_whose_probability_rounds_to_zero_has_a_finite_loss():
    assert (
        compute_mean_cross_entropy(compute_log_probabilities(np.float32([[100, 0]]), 0.05), np.array([1]))
        == 2000
    )


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.integers(1, 40), st.floats(0.01, 8), st.floats(0, 3))
def test_the_fit_and_the_measures_match_reference_implementations(seed, n, scale, skill):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 4, n)
    truth = np.eye(4)[labels]
    logits = scale * (rng.normal(size=(n, 4)) + skill * truth)

    def compute_reference_ce(t):
        return np.mean(np.logaddexp.reduce(logits / t, axis=1) - (logits * truth).sum(1) / t)

    temperature = fit_temperature(logits, labels)
    assert 0.05 <= temperature <= 20
    assert (
        compute_reference_ce(temperature)
        <= min(map(compute_reference_ce, np.geomspace(0.05, 20, 200))) + 1e-10
    )
    powers = np.exp((logits - logits.max(1, keepdims=True)) / temperature)
    p, metrics = (
        powers / powers.sum(1, keepdims=True),
        CalibrationMetrics.from_logits(logits, labels, temperature),
    )
    assert metrics.ce == pytest.approx(compute_reference_ce(temperature))
    assert metrics.brier == pytest.approx(np.mean((p**2).sum(1) - 2 * (p * truth).sum(1) + 1))
    assert metrics.bins.ece == pytest.approx(compute_reference_ece(p, labels))
    assert metrics.bins.correct.sum() == (logits.argmax(1) == labels).sum()
