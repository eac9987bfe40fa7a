from types import SimpleNamespace

import pytest

from analyses.layerdrop.stages.rates import choose_rate
from registry import CheckError, Point


def run_rate_selection(curves, diverged=()):
    runs = [
        SimpleNamespace(
            params={"rate": rate, "seed": 1},
            status="diverged" if rate in diverged else "done",
            history={"validation_ce": [Point(*point) for point in enumerate(curve)]}.get,
        )
        for rate, curve in curves.items()
    ]
    policies, results = {}, []
    job = SimpleNamespace(params={"arm": "plain"}, inputs={"tune": runs}.get, policy=policies.__setitem__)
    job.result = lambda name, by_seed, labels, note=None: results.append((name, by_seed, labels, note))
    choose_rate(job)
    return policies["rate"]["rate"], results


def get_chosen_rate(curves, diverged=()):
    return run_rate_selection(curves, diverged)[0]


def test_the_best_epoch_counts_and_not_the_last():
    assert get_chosen_rate({0.01: [0.3, 0.0933, 0.1], 0.03: [0.3, 0.0866, 0.2], 0.1: [0.1074]}) == 0.03


def test_a_tie_goes_to_the_lower_rate():
    assert get_chosen_rate({0.1: [0.08], 0.03: [0.08]}) == 0.03


def test_a_diverged_run_is_excluded_despite_a_lower_early_loss():
    assert get_chosen_rate({0.01: [0.09], 0.1: [0.01]}, diverged=[0.1]) == 0.01
    with pytest.raises(CheckError, match="plain diverged at every rate"):
        get_chosen_rate({0.1: [0.01]}, diverged=[0.1])


def test_the_choice_and_every_rate_tried_become_results():
    _, results = run_rate_selection({0.01: [0.3, 0.09, 0.1], 0.03: [0.08], 0.1: [0.01]}, diverged=[0.1])
    assert results == [
        ("tuned_rate", {1: 0.03}, {"arm": "plain"}, None),
        ("tuning_ce", {1: 0.09}, {"arm": "plain", "rate": 0.01}, None),
        ("tuning_ce", {1: 0.08}, {"arm": "plain", "rate": 0.03}, None),
        ("tuning_ce", {1: None}, {"arm": "plain", "rate": 0.1}, "training diverged"),
    ]
