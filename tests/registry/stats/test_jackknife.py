import numpy as np
import pytest
from sklearn import config_context, metrics

from registry.stats import jackknife
from sealbook import compare
from tests.registry.stats import reference_statistics

SIZE = 120
METRICS = {
    "mean": lambda _, scores: scores.mean(),
    "rmse": metrics.root_mean_squared_error,
    "auc": metrics.roc_auc_score,
    "macro_f1": lambda true, predicted: metrics.f1_score(
        true, predicted, labels=np.unique(true), average="macro"
    ),
}
GROUPS = {
    "no groups": None,
    "7 groups": np.random.default_rng(1).integers(0, 7, SIZE),
    "over 50 groups": np.random.default_rng(2).integers(0, 90, SIZE),
}


def generate_labels_and_arms(statistic):
    """Return random labels, and the scores of two arms with two seeds each."""
    rng, shape = np.random.default_rng(0), (2, 2, SIZE)
    if statistic == "auc":
        labels = rng.integers(0, 2, SIZE)
        return labels, np.round(labels + rng.normal(size=SIZE) + rng.normal(size=shape))  # with many ties
    if statistic == "macro_f1":
        # The class 8 has one example, and 0, 4 and 9 are only ever predicted.
        labels = np.append(rng.choice([5, 1, 3], SIZE - 1), 8)
        return labels, np.where(rng.random(shape) < 0.6, labels, rng.choice([0, 1, 3, 4, 5, 8, 9], shape))
    labels = rng.normal(size=SIZE)
    return labels, labels + rng.normal(size=SIZE) + rng.normal(size=shape)


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
@pytest.mark.parametrize("statistic", METRICS)
def test_the_interval_is_that_of_scikit_learn_without_each_block_in_turn(statistic, groups):
    labels, arms = generate_labels_and_arms(statistic)
    blocks = np.arange(SIZE) if groups is None else groups
    if statistic != "mean":
        blocks = reference_statistics.assign_reference_blocks(blocks)
    with config_context(skip_parameter_validation=True):
        arm, versus = (
            reference_statistics.compute_reference_pseudo_values(METRICS[statistic], labels, scores, blocks)
            for scores in arms
        )
    options = {"statistic": statistic, "groups": groups, "label": None if statistic == "mean" else labels}
    assert reference_statistics.get_estimate_and_bounds(compare(arms[0], **options)) == pytest.approx(
        reference_statistics.compute_crossed_interval(arm)
    )
    assert reference_statistics.get_estimate_and_bounds(compare(*arms, **options)) == pytest.approx(
        reference_statistics.compute_crossed_interval(arm - versus)
    )


@pytest.mark.parametrize("decimals", [0, 1, 12])
def test_each_pseudo_value_of_auc_counts_a_tie_as_half(decimals):
    labels, blocks = np.arange(60) % 2, np.arange(60) // 5
    labels[:10] = [1] * 5 + [0] * 5  # two blocks hold one class each
    scores = np.round(labels + np.random.default_rng(0).normal(size=(1, 60)), decimals)
    expected = reference_statistics.compute_reference_pseudo_values(
        metrics.roc_auc_score, labels, scores, blocks
    )
    assert jackknife.compute_pseudo_values(
        jackknife.make_auc_statistic(blocks, labels), scores
    ) == pytest.approx(expected)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [False, False, True, True], [-1, -1, 1, 1], [1, 1, 2, 2]])
def test_the_greater_label_is_the_positive(labels):
    # Of the four pairs, three are in order and one is tied.
    assert compare([0.1, 0.5, 0.5, 0.9], statistic="auc", label=labels).estimate == pytest.approx(3.5 / 4)


def test_macro_f1_is_the_same_for_text_as_for_numbers():
    labels, arms = generate_labels_and_arms("macro_f1")
    as_text = compare(*arms.astype(str), statistic="macro_f1", label=labels.astype(str))
    assert as_text == compare(*arms, statistic="macro_f1", label=labels)


def test_a_prediction_that_is_no_class_is_only_a_miss():
    result = compare(
        ["cat", "unsure", "dog", "dog"], statistic="macro_f1", label=["cat", "cat", "dog", "dog"]
    )
    assert result.estimate == pytest.approx((2 / 3 + 1) / 2)


def test_groups_are_numbered_as_they_first_appear():
    for values in (np.array([9, 2, 9, 5, 2]), np.array(list("zazma"), object)):
        assert jackknife.factorize_values(values).tolist() == [0, 1, 0, 2, 1]


# Every audit recomputes the block assignment, so these must never change. They come from
# `assign_reference_blocks`.
PINNED_BLOCKS = {
    8: "3 5 7 4 1 2 6 0",
    60: "48 21 10 18 41 49 3 33 7 20 40 35 11 1 16 5 7 14 5 4 47 8 17 15 34 28 1 12 9 27",
    100_000: "6 21 41 26 8 44 25 0 23 26 10 42 48 10 9 8 13 45 21 22 23 33 37 15 46 44 6 13 42 34",
}


@pytest.mark.parametrize("size", PINNED_BLOCKS)
def test_block_assignment_is_pinned(size):
    expected = [int(block) for block in PINNED_BLOCKS[size].split()]
    assert jackknife.assign_jackknife_blocks(np.arange(size))[: len(expected)].tolist() == expected


def test_block_assignment_sorts_by_splitmix64_and_never_splits_a_group():
    assert (
        reference_statistics.compute_splitmix64(0) == 0xE220A8397B1DCDAF
    )  # the generator's first output from the seed 0
    groups = np.random.default_rng(0).integers(0, 700, 2000)
    assert (
        jackknife.assign_jackknife_blocks(jackknife.factorize_values(groups)).tolist()
        == reference_statistics.assign_reference_blocks(groups).tolist()
    )


def test_blocks_differ_in_size_by_one_at_most():
    assert sorted(np.bincount(jackknife.assign_jackknife_blocks(np.arange(1020)))) == [20] * 30 + [21] * 20
