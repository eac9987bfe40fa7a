"""Small networks, and a slow reference implementation of masked inference."""

import torch
from hypothesis import strategies as st

from runners.depth.model import convert_mask_to_gains, initialise_network

FULL_WIDTHS = (784, 2500, 2000, 1500, 1000, 500, 10)


@st.composite
def generate_networks(draw):
    hidden = sorted(draw(st.lists(st.integers(1, 40), min_size=5, max_size=5)), reverse=True)
    widths = (draw(st.integers(1, 50)), *hidden, draw(st.integers(2, 11)))
    return initialise_network(widths, draw(st.integers(0, 99)), residual=draw(st.booleans()))


def make_inputs(network, n):
    return torch.rand(n, network.widths[0], generator=torch.Generator().manual_seed(n))


def compute_logits_per_image(network, inputs, masks):
    rows = zip(inputs, masks.tolist(), strict=True)
    return torch.cat([network.forward(x[None], convert_mask_to_gains(mask)) for x, mask in rows])
