from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyses.halfdrop.contrasts import generate_contrasts
from analyses.halfdrop.measures import average_measures, compare_to_reference
from analyses.halfdrop.outcomes import SeedOutcomes
from registry import interval
from tests.analyses.halfdrop.samples import make_outcomes_with_errors, make_random_outcomes

CONTRASTS = list(generate_contrasts(range(3)))


def find_contrast(family, **labels):
    [match] = [c for c in CONTRASTS if c.family == family and labels.items() <= c.labels.items()]
    return match


def compute_mean_and_bounds(values):
    estimate = interval(list(values))
    return estimate.mean, estimate.low, estimate.high


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0.9848, 0.9775, 0.9774), (0.9799000, 0.9693578, 0.9904422)),
        ((0.0713811, 0.0759897, 0.0771103), (0.0748271, 0.0672842, 0.0823699)),
        ((15, 5, 5), (8.3333333, -6.0088424, 22.6755091)),
        ((0.0040, 0.0088, 0.0097), (0.0075000, -0.0001122, 0.0151122)),
        ((0.0911427, 0.0901449, 0.0963715), (0.0925531, 0.0842454, 0.1008608)),
        ((0.1404232, 0.1387065, 0.1325726), (0.1372341, 0.1269815, 0.1474867)),
        ((0.0492805, 0.0485616, 0.0362011), (0.0446811, 0.0264161, 0.0629461)),
        ((-0.05, 0.03, 0.23), (0.0700000, -0.2882674, 0.4282674)),
        ((-0.01, 0.0175, 0.145), (0.0508333, -0.1546093, 0.2562759)),
        ((0.08, -0.0275, 0.2275), (0.0933333, -0.2246905, 0.4113571)),
        ((0.05625, -0.03625, 0.04125), (0.0204167, -0.1029073, 0.1437406)),
        ((66.3413458, 66.1011690, 66.5818889), (66.3414679, 65.7443807, 66.9385551)),
        ((41.1965506, 41.1606683, 41.2978944), (41.2183711, 41.0415805, 41.3951617)),
    ],
)
def test_the_published_intervals_reproduce(values, expected):
    assert compute_mean_and_bounds(values) == pytest.approx(expected, abs=1e-6)


def test_the_published_counts_give_the_published_primary_contrast():
    seeds = []
    for correct, harmed, repaired in ((9848, 44, 40), (9775, 84, 88), (9774, 81, 97)):
        outcomes = make_outcomes_with_errors([10_000 - correct] * 16)
        outcomes.predictions[15, :repaired], outcomes.predictions[15, -harmed:] = 0, 1
        seeds.append(find_contrast("subset", arm="subset15").compute_measures(outcomes))
    assert [seed["accuracy"] for seed in seeds] == [0.9844, 0.9779, 0.9790]
    assert compute_mean_and_bounds(seed["accuracy_change_pp"] for seed in seeds) == pytest.approx(
        (0.053, -0.197, 0.303), abs=5e-4
    )
    assert compute_mean_and_bounds(seed["repair_rate"] for seed in seeds) == pytest.approx(
        (0.0075, -0.0001122, 0.0151122), abs=1e-6
    )
    assert seeds[0]["conditional_harm_rate"] == 44 / 9848


def test_the_published_accuracies_give_the_published_counts_and_edges():
    final = [98.440, 98.540, 98.483, 98.530, 98.470, 98.577, 98.497, 98.540]
    final += [98.470, 98.537, 98.443, 98.563, 98.393, 98.573, 98.457, 98.510]
    outcomes = make_outcomes_with_errors([round(1000 * (100 - accuracy)) for accuracy in final], n=100_000)
    by_count = [
        100 * find_contrast("count", count=count).compute_measures(outcomes)["accuracy"] for count in range(5)
    ]
    assert by_count == pytest.approx([98.440, 98.491, 98.496, 98.533, 98.510], abs=1e-3)
    assert find_contrast("branch", branch=1).compute_measures(outcomes)[
        "accuracy_change_pp"
    ] == pytest.approx(0.090, abs=1e-3)
    edges = [c for c in CONTRASTS if c.family == "edge" and c.labels["branch"] == 1]
    assert [edge.compute_measures(outcomes)["accuracy_change_pp"] > 0 for edge in edges] == [True] * 8


def test_every_family_is_complete():
    sizes = {"subset": 16, "class": 48, "count": 5, "edge": 32, "branch": 4, "context": 16, "path": 120}
    assert Counter(c.family for c in CONTRASTS) == sizes
    assert [len(find_contrast("context", branch=2, count=count).pairs) for count in range(4)] == [1, 3, 3, 1]
    assert find_contrast("context", branch=2, count=1).pairs == [(3, 1), (6, 4), (10, 8)]
    assert find_contrast("path", order="4132", count=3).labels["arm"] == "subset13"


@settings(max_examples=50, deadline=None)
@given(st.integers(0, 999), st.integers(0, 15), st.integers(0, 15))
def test_the_accuracy_change_is_repairs_minus_harms(seed, subset, reference):
    outcomes = make_random_outcomes(seed)
    measures = compare_to_reference(outcomes, subset, reference)
    accuracy = (outcomes.predictions == outcomes.labels).mean(1)
    assert measures["accuracy_change_pp"] == pytest.approx(100 * (accuracy[subset] - accuracy[reference]))
    assert measures["accuracy_change_pp"] == pytest.approx(
        100 * (measures["repair_rate"] - measures["harm_rate"])
    )
    assert measures["ce_change"] == pytest.approx(outcomes.ce[subset].mean() - outcomes.ce[reference].mean())


def test_a_class_is_scored_only_on_examples_of_that_class():
    labels = np.array([0, 0, 0, 1])
    predictions = np.tile(labels, (16, 1))
    predictions[3, 0] = 1
    outcomes = SeedOutcomes(labels, predictions, np.zeros((16, 4)))
    harm = [
        find_contrast("class", arm="subset3", label=label).compute_measures(outcomes)["harm_rate"]
        for label in range(3)
    ]
    assert harm == [1 / 3, 0, None]


def test_a_zero_denominator_makes_the_rate_and_its_average_undefined():
    outcomes = make_outcomes_with_errors([4] + [1] * 15, n=4)
    undefined, defined = compare_to_reference(outcomes, 1, 0), compare_to_reference(outcomes, 3, 1)
    assert (undefined["conditional_harm_rate"], defined["conditional_harm_rate"]) == (None, 0)
    mean = average_measures([undefined, defined])
    assert (mean["conditional_harm_rate"], mean["repair_rate"]) == (None, 3 / 8)
