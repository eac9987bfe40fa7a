"""Converts a data split from the table type that a data loader returns to a dict of NumPy arrays.

The result does not depend on which library the table came from. `conversion.py` converts the columns that
NumPy can read as numbers or text, and Arrow converts the others. Error messages give row positions and never
values, since the split may be held out.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry import limits
from registry.errors import InputError
from registry.formats.arrays import Arrays, to_column_array, to_numeric_or_string_array
from registry.formats.conversion import LossyConversionError, convert_to_array

# Arrow and `datasets` turn a data frame's unnamed index into such a column, which is not data.
_INDEX_COLUMN_PATTERN = re.compile(r"__index_level_\d+__")
_UTC_METADATA = {"zone": "UTC"}


def extract_columns(location: str, table: Any) -> Arrays:
    """Return the columns of `table` as NumPy arrays, by name.

    Args:
        location: Names the split in error messages.
        table: A dict of arrays, a pandas, Polars or Arrow table, or a Hugging Face `Dataset`.

    Raises:
        InputError: `table` is none of these, has no columns, or has a column that cannot be stored.
    """
    is_frame = hasattr(table, "items") and hasattr(table, "columns")
    is_dict_like = is_frame or isinstance(table, Mapping)
    columns: Arrays = {}
    for key, values in table.items() if is_dict_like else _list_arrow_columns(location, table):
        number = None if isinstance(key, str) else limits.to_int64_or_none(key)
        name = limits.validate_name(
            f"{location}: the name of a column", key if number is None else str(number)
        )
        if name in columns:
            raise InputError(f'{location} has two columns named "{name}". Rename or drop one of them.')
        subject = f'{location}, column "{name}",'
        columns[name] = (
            _convert_column_to_array(subject, values)
            if is_dict_like
            else _convert_column_via_arrow(subject, values)
        )
    if not columns:
        raise _build_table_type_error(location, "It has no columns.")
    return columns


def was_converted_to_utc(times: NDArray[Any]) -> bool:
    """Return whether `extract_columns` converted the datetime column `times` from a time zone to UTC.

    The answer is kept in the dtype's metadata, which is lost when the array is stored and loaded again.
    """
    return times.dtype.metadata == _UTC_METADATA


def _build_table_type_error(location: str, cause: str) -> InputError:
    return InputError(
        f'{location} must be a dict of arrays, such as {{"x": x, "y": y}}, a pandas, Polars or Arrow table, '
        f"or a Hugging Face Dataset. {cause}"
    )


def _list_arrow_columns(location: str, table: Any) -> list[tuple[str, Any]]:
    import pyarrow as pa

    type_name = type(table).__name__
    if hasattr(table, "get_columns"):  # Polars: convert by column, so that an error can name the column
        return [(series.name, series) for series in table.get_columns()]
    if hasattr(table, "with_format") and hasattr(table, "num_rows") and hasattr(table, "format"):
        table = _convert_dataset_to_arrow(location, table)
    # A streaming dataset exports the same interface, and may have no end.
    if hasattr(table, "__arrow_c_stream__") and type_name != "IterableDataset":
        with suppress(pa.ArrowException):
            table = pa.table(table)
    if not isinstance(table, pa.Table):
        raise _build_table_type_error(location, f"Its type is {type_name}.")
    return [
        pair
        for pair in zip(table.column_names, table.columns, strict=True)
        if not _INDEX_COLUMN_PATTERN.fullmatch(pair[0])
    ]


def _convert_dataset_to_arrow(location: str, dataset: Any) -> Any:
    """Return the selected rows and columns of a Hugging Face `dataset` as an Arrow table.

    The dataset's underlying table cannot be used directly, because it still has the rows that `select`,
    `filter` and `train_test_split` exclude. `location` names the split in error messages.
    """
    dataset_format = dataset.format
    if dataset_format["type"] == "custom":
        raise InputError(f"{location} is a Dataset with a transform, which is not stored. Apply it with map.")
    return dataset.with_format(
        "arrow", columns=None if dataset_format["output_all_columns"] else dataset_format["columns"]
    )[:]


def _convert_column_to_array(subject: str, values: Any) -> NDArray[Any]:
    try:
        return to_column_array(subject, values)
    except LossyConversionError:
        raise
    except InputError:
        if (
            hasattr(values, "detach")
            or hasattr(values, "columns")
            or not hasattr(values, "__len__")
            or isinstance(values, Mapping | set | bytes)
        ):
            raise
    if isinstance(values, np.ma.MaskedArray):
        values = convert_to_array(subject, values)
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return _normalize_datetimes(subject, values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "OT" and values.ndim != 1:
        flat = _convert_column_to_array(subject, values.ravel())
        return flat.reshape(*values.shape, *flat.shape[1:])
    dtype = getattr(values, "dtype", None)
    if isinstance(values, list | tuple) or (isinstance(dtype, np.dtype) and dtype.kind in "OT"):
        values = list(values)
        # Arrow rejects multidimensional cells
        if values and all(getattr(item, "ndim", 0) > 1 for item in values):
            return _stack_cells(subject, values)
    return _convert_column_via_arrow(subject, values)


def _stack_cells(subject: str, cells: list[Any]) -> NDArray[Any]:
    arrays = [to_numeric_or_string_array(subject, cell) for cell in cells]
    for position, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise InputError(f"{subject} has arrays of different shapes, at positions 0 and {position}.")
    return to_numeric_or_string_array(subject, arrays)


def _convert_column_via_arrow(subject: str, values: Any) -> NDArray[Any]:
    from registry.formats import arrow_columns  # pyarrow is slow to import, and most loaders do without it

    array, has_zone = arrow_columns.convert_arrow_column(subject, values)
    if array.dtype.kind != "M":
        return array
    times = _normalize_datetimes(subject, array)
    return times.view(np.dtype(times.dtype, metadata=_UTC_METADATA)) if has_zone else times


def _normalize_datetimes(subject: str, times: NDArray[Any]) -> NDArray[Any]:
    """Cast the datetimes `times` to microseconds, or to nanoseconds if microseconds would lose precision.

    Table libraries have different default units, and the stored data must not depend on the library.
    `subject` names the column in error messages.
    """
    for unit in ("us", "ns"):
        with suppress(OverflowError):
            cast = times.astype(f"datetime64[{unit}]")
            if np.array_equal(cast.astype(times.dtype), times, equal_nan=True):
                return cast
    raise InputError(f"{subject} has datetimes that fit neither microseconds nor nanoseconds in 64 bits.")
