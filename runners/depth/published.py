"""The data loader for replications of published studies, whose authors had already used MNIST's test set."""

import hashlib
from dataclasses import replace

from runners.depth.data import idx
from sealbook import Data

SEEN_BEFORE = "MNIST's test set was used in the published study that this one repeats"

# SHA-256 prefixes of every hundredth MNIST test image, starting with the first. One digest of the whole set
# would miss a copy that was shortened or shuffled.
_MNIST_HASH_PREFIXES = """
    8f6a418c9a63 0dbc7a800679 c311db9d681e 7fd55c86b25f 1e60472ae685 faeca0b9262f 4ea35bb13e3b
    c9210538471b e6374b6e4fb9 ddbc984e3ce0 1c68a38eeccf d5f8ec3ae168 bbd53f6c2198 fe35d9fad9b9
    71a9371c3464 c389ba27f31d 7c108d838c37 90f35ed8ce00 11fe95232971 692240ffd051 748008e0037d
    cab1f2112d42 5091b70095c9 72963b2a397d 8d0e50ccc4ee 26c1f0b0091d 6b0b28cddb9e f65b6b30788b
    b7297f8a4600 38d3969249fe c7ef72fc7bb4 01f16f3ab7b6 dff0c24a8339 be7ae14b8ccc ce25b532ae3f
    b0993d936fa3 c58c4260d904 7de39ac58565 a54e8565607c f2d8a9043550 7a775b00eacd d40b7221dc73
    5e76bef75ae7 b9b57badc583 90b55a837f51 74b218185342 41f6164a1be5 01b0d1626f02 ebcff559b9bb
    99919ac7d9fb b8713d83fefd c2932d689f51 f8b3a640cbec 373b93a09dc0 3f7a3ce4e333 56bd311acec7
    e218b0d694c4 3fe51c663f38 e2ef7aa64004 4f236a0151a0 59e69afed924 eef55ce91aea 9ba492ff6178
    e6cde1b60429 d32e60fdb718 32866d92e797 aa9b01fc04c5 d6e7515712c2 39e6896f4697 bf1413b0511e
    e102954cb60a 7850bef5c9ac abf17bcaef7b 07e972b66d42 0dc89d77f229 75007815c081 8fb567c656d2
    1c0aa110d909 27164015ca90 c7ec0a916361 80422c52674c 0c970f83a6a0 bd431140b197 75407bb3999e
    92198943f945 c6d1cb25343f c842d682adc4 4da6bd17bd6e 138315b4a14d 70c88cb22f92 664a14691ddd
    72173e7613ad 929b9cc962e6 b0f9493d0e32 2b8a01b50fb8 4c1ab01bf7d6 19dae34ed25b d13d7c8b3efc
    c31b8e899717 3dddf176891a
"""


def load(path: str | None = None, validation: int | None = None, certification: int = 0) -> Data:
    """Load an image data set in the IDX format, and return its splits, noting any earlier use of them.

    If the test split contains MNIST's test images, the result's `seen_before` says that a published study has
    already used them.

    Args:
        path: The directory of the four IDX files. With None, MNIST is downloaded.
        validation: The number of training images to use for validation. The default is a sixth of them.
        certification: The number of training images to set aside as the split `certification`.
    """
    data = idx(path, validation, certification)
    hash_prefixes = {
        hashlib.sha256(image.tobytes()).hexdigest()[:12] for image in data.splits["test"]["image"]
    }
    return (
        data
        if hash_prefixes.isdisjoint(_MNIST_HASH_PREFIXES.split())
        else replace(data, seen_before=SEEN_BEFORE)
    )
