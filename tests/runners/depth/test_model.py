import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runners.depth.engines.interface import Examples
from runners.depth.evaluation import compute_cross_entropy, score_network
from runners.depth.model import (
    Network,
    convert_mask_to_gains,
    count_layer_macs,
    count_mask_macs,
    initialise_network,
)

PUBLISHED = (784, 2500, 2000, 1500, 1000, 500, 10)
WIDTHS = (6, 9, 7, 7, 4, 3, 2)


def test_mac_counts_are_the_published_ones():
    assert count_layer_macs(PUBLISHED) == (1_960_000, 5_000_000, 3_000_000, 1_500_000, 500_000, 5_000)
    assert count_mask_macs(PUBLISHED) == 11_965_000
    assert count_mask_macs(PUBLISHED, 1) == count_mask_macs(PUBLISHED, 14)
    assert count_mask_macs(PUBLISHED, 0) / 11_965_000 == pytest.approx(0.16423, abs=5e-6)
    panel = np.mean([count_mask_macs(PUBLISHED, mask) for mask in (3, 5, 6, 9, 10, 12)])
    assert panel / 11_965_000 == pytest.approx(0.5821, abs=5e-5)


def test_initial_weights_are_pytorchs_defaults_and_leave_its_generator_alone():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        linears = [torch.nn.Linear(a, b) for a, b in pairwise(WIDTHS)]
        state = torch.get_rng_state()
        network = initialise_network(WIDTHS, 7)
        assert torch.equal(torch.get_rng_state(), state)
    for layer, linear in zip(network.layers, linears, strict=True):
        assert torch.equal(layer.weight, linear.weight)
        assert torch.equal(layer.bias, linear.bias)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([0, 0.5, 1, 2]), min_size=4, max_size=4), st.booleans(), st.integers(0, 99))
def test_the_forward_pass_follows_the_formula(gains, residual, seed):
    network = initialise_network(WIDTHS, seed, residual=residual)
    stem, *branches, head = [(w.numpy(), b.numpy()) for w, b in network.layers]
    x = np.random.default_rng(seed).random((5, 6), np.float32)
    h = np.maximum(x @ stem[0].T + stem[1], 0)
    for (w, b), gain in zip(branches, gains, strict=True):
        h = np.maximum(h[:, : len(b)] * (residual or gain == 0) + gain * (h @ w.T + b), 0)
    np.testing.assert_allclose(network.forward(torch.tensor(x), gains), h @ head[0].T + head[1], atol=1e-5)


def test_a_skipped_branch_is_never_executed():
    network = initialise_network(WIDTHS, 1)
    network.layers[2].weight.fill_(math.nan)
    assert network.forward(torch.ones(1, 6), convert_mask_to_gains(0b1101)).isfinite().all()
    assert network.forward(torch.ones(1, 6)).isnan().all()


@pytest.mark.parametrize("residual", [True, False])
def test_a_checkpoint_restores_widths_kind_and_weights(residual):
    network = initialise_network(WIDTHS, 1, residual=residual)
    expected, arrays = network.forward(torch.ones(1, 6)), network.to_arrays()
    network.layers[0].weight.zero_()
    restored = Network.from_arrays(arrays)
    assert (restored.widths, restored.residual) == (WIDTHS, residual)
    assert torch.equal(restored.forward(torch.ones(1, 6)), expected)


def test_cross_entropy_resolves_losses_below_float32_rounding():
    loss = compute_cross_entropy(torch.tensor([[20.0, 0.0]]), torch.tensor([0]))
    assert loss.item() == pytest.approx(math.exp(-20), rel=1e-6)


def test_an_infinite_logit_gives_a_nan_score_even_where_the_loss_is_finite():
    network = initialise_network(WIDTHS, 1)
    network.layers[-1].bias[1] = -math.inf
    assert math.isnan(score_network(network, Examples(torch.ones(1, 6), torch.tensor([0]))).ce)
