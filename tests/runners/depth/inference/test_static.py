import pytest
import torch
from hypothesis import given, settings
from torch.utils.flop_counter import FlopCounterMode

from runners.depth.inference.static import compute_fixed_mask_logits, count_required_macs
from runners.depth.model import convert_mask_to_gains, initialise_network
from tests.runners.depth.inference.cases import FULL_WIDTHS, generate_networks, make_inputs


@settings(max_examples=25, deadline=None)
@given(generate_networks())
def test_leaving_out_cropped_columns_keeps_the_logits(network):
    inputs = make_inputs(network, 7)
    for mask in range(16):
        expected = network.forward(inputs, convert_mask_to_gains(mask))
        torch.testing.assert_close(compute_fixed_mask_logits(network, inputs, mask, batch=3), expected)


@pytest.mark.parametrize(
    ("mask", "macs"),
    [(0, 784 * 500 + 5_000), (10, 784 * 2000 + 2000 * 1000 + 500_000 + 5_000), (15, 11_965_000)],
)
def test_skipped_branches_and_cropped_columns_are_never_computed(mask, macs):
    network = initialise_network(FULL_WIDTHS, 0)
    with FlopCounterMode(display=False) as counter:
        compute_fixed_mask_logits(network, make_inputs(network, 1), mask)
    assert counter.get_total_flops() == 2 * macs
    assert count_required_macs(FULL_WIDTHS, mask) == macs


@pytest.mark.parametrize("mask", [-1, 16])
def test_a_mask_that_does_not_exist_is_refused(mask):
    with pytest.raises(ValueError, match="from 0 to 15"):
        count_required_macs(FULL_WIDTHS, mask)
