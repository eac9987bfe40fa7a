from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import InputError
from registry.formats.arrays import decode_arrays, encode_arrays
from registry.formats.tables import extract_columns


def encode_table(table):
    return encode_arrays(extract_columns("Split", table))


cells = st.sampled_from(
    [st.text(), st.integers(-(2**53), 2**53), st.booleans(), st.floats(allow_nan=False), st.datetimes()]
)


@given(cells.flatmap(lambda cell: st.lists(cell | st.none(), min_size=1)), st.integers(0, 3))
def test_a_column_is_encoded_identically_as_a_list_and_in_any_arrow_layout(values, split_index):
    contiguous = pa.array(values)
    layouts = [
        contiguous,
        pa.chunked_array([contiguous[:split_index], contiguous[split_index:]]),
        contiguous.dictionary_encode(),
    ]
    assert {encode_table(pa.table({"a": layout})) for layout in layouts} == {encode_table({"a": values})}
    decoded = decode_arrays(encode_table({"a": values}))["a"].tolist()
    assert [None if value != value else value for value in decoded] == values


def test_datetimes_are_kept_in_utc_and_their_unit_does_not_matter():
    day = np.array(["2024-03-31", "NaT"], "datetime64[D]")
    in_paris = datetime(2024, 3, 31, 1, tzinfo=timezone(timedelta(hours=1)))
    same = [day.astype("datetime64[ns]"), [date(2024, 3, 31), None], [in_paris, None], pa.array(day)]
    assert {encode_table({"at": column}) for column in same} == {encode_table({"at": day})}
    assert decode_arrays(encode_table({"at": day}))["at"].dtype == "datetime64[us]"
    assert decode_arrays(encode_table({"at": np.array([1], "datetime64[ns]")}))["at"].view("int64") == 1


def test_lists_of_one_length_are_an_array():
    images = np.arange(12, dtype="uint8").reshape(3, 2, 2)
    fixed, variable = pa.list_(pa.list_(pa.uint8(), 2), 2), pa.large_list(pa.list_(pa.uint8()))
    columns = [pa.array(images.tolist(), kind) for kind in (fixed, variable)]
    for column in (*columns, pa.FixedShapeTensorArray.from_numpy_ndarray(images)):
        assert encode_table(pa.table({"x": column})[1:]) == encode_table({"x": images[1:]})
    words = [["a", None], ["b", "c"]]
    assert (
        encode_table({"x": words})
        == encode_table({"x": np.array(words, object)})
        == encode_arrays({"x": np.array(words, object)})
    )


def test_numbered_columns_are_named_by_their_numbers_and_duplicate_names_are_refused():
    assert list(extract_columns("Split", {0: [1], np.int64(1): [2]})) == ["0", "1"]
    for table in ({0: [1], "0": [2]}, pa.table([[1], [2]], names=["0", "0"])):
        with pytest.raises(InputError, match='two columns named "0"'):
            encode_table(table)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([[777], [777], [777, 777]], "another length than the first, at position 2"),
        ([[[777]], [[777, 777]]], "another length than the first, at position 1"),
        ([[777], None], "lacks a list, at position 1"),
        ([np.ones((2, 2)), np.ones((2, 3))], "different shapes"),
        (["777", 777], "int and str values"),
        ([object()], "object values"),
        ([777 * 2**64], "do not fit in 64 bits"),
        ([777 * 2**50, None], "missing values among whole numbers"),
        ([777 * 2**50 + 1, 0.5], "would be rounded"),
        ([777 * 2**54 + 1, 1], "would be rounded"),
        (np.ma.array([777 * 2**50 + 1, 0], mask=[0, 1]), "would be rounded"),
        ([np.uint64(2**64 - 777), 0.5, None], "mixes float and uint64"),
        ([["777", b"777"]], "mixes bytes and str"),
        ([[date(2024, 1, 1), datetime(2024, 1, 1, 12)]], "mixes dates and datetimes"),
        ([Decimal(777)], "Cast it to floats"),
        ([timedelta(777)], "such as seconds"),
        ([{"a": 777}], "a column of each field"),
        ([b"777", None], "type binary"),
        (np.array([777j]), "complex128"),
        (np.array([777], "datetime64[ps]"), "neither microseconds nor nanoseconds"),
        ([datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC)], "with a zone and datetimes without"),
        ([date(2024, 1, 1), datetime(2024, 1, 1, 12)], "mixes dates and datetimes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_column_is_named_with_its_cause_and_no_value(column, cause):
    with pytest.raises(InputError, match=f'column "odd",.*{cause}') as refusal:
        encode_table({"odd": column})
    assert "777" not in str(refusal.value)


@pytest.mark.parametrize("table", [[1, 2], {}, pa.table({}), pa.chunked_array([[1]]), None])
def test_a_value_that_is_not_a_table_is_refused(table):
    with pytest.raises(InputError, match="must be a dict of arrays"):
        encode_table(table)


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_a_masked_entry_is_nan_and_an_empty_mask_changes_no_hash(dtype):
    data = np.array([1, 0, 1], dtype)
    expected = np.array([1, np.nan, 1], "float32" if dtype == "float32" else "float64")
    masked = np.ma.array(data, mask=[0, 1, 0])
    assert encode_table({"x": masked}) == encode_arrays({"x": masked}) == encode_arrays({"x": expected})
    np.testing.assert_array_equal(
        decode_arrays(encode_arrays({"state": {"x": masked}}))["state"]["x"], expected
    )
    assert encode_table({"x": np.ma.array(data, mask=[0, 0, 0])}) == encode_arrays({"x": data})
    assert masked.data.tolist() == data.tolist()


@pytest.mark.parametrize(
    "column", [[2**60, 0.5], [2**63, 1], [1e300, 3], [[True, 2], [0.5, np.inf]], [np.arange(2), np.ones(2)]]
)
def test_a_list_that_numpy_converts_exactly_keeps_its_hash(column):
    assert (
        encode_table({"x": column})
        == encode_arrays({"x": column})
        == encode_arrays({"x": np.asarray(column)})
    )


def test_a_list_that_contains_itself_is_refused():
    column = [1]
    column.append(column)
    with pytest.raises(InputError, match="contain themselves"):
        encode_arrays({"x": column})
