"""The self-test of `TiledNetwork`, which compares its Triton kernel with the plain forward pass."""

import torch

from runners.depth.engines.cuda import use_device
from runners.depth.engines.verification import WIDTHS
from runners.depth.model import FULL_MASK, convert_mask_to_gains, initialise_network
from sealbook import CheckError

MASKS = [*range(FULL_MASK + 1), *[9] * 130]  # one mask's images fill more than a tile
TOLERANCES = {True: 0.02, False: 1e-4}  # of the largest logit, with TF32 and without


def verify_tiled_network(device: torch.device) -> None:
    """Check `TiledNetwork` on `device` against the plain forward pass, for every set of skipped layers.

    Raises:
        CheckError: A logit of the tiny test network differs by more than rounding explains.
    """
    from runners.depth.inference.tiled import TiledNetwork  # the self-test also covers importing Triton

    generator = torch.Generator().manual_seed(0)
    masks = torch.tensor(MASKS)[torch.randperm(len(MASKS), generator=generator)]
    inputs = torch.randn(len(MASKS), WIDTHS[0], generator=generator)
    network = initialise_network(WIDTHS, 0)
    expected = torch.stack(
        [network.forward(inputs, convert_mask_to_gains(mask)) for mask in range(FULL_MASK + 1)]
    )
    expected = expected[masks, torch.arange(len(MASKS))]
    tiled = TiledNetwork(network.copy(device))
    for tf32, tolerance in TOLERANCES.items():
        with use_device(device, tf32=tf32):
            actual = tiled.compute_logits(inputs.to(device), masks.to(device)).cpu()
        relative_error = float((actual - expected).abs().max() / expected.abs().max())
        if not relative_error <= tolerance:
            raise CheckError(
                f"a logit is off by {relative_error:.2%}, where rounding explains {tolerance:.2%}"
            )
