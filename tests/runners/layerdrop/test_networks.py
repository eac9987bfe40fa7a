"""The probes and the layer sweep, compared with slow reference implementations."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from analyses.layerdrop.logits import compute_cross_entropy_slope
from registry import CheckError
from runners.depth.engines.interface import Examples
from runners.depth.model import initialise_network
from runners.layerdrop.displacements import (
    compute_gradient_norm,
    compute_row_angles,
    measure_layer_skip_effects,
)
from runners.layerdrop.latency import time_inference_passes
from runners.layerdrop.layers import compute_layer_outcomes
from runners.layerdrop.outcomes import Outcomes, check_outcomes_match
from runners.layerdrop.precision import EmulatedTF32, cast_network, to_tf32
from runners.layerdrop.probes import compute_scaled_branch_logits


def make_network_and_examples(pixels=9, residual=True):
    generator = torch.Generator().manual_seed(0)
    network = cast_network(
        initialise_network((pixels, 12, 10, 8, 7, 6, 3), 1, residual=residual), torch.float64
    )
    inputs = torch.rand(20, pixels, generator=generator, dtype=torch.float64)
    return network, Examples(inputs, torch.arange(20) % 3)


@pytest.mark.parametrize(("pixels", "residual"), [(9, True), (16, True), (9, False)])
def test_each_layer_mask_is_the_forward_pass_that_its_bits_describe(pixels, residual):
    network, examples = make_network_and_examples(pixels, residual)
    inputs, labels = examples.inputs, examples.labels
    actual = compute_layer_outcomes(network, examples)
    assert (actual.predictions[:32] == -1).all()
    for mask in range(32, 64):
        padded = torch.cat([inputs, torch.zeros(20, 12)], dim=1)[:, :12]
        h = F.relu(F.linear(inputs, *network.layers[0]) if mask & 1 else padded)
        for branch in (1, 2, 3, 4):
            h = network.apply_branch(branch, h, mask >> branch & 1)
        logits = F.linear(h, *network.layers[5])
        assert actual.predictions[mask].tolist() == logits.argmax(1).tolist()
        assert actual.ce[mask] == pytest.approx(F.cross_entropy(logits, labels, reduction="none").numpy())


def test_displacements_agree_with_deletion_backpropagation_and_small_steps():
    network, examples = make_network_and_examples()
    actual = measure_layer_skip_effects(network, examples, [1e-6], seed=0)
    full = network.forward(examples.inputs)
    assert torch.equal(actual.skipped[1], network.forward(examples.inputs, (1, 0, 1, 1)))
    torch.testing.assert_close(actual.differences[:, :, 0], actual.exact, atol=1e-8, rtol=0)
    # Only the head follows the last branch, so the first-order prediction is the whole change.
    torch.testing.assert_close(actual.exact[3, 0], actual.skipped[3] - full)
    slopes = compute_cross_entropy_slope(full.numpy(), examples.labels.numpy(), actual.exact[:, 0].numpy())
    assert slopes == pytest.approx(actual.autograd.numpy())


def test_the_steepest_slope_is_the_per_image_gradient_norm_times_the_displacement_norm():
    network, examples = make_network_and_examples()
    actual = measure_layer_skip_effects(network, examples, [0.01], seed=0)
    h = F.relu(F.linear(examples.inputs, *network.layers[0]))
    for branch in (1, 2, 3, 4):
        h, q = network.apply_branch(branch, h), network.apply_branch(branch, h, 0)
        for image in (0, 7, 11):
            state = leaf = h[[image]].requires_grad_()
            for later in range(branch + 1, 5):
                state = network.apply_branch(later, state)
            F.cross_entropy(F.linear(state, *network.layers[5]), examples.labels[[image]]).backward()
            expected = leaf.grad.norm() * (q - h)[image].norm()
            assert actual.steepest[branch - 1, image].item() == pytest.approx(expected.item())
    assert (actual.autograd.abs() <= actual.steepest).all()


def test_a_confident_image_keeps_the_true_classs_part_of_its_gradient():
    # The gradient is (-p, p), with p = exp(-60). Ordinary backpropagation gives (0, p).
    logits = torch.tensor([[60.0, 0.0]], dtype=torch.float64, requires_grad=True)
    actual = compute_gradient_norm(logits, torch.tensor([0]), logits)
    assert actual.item() == pytest.approx(math.sqrt(2) * math.exp(-60), rel=1e-12, abs=0)


def test_the_gaussian_direction_is_as_long_as_the_deletion():
    network = cast_network(initialise_network((9, 6, 6, 6, 6, 6, 6), 1), torch.float64)
    network.layers[5].weight.copy_(torch.eye(6))
    deletion, gaussian = measure_layer_skip_effects(
        network, make_network_and_examples()[1], [0.01], seed=0
    ).exact[3]
    torch.testing.assert_close(gaussian.norm(dim=1), deletion.norm(dim=1))
    assert not torch.allclose(gaussian, deletion)


def test_an_angle_to_a_zero_vector_is_nan_and_a_tiny_angle_is_accurate():
    actual = compute_row_angles(torch.tensor([[1.0, 0]] * 3), torch.tensor([[0, 5], [1, 1e-6], [0, 0]]))
    assert actual.tolist() == pytest.approx([math.pi / 2, 1e-6, math.nan], rel=1e-5, nan_ok=True)


def test_tf32_has_the_significand_of_half_precision():
    values = torch.linspace(-9, 9, 1000)  # none so near zero that half precision runs out of exponent
    assert torch.equal(to_tf32(values), values.half().float())


def test_emulated_tf32_rounds_both_factors_but_not_the_bias_and_keeps_derivatives():
    nearly_one = torch.tensor([[1 + 2**-12]], requires_grad=True)
    with EmulatedTF32():
        output = F.linear(nearly_one, 2 * nearly_one.detach(), torch.tensor([2**-15]))
    assert (output.item(), torch.autograd.grad(output, nearly_one)[0].item()) == (2 + 2**-15, 2)


def test_fractional_gains_cover_fifteen_points_and_boost_by_survival():
    network, examples = make_network_and_examples()
    actual = compute_scaled_branch_logits(
        network, examples.inputs, [0.25, 0.5, 0.75], survival=[1, 0.8, 1, 1]
    )
    points = actual["points"].tolist()
    assert len(points) == 15
    for point in ([1, 1, 0.25, 1], [0.75] * 4):
        assert torch.equal(actual["logits"][points.index(point)], network.forward(examples.inputs, point))
    assert torch.equal(actual["boosted"][1], network.forward(examples.inputs, (1, 1.25, 1, 1)))


@pytest.mark.parametrize(("prediction", "ce"), [(1, 0.5), (0, 0.50004), (0, math.nan)])
def test_one_changed_prediction_or_a_drifting_ce_fails_the_check(prediction, ce):
    recorded = Outcomes(np.array([0]), np.array([0.5]))
    check_outcomes_match(Outcomes(np.array([0]), np.array([0.50002])), recorded, "The state")
    with pytest.raises(CheckError, match="The state"):
        check_outcomes_match(Outcomes(np.array([prediction]), np.array([ce])), recorded, "The state")


def test_every_method_warms_up_twice_gets_the_same_batches_and_rotates_in_order():
    calls = []
    methods = {name: lambda rows, name=name: calls.append(f"{name}{rows.start}") for name in "abc"}
    seconds = time_inference_passes(
        methods, [slice(0, 5), slice(5, 10)], 2, rotation=2, device=torch.device("cpu")
    )
    assert " ".join(calls) == "a0 a0 b0 b0 c0 c0 " + "c0 c5 a0 a5 b0 b5 " + "a0 a5 b0 b5 c0 c5"
    assert [len(passes) for passes in seconds.values()] == [2] * 3
