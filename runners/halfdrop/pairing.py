"""Hash each training run's initial weights, data and random numbers.

Equal hashes show that runs with the same seed had the same inputs, so they can be compared in pairs.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from runners.depth.model import BRANCHES, Network
from runners.depth.training.streams import Draws
from sealbook import Arrays


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return the SHA-256 hex digest of the concatenated bytes of `tensors`."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_get_tensor_bytes(tensor))
    return digest.hexdigest()


class PairingHasher:
    """Hashes one training run's initial weights, data, example order and skipped layers, epoch by epoch."""

    def __init__(self, initial: Network, data_sha256: str) -> None:
        self._fixed_hashes = {
            "initial": hash_tensors(t for layer in initial.layers for t in layer),
            "data": data_sha256,
        }
        self._running_hashes = {name: hashlib.sha256() for name in ("order", "draws", "gates")}
        self._skips = torch.zeros(BRANCHES, dtype=torch.int64)

    def hash_epoch_draws(self, draws: Draws) -> None:
        """Add one epoch's random `draws` to the hashes, and count the steps that skipped each layer."""
        is_kept = draws.steps.gains != 0
        for name, tensor in (("order", draws.permutation), ("draws", draws.uniforms), ("gates", is_kept)):
            self._running_hashes[name].update(_get_tensor_bytes(tensor))
        self._skips += (~is_kept).sum(0)

    def to_arrays(self) -> Arrays:
        """Return the hashes of a training run's initial weights, data and random numbers, as named arrays.

        Each hash is a hex string in a one-element array. The additional array `skips` holds, for each
        skippable layer, the number of training steps that skipped it.
        """
        hashes = self._fixed_hashes | {
            name: digest.hexdigest() for name, digest in self._running_hashes.items()
        }
        return {name: np.array([value]) for name, value in hashes.items()} | {"skips": self._skips.numpy()}


def _get_tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().numpy().data
