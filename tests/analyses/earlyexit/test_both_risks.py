from analyses.earlyexit.certified import count_errors_by_risk, rank_by_both_risks
from tests.analyses.earlyexit.test_choice import LABELS, flip_labels, measure_predictions

ALPHAS = {"added_errors": 0.05, "additional_missed_toxic": 0.05}


def test_missed_messages_are_a_share_of_the_toxic_ones_and_new_only_if_full_depth_blocks_them():
    measures = measure_predictions(
        flip_labels(0, 1, 64, 65, 66), full=flip_labels(66)
    )  # rows from 64 on are toxic
    assert count_errors_by_risk(measures, LABELS) == {
        "added_errors": (4, 128),
        "additional_missed_toxic": (2, 64),
    }


def test_candidates_are_ranked_by_their_larger_p_and_then_by_the_smaller():
    # At 5%, 0 to 4 added errors of 128 have p = 0.001, 0.011, 0.042, 0.112 and 0.228.
    # 0 and 1 missed of 64 have 0.038 and 0.164.
    candidates = [
        measure_predictions(flip_labels(0, 1, 2, 3), 6),
        measure_predictions(flip_labels(64), 9),
        measure_predictions(flip_labels(0, 1, 2), 12),
        measure_predictions(flip_labels(0), 15),
        measure_predictions(flip_labels(), 18),
        measure_predictions(flip_labels(65), 13),  # dominated by the candidate with three added errors
        measure_predictions(flip_labels(), 24),  # saves nothing
    ]
    assert rank_by_both_risks("learned", candidates, LABELS, ALPHAS) == [4, 3, 2, 1, 0]
