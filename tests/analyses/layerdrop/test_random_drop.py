from dataclasses import astuple
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analyses.layerdrop.random_drop import LAYERS, MaskTotals, compute_mask_probabilities, expected_scores
from analyses.layerdrop.values import Undefined

rng = np.random.default_rng(0)
ROWS = [{"mask": mask, "coverage": 0.0, "accuracy": None, "ce": None, "macs": 0} for mask in range(32)] + [
    {"mask": mask, "coverage": 1.0, "accuracy": rng.uniform(), "ce": rng.exponential(), "macs": 10 * mask}
    for mask in range(32, 64)
]
TOTALS = MaskTotals.from_rows(reversed(ROWS))


@given(st.sets(st.sampled_from(LAYERS), max_size=6), st.integers(0, 3))
def test_the_expectation_matches_an_enumeration_of_all_draws(eligible, dropping_faces):
    bits = [LAYERS.index(layer) for layer in eligible]
    drawn = [
        ROWS[63 - sum(1 << bit for bit, face in zip(bits, roll, strict=True) if face < dropping_faces)]
        for roll in product(range(4), repeat=len(bits))
    ]
    answered = [row for row in drawn if row["coverage"]]
    expected = (
        len(answered) / len(drawn),
        sum(row["accuracy"] for row in answered) / len(drawn),
        np.mean([row["accuracy"] for row in answered]),
        np.mean([row["ce"] for row in answered]),
        np.mean([row["macs"] for row in drawn]),
    )
    assert astuple(expected_scores(TOTALS, eligible, dropping_faces / 4)) == pytest.approx(expected)


def test_always_dropping_the_head_covers_nothing_and_has_no_accuracy():
    scores = expected_scores(TOTALS, ["head"], 1)
    assert (scores.coverage, scores.correct_rate, scores.macs) == (0, 0, 0)
    assert scores.accuracy == scores.ce == Undefined("the network always abstains")


@pytest.mark.parametrize(
    ("eligible", "probability", "message"),
    [(["branch5"], 0.5, "no layer 'branch5'"), (["stem"], 50, "between 0 and 1")],
)
def test_a_bad_layer_or_probability_is_named(eligible, probability, message):
    with pytest.raises(ValueError, match=message):
        compute_mask_probabilities(eligible, probability)


def test_rows_of_several_states_are_refused():
    with pytest.raises(ValueError, match="got 128 rows"):
        MaskTotals.from_rows(ROWS + ROWS)
