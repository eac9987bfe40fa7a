import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from runners.depth.inference.sweep import compute_all_mask_logits, compute_all_mask_logits_from_stem
from runners.depth.model import Layer, Network, convert_mask_to_gains, initialise_network
from tests.runners.depth.inference.cases import FULL_WIDTHS, generate_networks, make_inputs


@settings(max_examples=25, deadline=None)
@given(generate_networks())
def test_every_mask_matches_a_separate_forward_pass(network):
    inputs = make_inputs(network, 11)
    expected = torch.stack([network.forward(inputs, convert_mask_to_gains(mask)) for mask in range(16)])
    torch.testing.assert_close(compute_all_mask_logits(network, inputs, batch=4), expected)


@pytest.mark.parametrize("residual", [True, False])
def test_mask_15_is_the_ordinary_forward_bit_for_bit(residual):
    network = initialise_network((784, 125, 100, 75, 50, 25, 10), 1, residual=residual)
    inputs = make_inputs(network, 300)
    expected = torch.cat([network.forward(rows) for rows in inputs.split(128)])
    assert torch.equal(compute_all_mask_logits(network, inputs, batch=128)[15], expected)


def test_a_precomputed_stem_output_acts_like_an_identity_stem_and_is_not_modified():
    network = initialise_network((6, 9, 8, 7, 6, 5, 3), 2)
    inputs = make_inputs(network, 10)
    identity = Network((Layer(torch.eye(9, 6), torch.zeros(9)), *network.layers[1:]), residual=True)
    stem = F.pad(inputs, (0, 3))
    expected = torch.stack([identity.forward(inputs, convert_mask_to_gains(mask)) for mask in range(16)])
    torch.testing.assert_close(compute_all_mask_logits_from_stem(network, stem, batch=4), expected)
    assert torch.equal(stem[:, :6], inputs)


def test_each_shared_prefix_is_computed_once():
    network = initialise_network(FULL_WIDTHS, 0)
    with FlopCounterMode(display=False) as counter:
        compute_all_mask_logits(network, make_inputs(network, 1))
    macs = 1_960_000 + 5_000_000 + 2 * 3_000_000 + 4 * 1_500_000 + 8 * 500_000 + 16 * 5_000
    assert counter.get_total_flops() == 2 * macs


def test_no_images_give_no_logits():
    network = initialise_network((6, 9, 8, 7, 6, 5, 3), 2)
    assert compute_all_mask_logits(network, make_inputs(network, 0)).shape == (16, 0, 3)
