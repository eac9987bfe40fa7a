"""Write scikit-learn's handwritten digits as images/SPLIT/DIGIT/NUMBER.png."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

digits = load_digits()
parts = np.split(np.random.default_rng(0).permutation(len(digits.target)), [1000, 1300])
for split, rows in zip(["train", "validation", "test"], parts, strict=True):
    for row in rows:
        directory = Path(__file__).parent / "images" / split / str(digits.target[row])
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[row] * 255 / 16).astype(np.uint8)).save(directory / f"{row:04}.png")
