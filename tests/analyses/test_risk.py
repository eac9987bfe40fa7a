import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from analyses import risk
from registry import InputError

# alpha, delta, the least n for 0, 1, 2, 5 and 10 harms, and the most harms at n = 5,000 and 10,000
EXACT = [
    (0.002, 0.10, [1151, 1944, 2660, 4636, 7701], [5, 13]),
    (0.002, 0.05, [1497, 2371, 3146, 5254, 8478], [4, 12]),
    (0.002, 0.005, [2647, 3712, 4634, 7071, 10694], [2, 9]),
    (0.01, 0.10, [230, 388, 531, 926, 1538], [40, 86]),
    (0.01, 0.05, [299, 473, 628, 1049, 1693], [38, 83]),
    (0.01, 0.005, [528, 740, 924, 1411, 2135], [32, 74]),
]


@pytest.mark.parametrize(("alpha", "delta", "min_sizes", "max_harms"), EXACT)
def test_sample_sizes_match_exact_sums(alpha, delta, min_sizes, max_harms):
    assert [risk.examples_needed(alpha, delta, harmed) for harmed in (0, 1, 2, 5, 10)] == min_sizes
    assert [risk.certify(range(200), n, alpha, delta) - 1 for n in (5000, 10000)] == max_harms


@pytest.mark.parametrize(
    ("harmed", "n", "p", "passes"), [(0, 1497, 0.04994, 1), (12, 10000, 0.03887, 1), (13, 10000, 0.06594, 0)]
)
def test_p_values(harmed, n, p, passes):
    assert risk.harm_p_value(harmed, n, 0.002) == pytest.approx(p, abs=5e-6)
    assert risk.certify([harmed], n, 0.002, 0.05) == passes


def test_one_example_too_few_fails():
    assert risk.certify([0], 1496, 0.002, 0.05) == 0


def test_selection_stops_at_the_first_failure():
    assert risk.certify(np.array([0, 12, 13, 0]), np.int64(10000), 0.002, 0.05) == 2
    assert risk.certify([], 10, 0.1, 0.1) == 0


def test_n_may_differ_between_candidates():
    assert risk.certify([0, 0, 0], [400, 299, 0], 0.01, 0.05) == 2


@given(st.integers(0, 60), st.integers(0, 60), st.integers(120, 20000))
def test_the_net_bound_is_two_clopper_pearson_bounds(harmed, repaired, n):
    upper, lower = (stats.binomtest(k, n).proportion_ci(0.95, "exact") for k in (harmed, repaired))
    assert risk.net_bound(harmed, repaired, n, 0.05) == pytest.approx(upper.high - lower.low, abs=1e-9)


def test_repairs_count_only_towards_net_error():
    assert risk.certify([70], 10000, 0.005, 0.05) == 0
    assert risk.certify([70], 10000, 0.005, 0.05, repaired=[70]) == 1
    needed = risk.examples_needed(0.002, 0.05, net=True)
    assert [risk.certify([0], n, 0.002, 0.05, repaired=[0]) for n in (needed - 1, needed)] == [0, 1]


@pytest.mark.parametrize(
    "arguments", [([0.07], 100, 0.1, 0.1), ([101], 100, 0.1, 0.1), ([-1], 9, 0.1, 0.1), ([1], 9, 1, 0.1)]
)
def test_rates_and_impossible_counts_are_refused(arguments):
    with pytest.raises(InputError):
        risk.certify(*arguments)


@pytest.mark.parametrize("repair_rate", [None, 0.004])
def test_false_certificates_are_rare_and_false_empirical_choices_common(repair_rate):
    alpha, delta, n, draws = 0.01, 0.05, 5000, 2000
    true_risk = np.array([0.004, 0.007, 0.009, 0.0101, 0.0105, 0.011, 0.013])
    rng = np.random.default_rng(8)
    # Harms are nested, as with one threshold: a riskier candidate harms every example that a safer one harms.
    cells = [*np.diff(true_risk + (repair_rate or 0), prepend=0), repair_rate or 0]
    counts = rng.multinomial(n, [*cells, 1 - sum(cells)], draws)
    harmed, repaired = counts[:, :7].cumsum(1), counts[:, [7] * 7]

    pairs = zip(harmed, repaired, strict=True)
    passed = np.array([risk.certify(h, n, alpha, delta, r if repair_rate else None) for h, r in pairs])
    false_certificates = np.mean(passed > 3)
    false_choices = np.mean(((harmed - repaired) <= alpha * n)[:, 3:].any(1))
    print(f"false certificates {false_certificates:.2%}, false empirical choices {false_choices:.2%}")
    assert false_certificates <= delta + 2 * np.sqrt(delta * (1 - delta) / draws)
    assert false_choices > 6 * delta
    assert np.mean(passed > 0) > 0.5
