import numpy as np
import pytest

from analyses.earlyexit.baselines import compute_accuracy_gap, count_outcomes
from analyses.pages.earlyexit_baselines import AccuracyGap, describe_accuracy_gaps


def test_the_counts_match_a_hand_count():
    actual = count_outcomes(np.array([1, 1, 1, 0, 0, 0]), np.array([0, 0, 1, 1, 0, 0]))
    assert actual == {"n": 6, "correct": 3, "missed_toxic": 2, "false_blocks": 1}


def test_the_gap_is_paired_and_a_review_is_not_correct():
    labels = np.ones(100, dtype=int)
    baseline, head = np.repeat([[1, 1, 0, 0], [1, -1, 1, 0]], [70, 12, 4, 14], axis=1)
    actual = compute_accuracy_gap(
        *({"labels": labels, "predictions": predictions} for predictions in (baseline, head))
    )
    by_t = 1.98422 * np.sqrt((16 - 100 * 0.08**2) / 99 / 100)
    bonett_price = 8 / 102 - 1.95996 * np.sqrt((18 / 102 - (8 / 102) ** 2) / 102)
    expected = {"gap": 0.08, "gap_low": bonett_price, "gap_high": 8 / 102 + (8 / 102 - bonett_price)}
    expected["gap_high"] = max(expected["gap_high"], 0.08 + by_t)
    assert actual == pytest.approx(expected, abs=1e-5)


def test_one_message_gives_a_gap_interval_from_minus_one_to_one():
    actual = compute_accuracy_gap(*({"labels": np.array([1]), "predictions": np.array([p])} for p in (1, 0)))
    assert actual == {"gap": 1, "gap_low": -1, "gap_high": 1}


@pytest.mark.parametrize(
    ("leads", "opening", "ending"),
    [
        ((9, 7), "TF-IDF wins on these 100 messages.", "an unlikely cause."),
        ((2, 3), "TF-IDF wins on these 100 messages.", "too few to show which is better."),
        ((9, 3), "TF-IDF wins on these 100 messages.", "only for A. The rest may be chance."),
        ((-1, 3), "TF-IDF wins against B on these 100 messages, but not", "which is better."),
        ((0, -9), "TF-IDF at best ties on these", "only for B. The rest may be chance."),
        ((-9, -7), "TF-IDF loses on these 100 messages.", "an unlikely cause."),
    ],
)
def test_the_verdict_says_who_wins_and_whether_that_may_be_chance(leads, opening, ending):
    text = describe_accuracy_gaps(
        "TF-IDF", 100, [AccuracyGap(n, x, x - 5, x + 5) for n, x in zip("AB", leads, strict=True)]
    )
    assert text.startswith(opening)
    assert text.endswith(ending)
    assert f"{leads[1]:+}.0 [{leads[1] - 5:+}.0, {leads[1] + 5:+}.0] against B" in text
