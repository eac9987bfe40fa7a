import numpy as np
import pytest
from scipy import stats

from analyses.halfdrop.gap import describe_cross_entropy_difference, estimate_ratio_of_means

GAP = [0.0492805, 0.0485616, 0.0362011]  # the published final change, whose interval is [0.0264, 0.0629]


def test_the_shares_interval_holds_the_shares_that_a_t_test_does_not_reject():
    after = [0.011, 0.016, 0.007]
    shares = np.linspace(-1, 1, 20_001)
    accepted = shares[stats.ttest_1samp(after - shares[:, None] * GAP, 0, axis=1).pvalue >= 0.05]
    assert estimate_ratio_of_means(GAP, after) == pytest.approx(
        (0.034 / sum(GAP), accepted[0], accepted[-1]), abs=1e-4
    )


def test_seeds_that_agree_exactly_give_an_interval_of_no_width():
    assert estimate_ratio_of_means(GAP, [0.3 * gap for gap in GAP]) == pytest.approx((0.3,) * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("after", "share", "words"),
    [
        ([0.011, 0.012, 0.010], "25%", "A gap remains"),
        ([0.061, 0.062, 0.060], "137%", "A gap remains"),
        ([0.002, -0.001, 0.002], "2%", "what remains cannot be told from zero"),
        ([-0.011, -0.012, -0.010], "-25%", "reverses the gap"),
        ([0.06, -0.02, 0.03], "52%", "cannot tell whether all of it survives or none"),
    ],
)
def test_a_gap_is_described_with_its_share_and_a_conclusion(after, share, words):
    text = describe_cross_entropy_difference(GAP, after)
    assert text.startswith("0.0447 [0.0264, 0.0629] before scaling")
    assert f"survives is {share} [" in text
    assert words in text


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (
            [0.09, 0.02, 0.03],
            [0.01, -0.01, 0.02],
            ["includes zero", "no measured gap", "no difference is shown"],
        ),
        ([-0.02, -0.021, -0.022], [0.01, 0.011, 0.012], ["lowered", "no measured gap", "dropping is worse"]),
        ([0.0, 0.0], [-0.01, -0.0101], ["includes zero", "no measured gap", "dropping is better"]),
        ([0.05], [0.01], ["0.05 before scaling and 0.01 after", "One seed"]),
    ],
)
def test_no_share_is_reported_without_a_significant_gap(before, after, words):
    text = describe_cross_entropy_difference(before, after)
    assert "%" not in text
    assert [phrase for phrase in words if phrase not in text] == []
