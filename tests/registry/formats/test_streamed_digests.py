"""Compares digests that are computed in batches with a slow reference that hashes one cell at a time."""

import math
import struct
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from registry import InputError
from registry.formats import arrays, digest_spool, example_digests_v2
from tests.registry.memory import MB, measure_peak_bytes

WORD_MODULUS = 2**64
TEXTS = [None, "", "A17", "a  b", "7", "07", "0.5", "2301.12345", "2020-01-01", "É", "\ud83d" + "\ude00"]
numbers = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes()
cells = hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)


def compute_splitmix64(word):
    word = (word + 0x9E3779B97F4A7C15) % WORD_MODULUS
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % WORD_MODULUS
    word = (word ^ word >> 27) * 0x94D049BB133111EB % WORD_MODULUS
    return word ^ word >> 31


def digest_value(value):
    if isinstance(value, float):
        value = value if value.is_integer() else math.nan if math.isnan(value) else float(np.float32(value))
        if not (value.is_integer() and -(2**63) <= value < 2**63):
            return compute_splitmix64(int.from_bytes(struct.pack("<d", value), "little") ^ 0xA0761D6478BD642F)
    return compute_splitmix64(int(value) if value >= 0 else (int(value) + WORD_MODULUS) ^ 0xD6E8FEB86659FD93)


def digest_cell(cell):
    values = [digest_value(value) for value in np.ravel(cell).tolist()]
    weighted = sum(value * (compute_splitmix64(index) | 1) for index, value in enumerate(values))
    return values[0] if len(values) == 1 else compute_splitmix64(weighted % WORD_MODULUS)


@settings(max_examples=150)
@given(hnp.arrays(numbers, cells.map(lambda cell: (3, *cell))), st.sampled_from([1, 2, 1 << 15]))
def test_numbers_have_the_digests_of_their_definition(column, chunk):
    with mock.patch.object(example_digests_v2, "_CHUNK_VALUES", chunk):
        assert example_digests_v2.digest_numeric_column(column).tolist() == [
            digest_cell(cell) for cell in column
        ]


@st.composite
def generate_column(draw):
    shape = (7, *draw(cells))
    texts = hnp.arrays(object, shape, elements=st.sampled_from(TEXTS), fill=st.nothing())
    times = hnp.arrays("int32", shape).map(lambda seconds: seconds.astype("M8[s]").astype("M8[us]"))
    return np.asfortranarray(draw(hnp.arrays(numbers, shape) | texts | times))


@settings(max_examples=100)
@given(
    st.dictionaries(st.sampled_from(["a", "u", "Z", "text"]), generate_column(), min_size=1),
    st.integers(1, 4),
)
def test_a_loaders_columns_in_small_batches_give_the_file_of_the_stored_split(columns, batch_size):
    with mock.patch.object(example_digests_v2, "_SAMPLE_SIZE", 3):
        expected = example_digests_v2.encode_digest_file(arrays.encode_arrays(columns))
        with (
            mock.patch.multiple(example_digests_v2, _CHUNK_VALUES=batch_size, _MAX_BATCH_ROWS=batch_size),
            mock.patch.object(arrays, "_MAX_BATCH_TEXTS", batch_size),
            mock.patch.object(digest_spool, "_IN_MEMORY_BYTES", 100),
            example_digests_v2.build_digest_file(arrays.normalize_columns(columns)) as file,
        ):
            assert b"".join(file.iter_chunks()) == expected


@pytest.mark.parametrize(
    "create_columns",
    [
        lambda: {"x": np.full((2, 3_000_000), 2.0**30 + 1)},
        lambda: {"x": np.ones((3000, 4000), np.float32).T},
        lambda: {"x": np.ones(6_000_000, np.uint8)},
        lambda: {"x": np.array(["Long" * 3000] * 4000, object)},
    ],
)
def test_digests_take_little_memory_whatever_the_shape(create_columns):
    def consume_digests():
        with example_digests_v2.build_digest_file(columns) as file:
            assert sum(map(len, file.iter_chunks())) > 8 * len(columns["x"])

    columns = create_columns()
    assert measure_peak_bytes(consume_digests) < 25 * MB


def test_a_temporary_directory_that_cannot_hold_the_digests_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    monkeypatch.setattr(digest_spool, "_IN_MEMORY_BYTES", 1)
    with pytest.raises(InputError, match=r"gone.*\nSet TMPDIR"):
        example_digests_v2.encode_digest_file(arrays.encode_arrays({"x": [1, 2]}))
