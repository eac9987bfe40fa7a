"""Converts values to a NumPy array without changing any of them.

`np.asarray` alone is lossy: it drops masks and trailing NULs, converts numbers that are mixed with strings to
strings, and rounds 64-bit integers that are mixed with floats or nulls. For input that `np.asarray` converts
exactly, this module must produce the same dtype and bytes, because stored hashes depend on them.

Error messages never quote a value, since the data may be held out.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.errors import InputError
from registry.formats.tensors import is_narrow_float, to_numpy_compatible

MAX_SAFE_INTEGER = 2**53  # float64 holds every integer up to this magnitude

_SEQUENCES = (list, tuple, deque)


class LossyConversionError(InputError):
    """Converting the values to one array would change some of them."""


def convert_to_array(subject: str, value: Any) -> NDArray[Any]:
    """Convert `value` to a NumPy array without changing any element.

    The masked entries of a masked array become NaN, NaT or None.

    Raises:
        LossyConversionError: The conversion would change an element. The message refers to `value` as
            `subject`.
    """
    if isinstance(value, np.ma.MaskedArray):
        return _fill_masked_entries(subject, value)
    if isinstance(value, np.ndarray) or hasattr(value, "detach"):
        return np.asarray(to_numpy_compatible(value))
    if isinstance(value, _SEQUENCES):
        return _convert_sequence_to_array(subject, value)
    if hasattr(value, "chunks") and hasattr(getattr(value, "type", None), "index_type"):
        # Arrow converts each null of a chunked dictionary array to one of the dictionary's values.
        value = value.cast(value.type.value_type)
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return np.asarray(value, dtype=object)
    if array.dtype != object and (columns := _list_columns(value)):
        for column in columns:
            _require_lossless_cast(subject, convert_to_array(subject, column), array.dtype)
    elif getattr(getattr(value, "dtype", None), "kind", None) != "f" and _may_have_rounded_integers(array):
        _require_lossless_leaves(subject, value, array.dtype)
    return array


def convert_nested_arrays(subject: str, values: Any) -> Any:
    """Replace each masked array, series or table inside the nested sequences `values` with an ndarray.

    `values` itself is not modified. It is returned as it is if nothing needs to be replaced, and otherwise
    new nested lists are returned.

    Args:
        subject: The name by which error messages refer to `values`.
    """
    if not any(map(_needs_numpy_conversion, _find_leaf_types(values))):
        return values

    def convert_arrays_recursively(item: Any) -> Any:
        if isinstance(item, _SEQUENCES):
            return list(map(convert_arrays_recursively, item))
        return convert_to_array(subject, item)[()] if _needs_numpy_conversion(type(item)) else item

    return convert_arrays_recursively(values)


def iter_leaves(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the items of the nested sequences `values`, depth first.

    Lists, tuples, deques and arrays of dtype object are expanded. Any other array is yielded whole.
    """
    for item in values:
        if isinstance(item, _SEQUENCES):
            yield from iter_leaves(item)
        elif isinstance(item, np.ndarray) and item.dtype == object:
            yield from iter_leaves(item.flat)
        else:
            yield item


def _convert_sequence_to_array(subject: str, values: Any) -> NDArray[Any]:
    values = convert_nested_arrays(subject, values)
    # NumPy's own string type would pad every string to the longest.
    if any(issubclass(item_type, str) for item_type in set(map(type, values))):
        return np.asarray(values, dtype=object)
    array = np.asarray(values)
    if array.dtype.kind == "U":
        return np.asarray(values, dtype=object)
    if array.dtype.kind == "M" or _may_have_rounded_integers(array):
        _require_lossless_leaves(subject, values, array.dtype)
    return array


def _find_leaf_types(values: Any) -> set[type]:
    """Return the types of the non-sequence items in the nested sequences `values`.

    Raises:
        ValueError: The nesting exceeds NumPy's limit of 64 dimensions. This limit also stops the search if a
            list contains itself.
    """
    leaf_types: set[type] = set()
    sequences = [values]
    for _ in range(64):
        item_types = set(map(type, chain.from_iterable(sequences)))
        sequence_types = {item_type for item_type in item_types if issubclass(item_type, _SEQUENCES)}
        leaf_types |= item_types - sequence_types
        if not sequence_types:
            return leaf_types
        items = chain.from_iterable(sequences)
        sequences = list({id(item): item for item in items if type(item) in sequence_types}.values())
    raise ValueError("it is nested too deeply, or contains itself")


def _needs_numpy_conversion(item_type: type) -> bool:
    if issubclass(item_type, np.ndarray | np.generic):
        return issubclass(item_type, np.ma.MaskedArray)
    return hasattr(item_type, "__array__") and not hasattr(item_type, "detach")


def _fill_masked_entries(subject: str, masked: np.ma.MaskedArray[Any, Any]) -> NDArray[Any]:
    array = np.asarray(masked)
    if array.dtype.names or not np.ma.is_masked(masked):
        return array
    mask, kind = np.ma.getmaskarray(masked), array.dtype.kind
    if kind in "biu":
        _require_lossless_cast(subject, array[~mask], np.dtype(np.float64))
        filled = array.astype(np.float64)
    else:
        filled = array.astype(object if kind in "SUT" else array.dtype)
    filled[mask] = None if filled.dtype == object else "NaT" if kind in "Mm" else np.nan
    return filled


def _list_columns(value: Any) -> list[Any]:
    """Return the columns of a pandas, Polars or Arrow table, or the fields of a Polars struct."""
    if hasattr(value, "to_frame") and hasattr(getattr(value, "dtype", None), "fields"):
        value = value.struct.unnest() if value.dtype.fields else None
    if hasattr(value, "get_columns"):
        return list(value.get_columns())
    if not hasattr(type(value), "columns"):
        return []
    return [column for _, column in value.items()] if hasattr(value, "items") else list(value.columns)


def _may_have_rounded_integers(array: NDArray[Any]) -> bool:
    if array.dtype != np.float64 or not array.size:
        return False
    return bool(max(np.fmax.reduce(array, axis=None), -np.fmin.reduce(array, axis=None)) >= MAX_SAFE_INTEGER)


def _require_lossless_leaves(subject: str, value: Any, dtype: np.dtype[Any]) -> None:
    """Raise `LossyConversionError` if casting any scalar or array in `value` to `dtype` would change it.

    `subject` names `value` in the error message.
    """
    if value is None or type(value) is float:
        return
    if isinstance(value, int) and dtype.kind == "f":
        if float(value) != value:
            raise _build_rounding_error(subject)
    elif isinstance(value, np.ndarray | np.generic | int) or hasattr(value, "detach"):
        _require_lossless_cast(subject, np.asarray(to_numpy_compatible(value)), dtype)
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        items = value.to_pylist() if hasattr(value, "to_pylist") else value
        for item in items.values() if isinstance(items, Mapping) else items:
            _require_lossless_leaves(subject, item, dtype)


def _require_lossless_cast(subject: str, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
    if array.dtype == dtype or is_narrow_float(array.dtype):
        return
    if array.dtype == object and dtype.kind == "f" and set(map(type, array.flat)) <= {bool, type(None)}:
        return  # booleans with nulls
    kinds = {array.dtype.kind, dtype.kind}
    if not (kinds <= set("biuf") or kinds == {"M"}):
        raise LossyConversionError(
            f"{subject} mixes values of the types {array.dtype} and {dtype}. Convert them to one type."
        )
    if array.dtype.kind not in "iuM":
        return
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
        is_exact = np.array_equal(cast.astype(array.dtype), array, equal_nan=True)
    if dtype.kind == "M" and not is_exact:
        raise LossyConversionError(f"{subject} has datetimes outside the range of {dtype}. Use one unit.")
    # Casting a float back saturates on some CPUs, which would hide the rounding of the largest integer.
    if not is_exact or (dtype.kind == "f" and (cast >= float(np.iinfo(array.dtype).max + 1)).any()):
        raise _build_rounding_error(subject)


def _build_rounding_error(subject: str) -> LossyConversionError:
    return LossyConversionError(
        f"{subject} has integers beyond 2**53, which would be rounded to float64 because they are mixed with "
        "missing values, floats or integers of another type. "
        "Give them as one int64 or uint64 array without missing values, or as text."
    )
