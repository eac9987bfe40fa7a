import json
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analyses.layerdrop import routing
from analyses.layerdrop.routing import Candidate, PolicyCounts, RouterInputs
from tests.analyses.layerdrop.sweeps import FULL_SIZE_MACS, make_random_sweep, make_sweep


def make_router_inputs(pixels):
    return RouterInputs({"image": np.asarray(pixels, np.uint8), "white": np.full(len(pixels), 255, np.uint8)})


def exclude_other_masks(*masks):
    """Return extra errors that exclude every mask but `masks`."""
    return np.where(np.isin(np.arange(16), masks), 0.0, 9.0)


def test_the_published_routes_save_the_published_share():
    masks = np.repeat([11, 12, 13, 14], [7698, 1047, 575, 680])
    assert routing.compute_mac_saving(masks, FULL_SIZE_MACS) == pytest.approx(0.2093439198, abs=1e-10)


def test_a_tie_goes_to_the_higher_cost_before_the_higher_mask():
    assert routing.select_best_mask(exclude_other_masks(1, 12), FULL_SIZE_MACS, 0) == 1
    assert routing.select_best_mask(exclude_other_masks(1, 12), FULL_SIZE_MACS, 0.001) == 12


@pytest.mark.parametrize("penalty", [0, 0.001, 0.05, 1])
def test_masks_1_and_14_cost_the_same_so_14_wins(penalty):
    assert routing.select_best_mask(exclude_other_masks(1, 14), FULL_SIZE_MACS, penalty) == 14


@pytest.mark.parametrize(("errors_of_1", "errors_of_14", "chosen"), [(10, 10, 14), (9, 10, 1), (11, 11, 15)])
def test_the_static_mask_is_chosen_by_saving_then_accuracy_then_number(errors_of_1, errors_of_14, chosen):
    correct = np.zeros((16, 5000))
    correct[15], correct[1, errors_of_1:], correct[14, errors_of_14:] = 1, 1, 1
    candidates = routing.evaluate_candidates(
        routing.list_static_policies(), make_router_inputs(np.zeros((5000, 1, 1))), make_sweep(correct)
    )
    assert routing.choose_candidate(candidates, 0.002).policy == {"kind": "static", "mask": chosen}


def test_repairs_offset_harms_and_the_limit_is_exact():
    assert PolicyCounts(3000, harmed=40, repaired=13, mac_saving=0).is_within_tolerance(0.009)
    assert not PolicyCounts(3000, harmed=40, repaired=12, mac_saving=0).is_within_tolerance(0.009)


def test_equal_routers_go_to_the_smaller_penalty_and_the_fallback_comes_last():
    correct = np.zeros((16, 8))
    correct[15] = 1
    sweep, images = make_sweep(correct), make_router_inputs(np.zeros((8, 1, 1)))
    tree = routing.fit_tree(images.get_patch_features(1), sweep, depth=3, min_leaf=2, seed=0)
    candidates = routing.evaluate_candidates(
        routing.build_routers(tree, sweep.macs, [0.5, 0.01], 1), images, sweep
    )
    assert [candidate.policy["penalty"] for candidate in candidates] == [0.01, 0.5, None]
    assert routing.choose_candidate(candidates, 0.002).policy["penalty"] == 0.01


def test_a_router_gives_easy_images_the_cheap_mask():
    dark = np.arange(40) < 25
    pixels = np.zeros((40, 4, 4))
    pixels[~dark, 2:, :2] = 255
    correct = np.zeros((16, 40))
    correct[15], correct[0] = 1, dark
    sweep, images = make_sweep(correct), make_router_inputs(pixels)
    tree = routing.fit_tree(images.get_patch_features(2), sweep, depth=3, min_leaf=5, seed=0)
    chosen = routing.choose_candidate(
        routing.evaluate_candidates(routing.build_routers(tree, sweep.macs, [0, 0.1], 2), images, sweep), 0
    )
    root = {"feature": 2, "threshold": 0.5, "left": 1, "right": 2}
    assert chosen.policy["nodes"] == [root, {"mask": 0}, {"mask": 15}]
    assert chosen.tally == PolicyCounts(40, 0, 0, pytest.approx(25 / 40 * (1 - 0.16423), abs=1e-5))
    assert Candidate.from_json(json.loads(json.dumps(chosen.to_json()))) == chosen


@given(st.integers(0, 1000))
def test_the_json_routes_images_as_the_fitted_tree_does(seed):
    images = make_router_inputs(np.random.default_rng(seed).integers(256, size=(40, 4, 4)))
    tree = routing.fit_tree(
        images.get_patch_features(2), make_random_sweep(seed), depth=3, min_leaf=3, seed=0
    )
    policy = json.loads(json.dumps(routing.build_routers(tree, FULL_SIZE_MACS, [0.05], 2)[0]))
    leaves = tree.apply(images.get_patch_features(2))
    assert routing.apply_routing_policy(policy, images).tolist() == [
        policy["nodes"][leaf]["mask"] for leaf in leaves
    ]


def test_features_are_row_major_patch_means_of_whole_patches():
    features = make_router_inputs(np.arange(25).reshape(1, 5, 5)).get_patch_features(2)
    assert features.dtype == np.float32
    assert features.tolist() == [[np.float32(mean / 255) for mean in (3, 5, 13, 15)]]


@pytest.mark.parametrize(("offset", "mask"), [(0, 0), (-1e-12, 15)])
def test_a_threshold_is_inclusive_and_compared_in_float64(offset, mask):
    root = {"feature": 0, "threshold": float(np.float32(100 / 255)) + offset, "left": 1, "right": 2}
    policy = {"kind": "router", "patch": 1, "nodes": [root, {"mask": 0}, {"mask": 15}]}
    assert routing.apply_routing_policy(policy, make_router_inputs([[[100]]])).tolist() == [mask]


@given(st.lists(st.integers(0, 15), min_size=1, max_size=5), st.integers(0, 1000))
def test_the_gain_over_shuffles_is_against_the_mean_of_every_permutation(masks, seed):
    sweep = make_random_sweep(seed, images=len(masks))

    def compute_accuracy(assigned):
        return np.mean([sweep.predictions[mask, i] == sweep.labels[i] for i, mask in enumerate(assigned)])

    expected = compute_accuracy(masks) - np.mean([compute_accuracy(order) for order in permutations(masks)])
    assert routing.compute_gain_over_shuffles(np.array(masks), sweep) == pytest.approx(expected, abs=1e-12)


def test_a_router_with_one_mask_gains_exactly_nothing():
    assert routing.compute_gain_over_shuffles(np.full(49, 13), make_random_sweep(0, images=49)) == 0
