import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from registry import InputError
from runners.depth import data
from runners.depth.examples import to_examples
from tests.runners.depth.idx_files import make_idx_arrays, write_idx_files


def test_the_mnist_split_has_the_published_hashes():
    rows = data.split_development_rows(data.shuffle_indices(60_000, data.SPLIT_SEED), 10_000)
    sha256 = {
        name: hashlib.sha256(chosen.astype("<i8").tobytes()).hexdigest() for name, chosen in rows.items()
    }
    assert sha256["train"] == "1083febc455815d0a5d7e9a387b9744d8b456a344b7088c7a9ca1235dade5fdf"
    assert sha256["validation"] == "90bec5b643d05f06c9863616b685340f4bdb8a5647dbd51ecf30523f138d9b98"
    assert rows["fit"][:3].tolist() == rows["validation"][[9050, 5225, 7537]].tolist()
    assert len(rows["fit"]) == len(rows["calibration"]) == 5000


def test_real_mnist_has_the_published_digit_counts(real_data):
    splits = data.idx(str(real_data / "mnist")).splits
    counts = [1022, 1078, 983, 991, 1029, 933, 1000, 1041, 948, 975]
    assert np.bincount(splits["validation"]["label"]).tolist() == counts
    assert splits["train"]["image"].shape == (50_000, 28, 28)
    assert splits["test"]["label"][:5].tolist() == [7, 2, 1, 0, 4]


@given(st.integers(2, 30), st.integers(0, 30), st.integers(1, 30))
def test_certification_is_taken_from_train_and_changes_no_other_split(validation, certification, train):
    shuffled = data.shuffle_indices(train + validation + certification, 1)
    default_rows = data.split_development_rows(shuffled, validation)
    rows = data.split_development_rows(shuffled, validation, certification)
    assert len(rows["train"]) == train
    assert [*rows["train"], *rows.get("certification", []), *rows["validation"]] == shuffled.tolist()
    assert sorted([*rows["fit"], *rows["calibration"]]) == sorted(rows["validation"])
    assert all(
        rows[name].tolist() == default_rows[name].tolist() for name in ("validation", "fit", "calibration")
    )
    assert "certification" not in default_rows


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"validation": 1}, "data.validation to a whole number, 2 or more"),
        ({"validation": 0.2}, "data.validation to a whole number"),
        ({"certification": -1}, "data.certification to a whole number, 0 or more"),
        ({"certification": 50}, "leave none of the 60 to train on"),
    ],
)
def test_impossible_split_sizes_are_refused(tmp_path, sizes, message):
    with pytest.raises(InputError, match=message):
        data.idx(str(write_idx_files(tmp_path)), **sizes)


def test_labels_outside_the_training_range_are_rejected(tmp_path):
    arrays = make_idx_arrays()
    arrays[3][0] = 9
    with pytest.raises(InputError, match='"test" has the label 9, but the training labels stop at 2'):
        data.idx(str(write_idx_files(tmp_path, arrays)))
    with pytest.raises(InputError, match="two classes or more"):
        data.idx(str(write_idx_files(tmp_path, make_idx_arrays(classes=1))))


def test_repeated_images_are_dropped_from_certification_and_counted(tmp_path):
    arrays, rows = (
        make_idx_arrays(),
        data.split_development_rows(data.shuffle_indices(60, data.SPLIT_SEED), 10, 5),
    )
    images, certified = arrays[0], rows["certification"]
    images[certified[:2]] = images[[rows["train"][0], rows["validation"][0]]]
    loaded = data.idx(str(write_idx_files(tmp_path, arrays)), certification=5)
    np.testing.assert_array_equal(loaded.splits["certification"]["image"], images[certified[2:]])
    assert loaded.facts == {"certification_repeats_removed": 2}
    images[:] = 0
    with pytest.raises(InputError, match="Every certification image is also in train"):
        data.idx(str(write_idx_files(tmp_path, arrays)), certification=5)


def test_idx_pixels_are_flattened_and_divided_by_255(tmp_path):
    examples = to_examples(data.idx(str(write_idx_files(tmp_path))).splits["test"])
    assert torch.equal(examples.inputs, torch.tensor(make_idx_arrays()[2]).reshape(12, 20).float() / 255)
    assert examples.labels.tolist() == [0, 1, 2] * 4


def test_digits_fall_into_disjoint_splits_and_scale_to_one():
    splits = data.digits(certification=77)
    parts = [splits[name]["image"] for name in ("train", "certification", "fit", "calibration", "test")]
    assert [len(part) for part in parts] == [1000, 77, 180, 180, 360]
    assert len(np.unique(np.concatenate(parts), axis=0)) == 1797
    assert to_examples(splits["train"]).inputs.max() == 1


def test_digits_refuse_a_path_that_they_would_ignore():
    with pytest.raises(InputError, match="Leave out --data"):
        data.digits("mnist")
