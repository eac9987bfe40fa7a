import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analyses.earlyexit.certified import rank_by_risk
from analyses.earlyexit.choice import (
    Limits,
    build_candidate_table,
    select_best_abstention_candidate,
    select_best_gate,
    select_candidates,
)
from analyses.earlyexit.findings import compute_time_saving_by_repetition
from analyses.earlyexit.measures import Measures, compute_measures, count_risk_errors
from analyses.earlyexit.sweeps import Sweep
from registry import InputError

LABELS = np.repeat([0, 1], 64)


def measure_predictions(prediction, depth=24, full=LABELS):
    return compute_measures(LABELS, prediction, np.full(128, depth), full, 24)


def flip_labels(*rows):
    prediction = LABELS.copy()
    prediction[list(rows)] ^= 1
    return prediction


def make_partial_predictions(count, wrong=0):
    return np.where(np.arange(128) < count, flip_labels(*range(wrong)), -1)


def test_measures_match_a_hand_count():
    labels, full, prediction, depth = np.array(
        [
            (1, 1, 0, 6),
            (1, 0, 0, 6),
            (0, 0, 1, 12),
            (0, 1, 0, 12),
            (1, 1, -1, 24),
            (0, 0, -1, 24),
            (1, 1, 1, 6),
            (0, 0, 0, 6),
        ]
    ).T
    assert compute_measures(labels, prediction, depth, full, 24) == Measures(
        n=8,
        answered=6,
        correct=3,
        missed_toxic=2,
        false_blocks=1,
        added_errors=2,
        corrected_errors=1,
        additional_missed_toxic=1,
        reviewed=2,
        reviewed_toxic=1,
        coverage=0.75,
        covered_accuracy=0.5,
        mean_depth=12,
        projected_skipped=0.5,
    )


def test_the_published_exit_counts_give_the_published_projection():
    depth, zeros = np.repeat([6, 12, 18, 24], [32, 11, 17, 40]), np.zeros(100)
    assert compute_measures(zeros, zeros, depth, zeros, 24).projected_skipped == pytest.approx(0.3375)


@given(st.integers(0, 40), st.sampled_from([(0, 1), (127,)]))
def test_corrections_never_offset_added_errors(corrections, added):
    """Two false blocks are one too many, and so is one missed toxic message."""
    full = flip_labels(*range(70, 70 + corrections))
    early = measure_predictions(flip_labels(*added), 6, full)
    assert early.corrected_errors == corrections
    assert select_best_gate([early, measure_predictions(full, 24, full)], Limits()) == 1


def test_gates_are_ranked_by_depth_then_added_errors_then_order():
    deep, flawed, clean = (
        measure_predictions(LABELS, 18),
        measure_predictions(flip_labels(0), 12),
        measure_predictions(LABELS, 12),
    )
    assert select_best_gate([deep, flawed], Limits()) == 1
    assert select_best_gate([deep, flawed, clean, clean], Limits()) == 2


def test_review_takes_the_widest_eligible_coverage_and_the_lowest_threshold():
    too_many_errors, at_limit, narrower = (
        make_partial_predictions(100, 6),
        make_partial_predictions(100, 5),
        make_partial_predictions(26),
    )
    assert (
        select_best_abstention_candidate(
            [measure_predictions(p) for p in (too_many_errors, at_limit, at_limit, narrower)], Limits()
        )
        == 1
    )
    assert (
        select_best_abstention_candidate([measure_predictions(make_partial_predictions(26))], Limits()) == 0
    )
    assert (
        select_best_abstention_candidate([measure_predictions(make_partial_predictions(25))], Limits())
        is None
    )


def test_with_no_eligible_threshold_everything_goes_to_review():
    policies = [{"rule": "full", "parameters": {}}]
    policies += [{"rule": "review", "parameters": {"confidence": t}} for t in (0.5, 0.9, 1.01)]
    predictions = np.array(
        [
            flip_labels(*range(20)),
            make_partial_predictions(128, 20),
            make_partial_predictions(10),
            make_partial_predictions(0),
        ]
    )
    sweep = Sweep(np.arange(128), LABELS, [12, 24], policies, predictions, np.full((4, 128), 24), 109)
    index, promise = select_candidates(sweep, Limits())["review"]
    assert (index, promise) == (3, {"tolerance": 0.05, "fallback": True})
    measures = sweep.measure_candidates()[index]
    assert (measures.covered_accuracy, measures.reviewed, measures.reviewed_toxic) == (None, 128, 64)
    assert count_risk_errors("review", measures) == (0, 0)
    table = build_candidate_table(sweep, Limits(), [index])
    assert table["eligible"].tolist() == [True, False, False, False]
    assert table["chosen"].tolist() == [False, False, False, True]


def test_the_risk_counts_depend_on_the_rule():
    assert count_risk_errors("review", measure_predictions(make_partial_predictions(64, 8))) == (8, 64)
    assert count_risk_errors(
        "learned", measure_predictions(flip_labels(0, 1, 2), full=flip_labels(2, 3, 4))
    ) == (2, 128)


def test_gates_are_ordered_along_the_frontier_and_never_exiting_is_no_candidate():
    never, safe, safe_but_deep = (
        measure_predictions(LABELS, 24),
        measure_predictions(LABELS, 18),
        measure_predictions(LABELS, 20),
    )
    risky, riskier, dominated = (
        measure_predictions(flip_labels(0), 12),
        measure_predictions(flip_labels(0, 1, 2), 6),
        measure_predictions(flip_labels(0, 1), 15),
    )
    assert rank_by_risk("learned", [riskier, never, safe_but_deep, dominated, safe, risky], 0.05) == [4, 5, 0]
    assert rank_by_risk("learned", [never], 0.05) == []


def test_review_starts_from_the_threshold_with_the_best_evidence_not_the_strictest():
    thresholds = [
        make_partial_predictions(128, 20),
        make_partial_predictions(100, 4),
        make_partial_predictions(70),
        make_partial_predictions(5),
        make_partial_predictions(0),
    ]
    assert rank_by_risk("review", [measure_predictions(p) for p in thresholds], 0.05) == [2, 1, 0]


def test_the_saving_is_a_ratio_of_sums_in_each_pass():
    calls = {
        "repeat": np.array([0, 0, 0, 0, 1, 1]),
        "path": np.array(["full", "early", "early", "full", "early", "full"]),
        "milliseconds": np.array([10, 10, 20, 90, 42056.6, 63563.8]),
    }
    assert compute_time_saving_by_repetition(calls) == pytest.approx({0: 0.7, 1: 0.3384}, abs=1e-4)


def test_a_limit_in_percent_is_rejected():
    with pytest.raises(InputError, match="min_covered_accuracy is 95"):
        Limits(min_covered_accuracy=95)
