"""Each value of a column arrives exactly, or the column is refused by name.

The expected values are the Python objects from which each library's column was built.
"""

import math
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry import InputError
from registry.formats.arrays import decode_arrays, encode_arrays, to_numeric_or_string_array
from registry.formats.tables import extract_columns

INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
EPOCH = datetime(1970, 1, 1)
PARIS = ZoneInfo("Europe/Paris")


def generate_integers(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    boundaries = [n for n in (low, high, 2**24 + 1, 2**53, 2**53 + 1, -(2**53) - 1) if low <= n <= high]
    return st.sampled_from(boundaries) | st.integers(low, high)


TEXTS = st.sampled_from(["a\0", "\0", "", "1", "nan", " é "]) | st.text(max_size=3)
DATETIMES = st.datetimes(datetime(1950, 1, 1), datetime(2030, 1, 1))
ZONED = DATETIMES.map(lambda value: value.replace(tzinfo=UTC).astimezone(PARIS))
DURATIONS = st.timedeltas(timedelta(0), timedelta(9))
# By name: the Arrow type, the NumPy dtype, pandas' nullable dtype, and the values.
COLUMN_TYPES = {
    **{
        name: (pa.type_for_alias(name), name, name.title().replace("Ui", "UI"), generate_integers(name))
        for name in INTEGER_TYPES
    },
    "float16": (pa.float16(), "float16", "float16", st.floats(width=16)),
    "float32": (pa.float32(), "float32", "Float32", st.floats(width=32)),
    "float64": (pa.float64(), "float64", "Float64", st.floats()),
    "bool": (pa.bool_(), "bool", "boolean", st.booleans()),
    "string": (pa.string(), "T", "string", TEXTS),
    "bytes": (pa.binary(), object, object, st.binary(max_size=3)),
    "decimal": (pa.decimal128(9, 2), object, object, st.decimals(-99, 99, places=2)),
    "date": (pa.date32(), "datetime64[D]", object, st.dates()),
    "time": (pa.time64("us"), object, object, st.times()),
    "datetime": (pa.timestamp("us"), "datetime64[us]", "datetime64[us]", st.datetimes()),
    "datetime_ns": (pa.timestamp("ns"), "datetime64[ns]", "datetime64[ns]", DATETIMES),
    "zoned": (pa.timestamp("us", "Europe/Paris"), object, "datetime64[us, Europe/Paris]", ZONED),
    "duration": (pa.duration("us"), "timedelta64[us]", "timedelta64[us]", DURATIONS),
}
UNSUPPORTED_TYPES = {"bytes", "decimal", "time", "duration"}
MIXED_SCALARS = st.one_of(
    st.none(),
    st.just(np.ma.masked),
    st.booleans(),
    st.floats(),
    generate_integers("int64"),
    generate_integers("uint64"),
    st.floats(width=16).map(np.float16),
    st.floats(width=32).map(np.float32),
    *(generate_integers(name).map(getattr(np, name)) for name in ("int8", "int64", "uint64")),
)
MIXED_TIMES = st.one_of(
    st.none(),
    st.integers(0, 9),
    st.dates(),
    DATETIMES,
    ZONED,
    DATETIMES.map(lambda value: value.replace(tzinfo=timezone(timedelta(hours=-3)))),
    st.integers(0, 10**18).map(pd.Timestamp),
    st.dates().map(np.datetime64),
    st.integers(0, 10**18).map(lambda count: np.datetime64(count, "ns")),
    st.integers(0, 9).map(lambda count: np.timedelta64(count, "D")),
)
MIXED_TEXTS = st.one_of(TEXTS, st.sampled_from([None, np.ma.masked, math.nan, 1, True, b"a", Decimal("0.1")]))


def normalize_value(value):
    """Return a form in which `==` is exact: None if missing, and a time as nanoseconds since 1970 in UTC."""
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        return [normalize_value(item) for item in value]
    if value is None or value is np.ma.masked or value != value:
        return None
    if isinstance(value, np.ndarray):
        return normalize_value(value[()])
    if isinstance(value, np.datetime64):
        unit = {"D": 86400 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}[np.datetime_data(value)[0]]
        return "time", int(value.astype("int64")) * unit
    if isinstance(value, pd.Timestamp):
        return "time", value.value
    if isinstance(value, datetime):
        elapsed = value.replace(tzinfo=None) - EPOCH - (value.utcoffset() or timedelta(0))
        return "time", elapsed // timedelta(microseconds=1) * 1000
    if isinstance(value, date):
        return normalize_value(datetime(value.year, value.month, value.day))
    return value.item() if isinstance(value, np.generic) else value


def load_table(table):
    return decode_arrays(encode_arrays(extract_columns("Split", table)))["feature"]


def check_round_trip(convert, source, values, *, may_refuse=True):
    try:
        actual = convert(source)
    except InputError as error:
        assert may_refuse and "feature" in str(error), (source, error)
    else:
        assert normalize_value(actual) == normalize_value(values), source


def check_entry_points(column, values, *, may_refuse=True):
    """The conversions behind a loader's dict, `job.save` and `job.checkpoint`, and `job.scores`."""
    check_round_trip(load_table, {"feature": column}, values, may_refuse=may_refuse)
    check_round_trip(
        lambda source: decode_arrays(encode_arrays(source))["feature"], {"feature": column}, values
    )
    check_round_trip(lambda source: to_numeric_or_string_array("feature", source), column, values)


def build_masked_array(values, dtype):
    placeholder = next(value for value in values if value is not None)
    data = np.array([placeholder if value is None else value for value in values], dtype)
    return np.ma.array(data, mask=[value is None for value in values])


@pytest.mark.parametrize("type_name", COLUMN_TYPES)
@settings(max_examples=6)
@given(data=st.data())
def test_a_typed_column_arrives_exactly_or_is_refused_by_name(type_name, data):
    arrow_type, numpy_dtype, pandas_dtype, scalars = COLUMN_TYPES[type_name]
    present = data.draw(st.lists(scalars, min_size=1, max_size=3))
    for values in (present, data.draw(st.permutations([*present, None]))):
        is_large = any(type(value) is int and abs(value) > 2**53 for value in values)
        may_refuse = type_name in UNSUPPORTED_TYPES or (is_large and None in values)
        arrow = pa.array(values, arrow_type)
        chunked = pa.chunked_array([arrow[:1], arrow[1:]])
        masked = build_masked_array(values, numpy_dtype)
        series = [pd.Series(values, dtype=dtype) for dtype in (pandas_dtype, pd.ArrowDtype(arrow_type))]
        columns = [arrow, chunked, pl.Series(arrow), *series, masked]
        if not type_name.startswith("float"):
            columns += [arrow.dictionary_encode(), chunked.dictionary_encode(), series[0].astype("category")]
            columns += [pd.Series(pd.arrays.ArrowExtensionArray(chunked.dictionary_encode()))]
        for column in columns:
            check_entry_points(column, values, may_refuse=may_refuse)
        check_entry_points(values, values, may_refuse=may_refuse or is_large)
        check_entry_points(pd.Series(values, dtype=object), values, may_refuse=may_refuse or is_large)
        table = pa.table({"feature": chunked})
        for source in (table, pl.from_arrow(table), series[0].to_frame("feature")):
            check_round_trip(load_table, source, values, may_refuse=may_refuse)

        rows = [values, values]
        nested = pa.array(rows, pa.list_(arrow_type))
        fixed_size = pl.Series(pa.array(rows, pa.list_(arrow_type, len(values))))
        for column in (rows, nested, fixed_size, [masked, masked], [series[0], series[0]]):
            check_entry_points(column, rows)
        check_round_trip(load_table, pa.table({"feature": nested}), rows, may_refuse=may_refuse)
        check_round_trip(load_table, pd.DataFrame({"feature": pd.Series([masked, masked])}), rows)


@pytest.mark.parametrize(
    "scalars", [MIXED_SCALARS, MIXED_TIMES, MIXED_TEXTS], ids=["numbers", "times", "texts"]
)
@settings(max_examples=100)
@given(data=st.data())
def test_a_mixed_list_arrives_exactly_or_is_refused_by_name(scalars, data):
    values = data.draw(st.lists(scalars, min_size=2, max_size=3))
    check_entry_points(values, values)
    check_entry_points([values], [values])


@settings(max_examples=50)
@given(st.data(), st.lists(st.sampled_from(list(COLUMN_TYPES)), min_size=2, max_size=2))
def test_a_table_as_one_column_arrives_exactly_or_is_refused_by_name(data, type_names):
    row = [data.draw(COLUMN_TYPES[name][-1] | st.none()) for name in type_names]
    arrays = [pa.array([value], COLUMN_TYPES[name][0]) for name, value in zip(type_names, row, strict=True)]
    table = pa.table(arrays, names=["first", "second"])
    for column in (table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        check_entry_points(column, [row])
