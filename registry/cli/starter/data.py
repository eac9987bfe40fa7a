"""The study's data: the Wisconsin breast cancer set that comes with scikit-learn."""

import numpy as np
from sklearn.datasets import load_breast_cancer

from sealbook import Arrays


def load() -> dict[str, Arrays]:
    x, y = load_breast_cancer(return_X_y=True)
    # An ID comes from the source, before any shuffle, and names the data set so that no other shares it.
    ids = np.array([f"breast-cancer-{row}" for row in range(len(y))])
    train, validation, test = np.split(np.random.default_rng(0).permutation(len(y)), [329, 449])
    x = (x - x[train].mean(axis=0)) / x[train].std(axis=0)
    splits = {"train": train, "validation": validation, "test": test}
    return {name: {"id": ids[rows], "x": x[rows], "y": y[rows]} for name, rows in splits.items()}
