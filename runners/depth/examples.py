"""Convert a stored split to the network's input tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from runners.depth.engines.interface import Examples


def to_examples(split: Mapping[str, NDArray[Any]], device: torch.device | str = "cpu") -> Examples:
    """Return the images and labels of `split` as tensors on `device`, flattened and scaled to [0, 1].

    The images are copied to the device as uint8, and converted to floats there.
    """
    pixels, white, labels = (torch.tensor(split[name], device=device) for name in ("image", "white", "label"))
    return Examples(pixels.flatten(1).float().div_(white[:, None]), labels)


def take_first_examples(examples: Examples, count: int) -> Examples:
    """Return the first `count` of `examples`, or all if there are fewer."""
    return Examples(examples.inputs[:count], examples.labels[:count])
