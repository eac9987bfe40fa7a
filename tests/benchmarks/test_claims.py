"""The claim simulations at a small size. Each bound is about three standard errors from its target."""

import numpy as np
import pytest

from benchmarks.claims import __main__ as command
from benchmarks.claims import coverage, families, populations, rehearsals, speed
from benchmarks.claims.populations import SIX_SETTINGS, Setting
from registry.stats.variance import Variances

TEN_SEEDS = SIX_SETTINGS[1]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def seed_only_variance(monkeypatch):
    """Make claims ignore the variance that comes from sampling the examples."""
    original_half_width = Variances.compute_half_width
    monkeypatch.setattr(
        Variances,
        "compute_half_width",
        lambda variances, alpha: original_half_width(
            Variances(variances.by_seed, 0, 0, variances.seeds, variances.units), alpha
        ),
    )


@pytest.mark.parametrize(
    "case",
    [
        f"accuracy, {TEN_SEEDS}",
        "40 equal groups, real scores",
        "40 lognormal groups, accuracy",
        "two arms, flips at 1.0% of 500",
    ],
)
def test_the_interval_covers_where_one_over_seeds_alone_does_not(case, rng):
    rates = coverage.simulate_coverage(coverage.CASES[case], 200, rng)
    assert rates.claim >= 0.9
    assert rates.seeds_alone < 0.8


def test_the_interval_covers_when_seed_variance_dominates(rng):
    assert coverage.simulate_coverage(coverage.CASES[f"accuracy, {SIX_SETTINGS[4]}"], 200, rng).claim >= 0.9


def test_the_interval_of_auc_covers(rng):
    rates = coverage.simulate_coverage(
        lambda rng: populations.sample_rankers(Setting(3, 30, 0, 0.5, 0.05), rng), 60, rng
    )
    assert rates.claim >= 0.85
    assert rates.seeds_alone < 0.75


def test_rare_events_are_covered_where_the_plain_formula_fails(rng):
    rates = coverage.simulate_coverage(coverage.CASES["one seed, one arm, flips at 0.5% of 500"], 600, rng)
    assert rates.claim >= 0.95 > rates.plain


def test_a_dominant_group_always_gets_its_remark(rng):
    assert coverage.simulate_coverage(coverage.CASES[coverage.DOMINANT_GROUP_CASE], 10, rng).remarked == 1


def test_twenty_claims_on_random_labels_seldom_get_a_verdict(rng):
    rates = families.simulate_false_verdicts(families.sample_random_label_family, 60, rng)
    assert rates.adjusted <= 0.13
    assert rates.unadjusted > 0.3


@pytest.mark.parametrize("expect", ["higher", "equivalent"])
def test_a_rehearsals_detectable_effect_has_about_80_percent_power(expect, rng):
    assert 0.7 <= rehearsals.simulate_power(TEN_SEEDS, expect, 150, rng) <= 0.9


@pytest.mark.usefixtures("seed_only_variance")
def test_a_seed_only_interval_fails_the_error_rate_and_power_bounds(rng):
    assert families.simulate_false_verdicts(families.sample_random_label_family, 15, rng).adjusted > 0.13
    assert rehearsals.simulate_power(TEN_SEEDS, "equivalent", 60, rng) < 0.7


@pytest.mark.parametrize(
    "draw",
    [
        lambda setting, rng: populations.sample_classifiers(setting, rng, effect=0.1),
        lambda setting, rng: populations.sample_rare_error_trial(0.04, setting.examples, 2, rng),
        populations.sample_rankers,
        populations.sample_regressors,
    ],
    ids=["accuracy", "flips", "auc", "rmse"],
)
def test_a_large_sample_is_near_the_stated_truth(draw, rng):
    trial = draw(Setting(1, 100_000, 0, 0.5, 0.3), rng)
    assert trial.compute_estimate().value == pytest.approx(trial.truth, rel=0.15)


@pytest.mark.slow
def test_the_timed_registry_agrees_with_compare(one_core):
    assert "registry, mean" in speed.time_claim_methods(example_count=500, rounds=1)


def test_a_missed_target_is_named_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(families, "DRAWS", 1)
    monkeypatch.setattr(families, "TARGET", 1)
    command.main(["--only", "families"])
    assert "Every target was met." in capsys.readouterr().out
    monkeypatch.setattr(families, "TARGET", -1)
    with pytest.raises(SystemExit, match="MISSED false verdicts: random labels"):
        command.main(["--only", "families"])
