"""The data loaders of the image classification studies, layerdrop and halfdrop.

Each loader returns the splits `train`, `validation`, `fit`, `calibration` and `test`; `fit` and `calibration`
are the halves of `validation`. `certification = N` moves the last N training examples into a further split of
that name. The columns are `image` (uint8, [n, height, width]), `label`, and `white`: the pixel value that
scales to 1. Protocols set `identity = ["image"]`, so that two rows with the same image count as the same
example even if their labels differ.
"""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from runners.depth.datasets import download
from runners.depth.datasets.idx import Images, read_idx_directory
from sealbook import Arrays, Data, InputError

SPLIT_SEED = 20260909
HALVES_SEED = 20260910
DIGITS_HOLDOUT_SIZE = 360  # of 1,797, for test, and as many again for validation

RowIndices = NDArray[np.int64]


def idx(path: str | None = None, validation: int | None = None, certification: int = 0) -> Data:
    """Load an image data set in the IDX format, and return its splits.

    Args:
        path: The directory of the four IDX files. With None, MNIST is downloaded.
        validation: The number of training images to use for validation. The default is a sixth of them.
        certification: The number of training images to set aside as the split `certification`. Those that
            also occur in train or validation are dropped.
    """
    train, test = read_idx_directory(
        download.fetch_dataset(download.MNIST) if path is None else Path(path).expanduser()
    )
    count = len(train.labels)
    validation_size = count // 6 if validation is None else validation
    rows = split_development_rows(shuffle_indices(count, SPLIT_SEED), validation_size, certification)
    facts = {}
    if certification:
        rows["certification"] = _drop_rows_duplicating_used_images(
            train, rows["certification"], [*rows["train"], *rows["validation"]]
        )
        facts["certification_repeats_removed"] = certification - len(rows["certification"])
    splits = {name: _build_columns(train, indices, white=255) for name, indices in rows.items()}
    splits["test"] = _build_columns(test, np.arange(len(test.labels)), white=255)
    _check_labels(splits)
    return Data(splits, facts)


def digits(path: str | None = None, certification: int = 0) -> dict[str, Arrays]:
    """Load scikit-learn's 8 x 8 digit images, and return the fixed splits that all studies share.

    Args:
        path: Must be None, because the data comes with scikit-learn.
        certification: The number of training images to set aside as the split `certification`.
    """
    if path is not None:
        raise InputError(
            f"This study uses scikit-learn's digits and cannot read {path}. "
            "Leave out --data, or run the -small or the full study."
        )
    from sklearn.datasets import load_digits  # slow to import, and MNIST does not need it

    bundled = load_digits()
    images = Images(bundled.images.astype(np.uint8), bundled.target.astype(np.uint8))
    development, test = np.split(shuffle_indices(len(images.labels), SPLIT_SEED), [-DIGITS_HOLDOUT_SIZE])
    rows = split_development_rows(development, DIGITS_HOLDOUT_SIZE, certification) | {"test": test}
    return {name: _build_columns(images, indices, white=16) for name, indices in rows.items()}


def shuffle_indices(count: int, seed: int) -> RowIndices:
    """Return a permutation of `range(count)` that depends only on `seed`."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


def split_development_rows(
    shuffled: RowIndices, validation: int, certification: int = 0
) -> dict[str, RowIndices]:
    """Divide the row indices `shuffled` into splits, and return each split's indices by name.

    The last `validation` indices form the validation split, the `certification` indices before them form the
    certification split, and the rest form the train split. The validation rows are also halved into the
    splits `fit` and `calibration`.

    Raises:
        InputError: The size `validation` or `certification` is invalid, or they leave no training rows.
    """
    for name, size, minimum in (("validation", validation, 2), ("certification", certification, 0)):
        if type(size) is not int or size < minimum:
            raise InputError(
                f"The {name} split cannot have {size!r} of the {len(shuffled):,} examples. "
                f"Set data.{name} to a whole number, {minimum} or more."
            )
    if validation + certification >= len(shuffled):
        raise InputError(
            f"{validation:,} validation and {certification:,} certification examples leave none of the "
            f"{len(shuffled):,} to train on. Ask for fewer."
        )
    train, certification_rows, validation_rows = np.split(
        shuffled, [-validation - certification, -validation]
    )
    fit, calibration = np.split(validation_rows[shuffle_indices(validation, HALVES_SEED)], [validation // 2])
    rows = {"train": train, "validation": validation_rows, "fit": fit, "calibration": calibration}
    return rows | ({"certification": certification_rows} if certification else {})


def _drop_rows_duplicating_used_images(images: Images, rows: RowIndices, used: list[int]) -> RowIndices:
    """Return the indices in `rows` whose image differs from every image at the indices `used`.

    This cleans the certification split. The registry refuses to certify an error bound on images that were
    used for training or to select a checkpoint.
    """
    seen = {images.pixels[row].tobytes() for row in used}
    unseen = np.array([images.pixels[row].tobytes() not in seen for row in rows])
    if not unseen.any():
        raise InputError("Every certification image is also in train or validation. Remove the repeats.")
    return rows.compress(unseen)


def _build_columns(images: Images, rows: RowIndices, white: int) -> Arrays:
    return {
        "image": images.pixels[rows],
        "label": images.labels[rows].astype(np.int64),
        "white": np.full(len(rows), white, np.uint8),
    }


def _check_labels(splits: dict[str, Arrays]) -> None:
    """Check that the training data has several classes, and that no split has a class beyond them.

    The classifier's number of outputs is set by the highest label in the splits `train` and `validation`.

    Raises:
        InputError: That highest label is 0, or another of `splits` has a higher label.
    """
    highest = max(splits["train"]["label"].max(), splits["validation"]["label"].max())
    if highest == 0:
        raise InputError("Every training label is 0. Use a data set with two classes or more.")
    for name, split in splits.items():
        if split["label"].max() > highest:
            raise InputError(
                f'Split "{name}" has the label {split["label"].max()}, but the training labels stop at '
                f"{highest}. Use the files of one data set."
            )
