import gzip
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from registry import InputError
from runners.depth.datasets.idx import read_idx_array, read_idx_directory
from tests.runners.depth.idx_files import NAMES, encode_idx, make_idx_arrays, write_idx_files


def assert_reads_default_arrays(directory):
    train, test = read_idx_directory(directory)
    for actual, expected in zip(
        (train.pixels, train.labels, test.pixels, test.labels), make_idx_arrays(), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("subdirectory", "rename", "compress"),
    [
        ("", str, False),
        ("", "{}.gz".format, True),
        ("", "{}.gz".format, False),
        ("", str, True),
        ("", lambda name: name.replace("-idx", ".idx"), False),
        ("", lambda name: f"{name}.gz".upper(), True),
        ("", lambda name: "emnist-digits-" + name.replace("t10k", "test"), False),
        ("raw", str, False),
        ("FashionMNIST/raw", "{}.gz".format, True),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, subdirectory, rename, compress):
    write_idx_files(tmp_path / "my [data]" / subdirectory, rename=rename, compress=compress)
    assert_reads_default_arrays(tmp_path / "my [data]")


def test_compressed_duplicates_and_unrelated_files_are_ignored(tmp_path):
    raw = write_idx_files(write_idx_files(tmp_path / "MNIST/raw"), rename="{}.gz".format, compress=True)
    (raw / f"._{NAMES[0]}").write_bytes(b"Finder's notes")
    (raw / "README").write_text("digits")
    (raw / "train-images.idx3-ubyte").mkdir()
    assert_reads_default_arrays(tmp_path)


def test_two_data_sets_are_named_and_neither_is_picked(tmp_path):
    write_idx_files(tmp_path / "MNIST/raw")
    write_idx_files(tmp_path / "KMNIST/raw")
    with pytest.raises(InputError, match=r"several data sets: KMNIST/raw/\*, MNIST/raw/\*"):
        read_idx_directory(tmp_path)


def test_a_path_without_a_complete_data_set_is_rejected_with_the_cause(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_idx_directory(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no IDX files"):
        read_idx_directory(tmp_path)
    (write_idx_files(tmp_path) / NAMES[3]).unlink()
    with pytest.raises(InputError, match=f"lacks {NAMES[3]}"):
        read_idx_directory(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        read_idx_directory(tmp_path / NAMES[0])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda good: b"", "ends inside its header"),
        (lambda good: good[:-7], "truncated after 1,193 of the 1,200 values"),
        (lambda good: good + b"\n", "has more than the 1,200 values"),
        (lambda good: gzip.compress(good)[:-30], "truncated or damaged gzip"),
        (lambda good: gzip.compress(good)[:-8] + bytes(8), "truncated or damaged gzip"),
        (lambda good: b"<html>Not found</html>", "not an IDX file of images"),
        (lambda good: encode_idx(make_idx_arrays()[1]), "not an IDX file of images"),
        (lambda good: good[:4] + struct.pack(">3I", 2**32 - 1, 28, 28), "may hold from 1 to"),
        (lambda good: encode_idx(np.zeros((0, 4, 5))), "may hold from 1 to"),
        (lambda good: encode_idx(np.zeros((59, 4, 5))), "59 images, but .* 60 labels"),
        (lambda good: encode_idx(np.zeros((60, 5, 4))), "are 5 x 4, but .* are 4 x 5"),
    ],
)
def test_a_corrupt_file_is_named_with_the_cause(tmp_path, corrupt, message):
    path = write_idx_files(tmp_path) / NAMES[0]
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=message) as error:
        read_idx_directory(tmp_path)
    assert NAMES[0] in str(error.value)


@settings(max_examples=30, deadline=None)
@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3)), st.booleans(), st.data())
def test_a_file_round_trips_and_no_prefix_of_it_passes(tmp_path_factory, images, pack, data):
    path = tmp_path_factory.mktemp("idx") / "images"
    content = gzip.compress(encode_idx(images)) if pack else encode_idx(images)
    path.write_bytes(content)
    np.testing.assert_array_equal(read_idx_array(path, 3), images)
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(InputError):
        read_idx_array(path, 3)
