import pytest

from analyses.layerdrop.ordering import compute_error_increase_p_value, find_pareto_frontier, rank_by_p_value
from analyses.layerdrop.routing import Candidate, PolicyCounts


def make_candidates(**counts):
    return [Candidate({"name": name}, PolicyCounts(5000, *tally)) for name, tally in counts.items()]


def list_policy_names(ranked):
    return [candidate.policy["name"] for candidate in ranked]


def test_the_frontier_drops_the_dominated_the_repeated_and_the_full_model():
    actual = find_pareto_frontier(
        make_candidates(
            full=(0, 0, 0.0), dear=(5, 0, 0.1), worse=(30, 0, 0.2), cheap=(20, 0, 0.3), again=(20, 0, 0.3)
        )
    )
    assert list_policy_names(actual) == ["cheap", "dear"]


def test_with_no_flips_the_p_value_is_twice_the_chance_of_seeing_no_harm():
    assert compute_error_increase_p_value(PolicyCounts(370, 0, 0, 0.5), 0.01) == pytest.approx(2 * 0.99**370)


def test_few_flips_rank_before_many_that_cancel_and_high_harm_ranks_last():
    actual = rank_by_p_value(
        make_candidates(worst=(900, 0, 0.9), bad=(400, 0, 0.8), quiet=(12, 2, 0.5), noisy=(90, 90, 0.2)),
        alpha=0.01,
    )
    assert list_policy_names(actual) == ["quiet", "noisy", "bad", "worst"]
