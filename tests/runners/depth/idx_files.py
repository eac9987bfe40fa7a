"""Small IDX data sets for tests."""

import gzip
import struct

import numpy as np

NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def encode_idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


def make_idx_arrays(train=60, test=12, shape=(4, 5), classes=3):
    """Return four random arrays, in the order of `NAMES`."""
    rng = np.random.default_rng(0)
    return [
        array
        for count in (train, test)
        for array in (rng.integers(0, 256, (count, *shape), np.uint8), np.arange(count) % classes)
    ]


def write_idx_files(directory, arrays=None, *, rename=str, compress=False):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in zip(NAMES, arrays or make_idx_arrays(), strict=True):
        (directory / rename(name)).write_bytes(
            gzip.compress(encode_idx(array)) if compress else encode_idx(array)
        )
    return directory
