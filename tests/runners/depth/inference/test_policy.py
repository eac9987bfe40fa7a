import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from runners.depth.inference.policy import PerImageMaskNetwork, PolicyNetwork
from runners.depth.inference.router import Router
from runners.depth.model import initialise_network
from tests.runners.depth.inference.cases import compute_logits_per_image, generate_networks, make_inputs


def compute_patch_features(images, patch, white):
    n, height, width = images.shape
    rows, columns = height // patch, width // patch
    patches = images[:, : rows * patch, : columns * patch].reshape(n, rows, patch, columns, patch)
    return (patches.mean(axis=(2, 4), dtype=np.float64) / white).astype(np.float32).reshape(n, -1)


def make_stump_policy(threshold=0.5, **changes):
    root = {"feature": 0, "threshold": threshold, "left": 1, "right": 2} | changes
    return {"kind": "router", "patch": 2, "nodes": [root, {"mask": 3}, {"mask": 12}]}


@pytest.mark.parametrize(
    ("shape", "patch", "white"), [((28, 28), 4, 255), ((8, 8), 2, 16), ((7, 11), 3, 255)]
)
def test_routes_are_those_of_the_fitted_tree(shape, patch, white):
    random = np.random.default_rng(0)
    images = random.integers(0, white + 1, (2000, *shape), dtype=np.uint8)
    x = compute_patch_features(images, patch, white)
    fitted = DecisionTreeRegressor(max_leaf_nodes=12, random_state=0).fit(x[:500], random.random(500))
    tree = fitted.tree_
    splits = zip(tree.feature.tolist(), tree.threshold, tree.children_left, tree.children_right, strict=True)
    nodes = [
        {"mask": index % 16} if a < 0 else {"feature": i, "threshold": t, "left": int(a), "right": int(b)}
        for index, (i, t, a, b) in enumerate(splits)
    ]
    router = Router({"patch": patch, "nodes": nodes}, shape, white)
    assert router.route_images(torch.tensor(images)).tolist() == (fitted.apply(x) % 16).tolist()


@given(st.integers(0, 255))
def test_a_feature_at_its_threshold_goes_left_compared_in_float64(level):
    image = torch.full((1, 2, 2), level, dtype=torch.uint8)
    feature = float(np.float32(level / 255))
    assert Router(make_stump_policy(feature), (2, 2), 255).route_images(image).item() == 3
    assert (
        Router(make_stump_policy(float(np.nextafter(feature, -1))), (2, 2), 255).route_images(image).item()
        == 12
    )


@settings(max_examples=25, deadline=None)
@given(generate_networks(), st.lists(st.integers(0, 15), min_size=1, max_size=30))
def test_each_image_gets_the_logits_of_its_assigned_mask(network, masks):
    inputs, masks = make_inputs(network, len(masks)), torch.tensor(masks)
    logits = PerImageMaskNetwork(network, batch=3).compute_logits(inputs, masks)
    torch.testing.assert_close(logits, compute_logits_per_image(network, inputs, masks))


@pytest.mark.parametrize(
    ("spec", "masks"),
    [
        (make_stump_policy(), [3, 12, 3]),
        ({"kind": "router", "patch": 2, "nodes": [{"mask": 5}]}, [5, 5, 5]),
        ({"kind": "static", "mask": 0}, [0, 0, 0]),
    ],
)
def test_a_policy_runs_from_its_json(spec, masks):
    network = initialise_network((4, 9, 8, 7, 6, 5, 3), 2)
    images = torch.tensor([10, 200, 90], dtype=torch.uint8).repeat_interleave(4).view(3, 2, 2)
    inputs = images.flatten(1) / 255
    policy = PolicyNetwork(network, spec, (2, 2), 255)
    assert policy.assign_masks(images).tolist() == masks
    torch.testing.assert_close(
        policy.compute_logits(inputs, images), compute_logits_per_image(network, inputs, torch.tensor(masks))
    )
    assert policy.compute_logits(inputs[:0], images[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (make_stump_policy(left=0), "not a tree"),
        (make_stump_policy(right=7), "points to node 7"),
        (make_stump_policy(feature=1), "feature 1, outside 0 to 0"),
        (make_stump_policy() | {"patch": 3}, "patch size 3"),
        ({"kind": "static", "mask": 16}, "mask 16"),
        ({"kind": "cascade"}, "cascade"),
    ],
)
def test_a_malformed_policy_is_refused_with_its_cause(spec, cause):
    with pytest.raises(ValueError, match=cause):
        PolicyNetwork(initialise_network((4, 9, 8, 7, 6, 5, 3), 2), spec, (2, 2), 255)


def test_scaled_images_are_refused():
    with pytest.raises(ValueError, match="unscaled uint8"):
        Router(make_stump_policy(), (2, 2), 255).route_images(torch.zeros(1, 2, 2))
