import numpy as np
import pytest
from scipy import stats

from registry.stats.estimates import compute_estimate
from registry.stats.variance import Variances
from sealbook import compare, interval
from tests.registry.stats.reference_statistics import (
    SCORES,
    compute_crossed_interval,
    get_estimate_and_bounds,
)

ZERO_WIDTH_REMARK = "the scores do not vary, so the interval has no width"


def approximate_to_seven_decimals(*values):
    return pytest.approx(values, abs=5e-8)


def build_indicator(count, size):
    return np.arange(size) < count


def test_the_three_variances_are_the_reference_ones():
    result = Variances.from_table(SCORES)
    assert (result.by_seed, result.by_unit, result.residual) == approximate_to_seven_decimals(
        0.0004861, 0.0229936, 0.0007242
    )


@pytest.mark.parametrize(
    ("arms", "options", "expected"),
    [
        ([SCORES], {}, (0.3291667, -0.0362333, 0.6945667)),
        ([SCORES], {"alpha": 0.025}, (0.3291667, -0.1163571, 0.7746904)),
        ([SCORES[0]], {}, (0.2875, -0.0794728, 0.6544728)),
        ([SCORES], {"groups": list("aaabbccd")}, (0.3291667, 0.1997593, 0.4585740)),
        ([build_indicator(30, 30)], {}, (1, 0.8864866, 1)),
        ([build_indicator(93, 100), build_indicator(90, 100)], {}, (0.03, -0.0131742, 0.0719977)),
    ],
    ids=["as it is", "alpha", "one seed", "groups", "Wilson", "Bonett and Price"],
)
def test_the_intervals_are_the_reference_ones(arms, options, expected):
    assert get_estimate_and_bounds(compare(*arms, **options)) == approximate_to_seven_decimals(*expected)


def test_the_values_by_seed_give_the_reference_interval_over_seeds_alone():
    result = interval(compute_estimate(SCORES).by_seed)
    assert (result.mean, result.low, result.high) == approximate_to_seven_decimals(
        0.3291667, 0.2343021, 0.4240312
    )


def test_one_seed_gives_the_paired_t_test_and_remarks_on_its_coverage():
    result, expected = compare(SCORES[2], SCORES[0]), stats.ttest_rel(SCORES[2], SCORES[0])
    assert (result.low, result.high, result.p) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )
    assert (result.seeds, result.interval_over) == (1, "examples")
    assert result.remarks == ("with one seed, the interval covers examples only",)


def test_examples_that_vary_less_than_their_noise_leave_the_interval_over_seeds():
    result = compare([[3, -1], [0, 4], [6, 6]])  # both columns have the mean 3
    assert (result.low, result.high) == pytest.approx(stats.ttest_1samp([1, 2, 6], 0).confidence_interval())


@pytest.mark.parametrize("sign", [1, -1])
def test_a_fixed_arm_is_set_against_each_seed_of_the_other(sign):
    baseline = np.linspace(0, 0.4, 8)
    result = compare(*[SCORES, baseline][::sign])
    assert get_estimate_and_bounds(result) == pytest.approx(
        compute_crossed_interval(sign * (SCORES - baseline))
    )
    assert (result.seeds, result.interval_over) == (3, "seeds and examples")
    assert result.remarks == ("conditional on the one run of the arm that has a single seed",)


def test_only_a_group_with_over_a_tenth_of_the_examples_gets_a_remark():
    scores, groups = np.random.default_rng(0).normal(size=(2, 100)), np.arange(100) // 10
    assert compare(scores, groups=groups).remarks == ()
    groups[10] = 0
    assert compare(scores, groups=groups).remarks == (
        "one group holds 11% of the examples, so the interval may be too narrow",
    )


@pytest.mark.parametrize("options", [{}, {"expect": "lower"}, {"expect": "equivalent", "margin": 1}])
@pytest.mark.parametrize("arms", [[np.full((3, 8), 0.1)], [SCORES, SCORES], [SCORES + 0.1, SCORES]])
def test_scores_that_do_not_vary_give_no_verdict(arms, options):
    result = compare(*arms, **options)
    assert result.low == result.high
    assert (result.p, result.verdict, result.remarks) == (1, "unresolved", (ZERO_WIDTH_REMARK,))


def test_rounding_over_thousands_of_groups_is_not_mistaken_for_variance():
    rng = np.random.default_rng(0)
    scores, groups = rng.normal(5, 1, (2, 20_000)), rng.integers(0, 10_000, 20_000)
    for arms in ([np.full_like(scores, 0.1)], [scores + 0.1, scores]):
        result = compare(*arms, groups=groups)
        assert (result.verdict, result.remarks) == ("unresolved", (ZERO_WIDTH_REMARK,))


def test_a_small_spread_about_a_large_value_is_still_a_spread():
    result = compare(1e6 + SCORES / 1000)
    assert result.high - result.low == pytest.approx((0.6945667 + 0.0362333) / 1000, rel=1e-4)


def compute_wilson_interval(count, size):
    return stats.binomtest(count, size).proportion_ci(method="wilson")


def compute_bonett_price_interval(repaired, harmed, size):
    p1, p2 = (repaired + 1) / (size + 2), (harmed + 1) / (size + 2)
    return stats.norm.interval(0.95, p1 - p2, np.sqrt((p1 + p2 - (p1 - p2) ** 2) / (size + 2)))


def compute_unwidened_interval(table):
    return compute_crossed_interval(np.atleast_2d(table).astype(float))[1:]


def merge_intervals(*intervals):
    return min(low for low, _ in intervals), max(high for _, high in intervals)


@pytest.mark.parametrize(
    ("count", "is_rare"), [(0, True), (29, True), (30, False), (470, False), (471, True)]
)
def test_one_arm_is_widened_while_its_rarer_value_has_under_thirty_examples(count, is_rare):
    scores = build_indicator(count, 500)
    expected = (
        merge_intervals(compute_unwidened_interval(scores), compute_wilson_interval(count, 500))
        if is_rare
        else compute_unwidened_interval(scores)
    )
    assert get_estimate_and_bounds(compare(scores))[1:] == pytest.approx(expected)


@pytest.mark.parametrize(("harmed", "is_rare"), [(4, True), (5, False)])
def test_two_arms_are_widened_while_they_differ_on_under_thirty_examples(harmed, is_rare):
    arm, versus = build_indicator(275, 500), build_indicator(250, 500)
    arm[:harmed] = False
    narrow = compute_unwidened_interval(1 * arm - versus)
    widened = merge_intervals(narrow, compute_bonett_price_interval(25, harmed, 500))
    assert widened != pytest.approx(narrow)
    assert get_estimate_and_bounds(compare(arm, versus))[1:] == pytest.approx(widened if is_rare else narrow)


@pytest.mark.parametrize(("counts", "is_rare"), [((20, 39), True), ((20, 40), False)])
def test_events_are_averaged_over_the_seeds(counts, is_rare):
    assert (
        compute_estimate(np.array([build_indicator(count, 500) for count in counts])).is_interval_widened
        is is_rare
    )


@pytest.mark.parametrize(("event_group_count", "is_rare"), [(29, True), (30, False)])
def test_with_groups_it_is_the_groups_with_an_event_that_count(event_group_count, is_rare):
    scores, groups = build_indicator(4 * event_group_count, 800), np.arange(800) // 4
    narrow = compute_unwidened_interval(
        build_indicator(event_group_count, 200)
    )  # equal groups that are each all 0 or all 1 are like examples
    for versus, wider in (
        (None, compute_wilson_interval(event_group_count, 200)),
        (np.zeros(800), compute_bonett_price_interval(event_group_count, 0, 200)),
    ):
        result = compare(scores, versus, groups=groups)
        assert get_estimate_and_bounds(result)[1:] == pytest.approx(
            merge_intervals(narrow, wider) if is_rare else narrow
        )


def test_events_that_are_frequent_in_every_group_are_not_rare():
    groups = np.arange(2000) // 100
    scores = np.arange(2000) % 100 < 70 + groups
    result = compare(scores, groups=groups)
    assert get_estimate_and_bounds(result)[1:] == pytest.approx(
        compute_unwidened_interval(0.7 + np.arange(20) / 100)
    )
    assert "widened" not in str(result.remarks)


@pytest.mark.parametrize(("positives", "is_rare"), [(29, True), (30, False)])
def test_the_auc_of_one_arm_is_widened_if_a_class_is_rare(positives, is_rare):
    labels = np.arange(500) < positives
    result = compare(labels + np.linspace(0, 0.5, 500), statistic="auc", label=labels, margin=0.9)
    assert result.low == pytest.approx(compute_wilson_interval(positives, positives)[0] if is_rare else 1)
    assert ("widened" in str(result.remarks), result.verdict) == (is_rare, "unresolved")
    assert (f"has only {positives} examples" in str(result.remarks)) is not is_rare


def test_arms_that_agree_on_every_example_can_be_equivalent():
    scores = np.tile(build_indicator(400, 500), (3, 1))
    result = compare(scores, scores, expect="equivalent", margin=0.01)
    assert (result.low, result.high) == pytest.approx(compute_bonett_price_interval(0, 0, 500))
    assert result.verdict == "supported"


def test_only_a_mean_of_zeros_and_ones_is_widened():
    scores = build_indicator(3, 100)[None]
    assert get_estimate_and_bounds(compare(2 * scores))[1:] == pytest.approx(
        compute_unwidened_interval(2 * scores)
    )
    assert not compute_estimate(scores, np.full((1, 100), 0.5)).is_interval_widened
    assert not compute_estimate(scores, statistic="rmse", labels=np.zeros(100)).is_interval_widened
