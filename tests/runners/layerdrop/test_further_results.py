"""The results beyond the published study, recomputed from what the toy study stored."""

from itertools import product

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import spearmanr

import registry
from tests.runners.layerdrop.test_study import TRAINED_RUNS, get_finished_study, get_result, parse_json_column

STATE_FILTER = "arm = 'sd_decreasing' AND seed = 2 AND endpoint = 'selected'"
PANEL = [3, 5, 6, 9, 10, 12]


@pytest.fixture
def study(tmp_path_factory):
    return get_finished_study(tmp_path_factory)


def get_seed_value(study, name, **labels):
    return get_result(study, name, **labels)["by_seed"][2]


def read_arrays(study, query):
    with registry.connect(study.db) as reader:
        return reader.arrays(study.column(query)[0])


def read_artifact(study, name):
    return read_arrays(study, f"SELECT sha256 FROM artifacts WHERE name = '{name}'")


def compute_resilience_of_correct_images(study):
    """Return the labels, the resilience and the full network's logits of the correctly classified images."""
    where = f"{STATE_FILTER} AND split = 'test' AND scope = 'branches'"
    sweep = read_arrays(study, f"SELECT arrays_sha256 FROM mask_outcomes WHERE {where}")
    is_correct = sweep["predictions"] == sweep["labels"]
    logits = read_artifact(study, "sd_decreasing/2/selected/test")["full_logits"].astype(float)
    return (
        sweep["labels"][is_correct[15]],
        is_correct[PANEL].mean(axis=0)[is_correct[15]],
        logits[is_correct[15]],
    )


@pytest.mark.parametrize(("on", "view"), [("signed", np.array), ("magnitudes", np.abs)])
def test_direction_beyond_size_follows_from_the_probe(study, on, view):
    probe, labels = (
        read_artifact(study, "sd_decreasing/2/selected/float64"),
        read_artifact(study, "probe")["labels"],
    )
    true = np.eye(10)[labels]
    gaps = []
    for branch in range(4):
        damage = ((log_softmax(probe["full"], 1) - log_softmax(probe["skipped"][branch], 1)) * true).sum(1)
        slope = ((softmax(probe["full"], 1) - true) * probe["exact"][branch, 0]).sum(1)
        by_slope, by_size = (spearmanr(p, view(damage))[0] for p in (view(slope), probe["steepest"][branch]))
        gaps.append(by_slope - by_size)
    assert get_seed_value(study, "direction_beyond_size", on=on) == pytest.approx(np.mean(gaps), abs=1e-4)


def test_the_share_is_relative_to_the_h3_gap(study):
    expected = get_seed_value(study, "direction_beyond_size", on="signed") / get_seed_value(
        study, "h3_direction"
    )
    assert get_seed_value(study, "direction_share_of_gap") == pytest.approx(expected)


def test_the_router_is_compared_with_its_masks_accuracies_by_their_shares(study):
    masks = study.sql(
        f"SELECT * FROM mask_outcomes WHERE {STATE_FILTER} AND split = 'test' AND scope = 'branches'"
    )
    shares = [get_seed_value(study, "router_images", mask=row["mask"]) / row["n"] for row in masks]
    assert max(shares) < 1
    expected = np.dot(shares, [row["accuracy"] for row in masks])
    routed = get_seed_value(study, "policy_accuracy", policy="router")
    assert get_seed_value(study, "router_minus_expected") == pytest.approx(routed - expected)


def test_the_digits_and_bins_follow_from_the_sweep_and_the_frozen_strata(study):
    labels, resilience, logits = compute_resilience_of_correct_images(study)
    strata = parse_json_column(
        study.column(f"SELECT spec FROM policies WHERE name = 'strata' AND {STATE_FILTER}")[0]
    )
    (edge,) = strata["edges"]
    weights = dict(zip(strata["support"], strata["weights"], strict=True))
    assert weights
    bins = np.diff(np.sort(logits)[:, -2:])[:, 0] >= edge
    assert get_seed_value(study, "margin_bin_upper_edge", bin=0) == edge
    assert [get_seed_value(study, "margin_bin_weight", bin=b) for b in (0, 1)] == [
        weights.get(b, 0) for b in (0, 1)
    ]
    for digit in range(10):
        by_bin = [resilience[(labels == digit) & (bins == b)] for b in (0, 1)]
        filled = all(len(by_bin[b]) for b in weights)
        expected = {
            "images": np.sum(labels == digit),
            "raw": resilience[labels == digit].mean(),
            "standardised": sum(w * by_bin[b].mean() for b, w in weights.items()) if filled else None,
        }
        actual = {
            name: get_seed_value(study, "resilience_by_digit", digit=digit, quantity=name)
            for name in expected
        }
        assert actual == pytest.approx(expected)
        if digit in strata["digits"]:
            cell = [
                get_seed_value(study, "resilience_by_bin", bin=0, digit=digit, quantity=q)
                for q in ("images", "raw")
            ]
            assert cell == pytest.approx([len(by_bin[0]), by_bin[0].mean() if len(by_bin[0]) else None])


def test_the_standardised_digits_give_h2s_contrast_and_are_undefined_when_it_is(study):
    compared = 0
    for (arm, seed), endpoint in product(TRAINED_RUNS, ("selected", "final")):
        state = {"arm": arm, "endpoint": endpoint}
        contrast = get_result(study, "resilience_adjusted", **state)["by_seed"][seed]
        digits = [
            get_result(study, "resilience_by_digit", digit=digit, quantity="standardised", **state)[
                "by_seed"
            ][seed]
            for digit in (1, 4, 9)
        ]
        assert (contrast is None) == (None in digits)
        if contrast is not None:
            assert np.dot(digits, [1, -0.5, -0.5]) == pytest.approx(contrast)
            compared += 1
    assert compared


def test_every_correct_image_is_of_one_kind(study):
    _, resilience, _ = compute_resilience_of_correct_images(study)
    actual = [
        get_seed_value(study, "images_by_resilience", kind=kind) for kind in ("resilient", "fragile", "mixed")
    ]
    assert actual[:2] == [np.sum(resilience == 1), np.sum(resilience == 0)]
    assert sum(actual) == len(resilience)


def test_the_further_counterexamples_leave_the_published_ones_their_name(study):
    rows = study.sql("SELECT name, count(DISTINCT note) FROM results WHERE name LIKE '%example' GROUP BY 1")
    assert dict(row.values() for row in rows) == {"counterexample": 5, "further_counterexample": 2}
