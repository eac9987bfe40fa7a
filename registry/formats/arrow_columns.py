"""Converts one column of a data split from an Arrow type to a NumPy array.

A missing number or boolean becomes NaN, as in pandas. A missing string becomes None, and a missing datetime
becomes NaT.
"""

from datetime import date, datetime
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from registry.errors import InputError
from registry.formats.arrays import mask_missing_values
from registry.formats.conversion import MAX_SAFE_INTEGER, convert_nested_arrays, iter_leaves

_TEXT_TYPE_NAMES = ("string", "large_string", "string_view", "null")
_NON_NULLABLE_TYPE_CHECKS = (pa.types.is_integer, pa.types.is_boolean)
_NULLABLE_TYPE_CHECKS = (pa.types.is_floating, pa.types.is_timestamp, pa.types.is_date)
_SUGGESTIONS_BY_TYPE = {
    "decimal": "Cast it to floats, or to text.",
    "duration": "Give it as a number, such as seconds.",
    "time": "Give it as a number, such as seconds, or as text.",
    "struct": "Make a column of each field, or decode it to an array.",
}


def convert_arrow_column(subject: str, values: Any) -> tuple[NDArray[Any], bool]:
    """Convert the column `values` to a NumPy array by way of Arrow.

    Returns:
        The array, and whether it holds datetimes that had a time zone and are now in UTC.

    Raises:
        InputError: The column cannot be stored. The message starts with `subject`.
    """
    column = _to_chunked_array(subject, values)
    shape, cell_shape = [len(column)], _get_tensor_shape(subject, column.type)
    while _is_list_type((column := _decode_dictionary_or_extension(column)).type):
        shape.append(_get_list_length(subject, column, shape))
        column = pc.list_flatten(column)
    array = _convert_flat_column(subject, column).reshape([shape[0], *cell_shape] if cell_shape else shape)
    if isinstance(values, list):
        _require_lossless_list_conversion(subject, values, array)
    return array, getattr(column.type, "tz", None) is not None


def _to_chunked_array(subject: str, values: Any) -> Any:
    try:
        column = values.to_arrow() if hasattr(values, "to_arrow") else values
        if isinstance(column, list):
            column = convert_nested_arrays(subject, column)
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        raise InputError(f"{subject} {_describe_conversion_error(values)}") from None
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _require_lossless_list_conversion(subject: str, values: list[Any], array: NDArray[Any]) -> None:
    """Raise `InputError` if `array`, which Arrow built from the list `values`, has different values.

    This can happen because Arrow infers one type for the whole list, and silently casts some items of other
    types. `subject` names the column in the error message.
    """
    leaves = list(iter_leaves(convert_nested_arrays(subject, values)))
    leaf_types = {getattr(leaf, "dtype", type(leaf)) for leaf in leaves if leaf is not None}
    if array.dtype.kind != "M" and (len(leaf_types) < 2 or leaf_types in ({int, float}, {str, float})):
        return
    scalars = [s for leaf in leaves for s in (leaf.flat if isinstance(leaf, np.ndarray) else [leaf])]
    flat = array.ravel()
    is_present = ~mask_missing_values(flat)
    present = list(compress(scalars, is_present))
    if array.dtype.kind == "M":
        if len(time_types := set(map(_describe_time_type, present))) > 1:
            raise InputError(f"{subject} mixes {' and '.join(sorted(time_types))}. Use one form.")
        if any(getattr(value, "nanosecond", 0) for value in present):
            raise InputError(
                f"{subject} has Timestamp objects with nanoseconds, which would be truncated. "
                "Convert it with pandas.to_datetime."
            )
    elif [s.item() if isinstance(s, np.generic) else s for s in present] != flat[is_present].tolist():
        names = sorted({getattr(leaf_type, "__name__", str(leaf_type)) for leaf_type in leaf_types})
        raise InputError(f"{subject} mixes {' and '.join(names[:5])} values. Convert them to one type.")


def _describe_time_type(value: object) -> str:
    if isinstance(value, datetime):
        return "datetimes with a zone" if value.tzinfo else "datetimes without a zone"
    return "dates" if isinstance(value, date) else f"values of the type {type(value).__name__}"


def _describe_conversion_error(values: Any) -> str:
    if not isinstance(values, list):
        return f"has the type {getattr(values, 'dtype', type(values).__name__)}, which cannot be stored."
    if any(type(value) is int and not -(2**63) <= value < 2**63 for value in values):
        return "has whole numbers that do not fit in 64 bits. Give them as text."
    type_names = sorted({type(value).__name__ for value in values if value is not None})
    return (
        f"holds {' and '.join(type_names[:5])} values, which make no array. "
        "Give numbers, booleans, text or datetimes, and only one of these in a column."
    )


def _is_list_type(arrow_type: Any) -> bool:
    return bool(
        pa.types.is_list(arrow_type)
        or pa.types.is_large_list(arrow_type)
        or pa.types.is_fixed_size_list(arrow_type)
    )


def _get_tensor_shape(subject: str, arrow_type: Any) -> list[int]:
    """Return the shape of the tensors in an Arrow column whose type is `arrow_type`.

    Return [] if `arrow_type` is not Arrow's fixed-shape tensor type.

    Raises:
        InputError: The tensors have permuted axes. The message refers to the column as `subject`.
    """
    if not isinstance(arrow_type, pa.FixedShapeTensorType):
        return []
    if arrow_type.permutation and arrow_type.permutation != sorted(arrow_type.permutation):
        raise InputError(f"{subject} has tensors with permuted axes. Store them in row-major order.")
    return list(arrow_type.shape)


def _decode_dictionary_or_extension(column: Any) -> Any:
    """Return the Arrow `column` without dictionary encoding or a list-based extension type.

    A dictionary-encoded column is decoded to its values. An extension column that is stored as lists, such as
    a tensor column, is replaced by those lists. Any other column is returned unchanged.
    """
    arrow_type = column.type
    if pa.types.is_dictionary(arrow_type) and not _is_extension_type(arrow_type.value_type):
        if str(arrow_type.value_type) in _TEXT_TYPE_NAMES:  # Arrow cannot look up string views
            column = column.cast(pa.dictionary(arrow_type.index_type, pa.large_string()))
        return column.cast(column.type.value_type)
    if _is_extension_type(arrow_type) and _is_list_type(arrow_type.storage_type):
        return pa.chunked_array([chunk.storage for chunk in column.chunks], arrow_type.storage_type)
    return column


def _is_extension_type(arrow_type: Any) -> bool:
    return isinstance(arrow_type, pa.BaseExtensionType)


def _get_list_length(subject: str, lists: Any, shape: list[int]) -> int:
    lengths = pc.list_value_length(lists).fill_null(-1).to_numpy()
    if (is_irregular := (lengths < 0) | (lengths != lengths[:1])).any():
        position = np.unravel_index(is_irregular.argmax(), shape)[0]
        problem = (
            "lacks a list"
            if lengths[is_irregular.argmax()] < 0
            else "has a list of another length than the first"
        )
        raise InputError(f"{subject} {problem}, at position {position}. Pad its lists to one length.")
    return int(lengths[0]) if len(lengths) else 0


def _convert_flat_column(subject: str, column: Any) -> NDArray[Any]:
    arrow_type = column.type
    if str(arrow_type) in _TEXT_TYPE_NAMES:
        return np.array(column.to_pylist(), dtype=object)
    if not any(is_type(arrow_type) for is_type in (*_NON_NULLABLE_TYPE_CHECKS, *_NULLABLE_TYPE_CHECKS)):
        suggestions = (
            suggestion
            for prefix, suggestion in _SUGGESTIONS_BY_TYPE.items()
            if str(arrow_type).startswith(prefix)
        )
        suggestion = next(suggestions, "Convert it to numbers or text, or leave it out.")
        raise InputError(f"{subject} has the type {arrow_type!s:.100}, which cannot be stored. {suggestion}")
    if column.null_count and any(is_type(arrow_type) for is_type in _NON_NULLABLE_TYPE_CHECKS):
        if any(abs(extreme.as_py() or 0) > MAX_SAFE_INTEGER for extreme in pc.min_max(column).values()):
            raise InputError(
                f"{subject} has missing values among whole numbers that a float cannot hold exactly. "
                "Fill them in, or give the column as text."
            )
        column = column.cast(pa.float64())
    return np.asarray(column.to_numpy())
