"""The 1,797 handwritten digits that come with scikit-learn, from the UCI set by E. Alpaydin and C. Kaynak."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits


def load() -> dict[str, dict[str, NDArray]]:
    pixels, digit = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    ids = np.array([f"digits-{i}" for i in range(len(digit))])
    parts = np.split(np.random.default_rng(0).permutation(len(digit)), [1000, 1300])
    return {
        split: {"id": ids[rows], "pixels": pixels[rows], "digit": digit[rows]}
        for split, rows in zip(["train", "validation", "test"], parts, strict=True)
    }
