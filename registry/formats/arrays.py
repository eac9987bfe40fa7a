"""Encodes dicts of arrays as safetensors files, and decodes them. This table shows how values are stored.

| Value | Stored under the name | As |
|---|---|---|
| numbers, booleans | NAME | themselves |
| text | text:NAME | the UTF-8 bytes of its JSON, in which a missing text is null |
| datetimes | __metadata__:datetime64[UNIT]:NAME | 64-bit integers |
| a split's files | __metadata__:sha256:NAME | the 32 bytes of each file's hash |
| non-array values | __metadata__:outline | the UTF-8 bytes of the JSON that `nesting.py` defines |

Release 0.1.0 already reserved "text:" and "__metadata__", so no name in its files collides with these.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry import limits
from registry.errors import InputError
from registry.formats import array_file, nesting
from registry.formats.array_file import CHUNK_BYTES, ArrayFile, LazyTensor
from registry.formats.conversion import convert_to_array
from registry.formats.tensors import is_narrow_float, is_on_device

Arrays = dict[str, NDArray[Any]]
type _Storable = NDArray[Any] | LazyTensor  # a `LazyTensor` represents values that are still on a GPU

_TEXT_PREFIX, _RESERVED_PREFIX = "text:", "__metadata__"
_OUTLINE_NAME, _FILES_PREFIX = f"{_RESERVED_PREFIX}:outline", f"{_RESERVED_PREFIX}:sha256:"
_MAX_BATCH_TEXTS = 1 << 14


def to_numeric_or_string_array(subject: str, value: Any) -> NDArray[Any]:
    """Convert `value` to an array of numbers, booleans or (with dtype object) strings.

    A numeric result is C-contiguous and has the native byte order.

    Raises:
        InputError: `value` cannot be converted to such an array. The message refers to the value as
            `subject`.
    """
    array = to_column_array(subject, value)
    return array if array.dtype == object else array.astype(array.dtype.newbyteorder("="), "C", copy=False)


def to_column_array(subject: str, value: Any) -> NDArray[Any]:
    """Convert `value` to an array of numbers, booleans or strings. `subject` names it in error messages.

    Unlike `to_numeric_or_string_array`, this keeps the memory layout and the byte order, which avoids a copy.
    """
    array = _to_array_or_raise(subject, value)
    return (
        array.astype(np.float32, order="C")
        if is_narrow_float(array.dtype)
        else _require_numeric_or_string_dtype(subject, array)
    )


def mask_missing_values(array: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a boolean mask of the elements of `array` that are None, NaN or NaT."""
    if array.dtype == object:
        return np.array([item is None for item in array.flat], dtype=bool).reshape(array.shape)
    return np.asarray(np.isnan(array))


def build_array_file(values: Mapping[Any, Any], file_columns: Collection[str] = ()) -> ArrayFile:
    """Return an object that generates, on demand, the bytes of a safetensors file of the dict `values`.

    If every value can be converted to an array, the file stores a flat dict of arrays. Otherwise it also
    stores the nested structure of `values`, which `decode_arrays` restores.

    Args:
        file_columns: If `values` is a data split whose examples are files, the names of the columns that hold
            the SHA-256 hashes of those files.

    Raises:
        InputError: A key of `values` starts with a reserved prefix, such as "text:", or a value cannot be
            stored.
    """
    if not isinstance(values, Mapping):
        raise InputError(f'Expected a dict of arrays, such as {{"x": x}}, not {type(values).__name__}.')
    if (arrays := _try_convert_arrays(values)) is not None:
        for name in arrays:
            if limits.validate_name("an array's name", name).startswith((_TEXT_PREFIX, _RESERVED_PREFIX)):
                raise InputError(f'The array name "{name}" is reserved. Choose another.')
        prefixed_arrays = {
            _FILES_PREFIX + name if name in file_columns else name: array for name, array in arrays.items()
        }
        return ArrayFile(to_stored_tensors(prefixed_arrays))
    outline, leaves = nesting.flatten_nested_values(values)
    arrays = {path: _convert_leaf_to_array(path, value) for path, value in leaves.items()}
    return ArrayFile(to_stored_tensors(arrays) | {_OUTLINE_NAME: LazyTensor.from_bytes(outline)})


def encode_arrays(values: Mapping[Any, Any], file_columns: Collection[str] = ()) -> bytes:
    """Serialize the dict `values` as a safetensors file, and return its bytes.

    The whole file is built in memory, so use `build_array_file` for large values.

    Args:
        file_columns: If `values` is a data split, the names of the columns that hold SHA-256 hashes of files.
    """
    return b"".join(build_array_file(values, file_columns).iter_chunks())


def decode_arrays(content: bytes | memoryview) -> Arrays:
    """Return the dict of arrays, or the nested values, that the safetensors file `content` stores.

    Numeric arrays share memory with `content` if it is writable, and are copies otherwise.
    """
    arrays, outline = {}, None
    for name, array in array_file.read_tensors(content).items():
        if name == _OUTLINE_NAME:
            outline = array.tobytes()
        elif name.startswith(_TEXT_PREFIX):
            arrays[name.removeprefix(_TEXT_PREFIX)] = np.array(
                json.loads(str(array.data, "utf-8")), dtype=object
            )
        elif name.startswith(_FILES_PREFIX):
            arrays[name.removeprefix(_FILES_PREFIX)] = array
        elif name.startswith(_RESERVED_PREFIX):
            _, dtype, column_name = name.split(":", 2)
            arrays[column_name] = array.view(dtype)
        else:
            arrays[name] = array
    return arrays if outline is None else dict(nesting.unflatten_nested_values(outline, arrays))


def normalize_columns(columns: Arrays, file_columns: Collection[str] = ()) -> Arrays:
    """Return a data split's `columns` as they would be after being stored and loaded again.

    The result has the same values and column order as that of `decode_arrays`, but no file is encoded.

    Args:
        file_columns: The names of the columns that hold SHA-256 hashes of files.
    """
    names_by_stored_name = {
        _get_stored_name(_FILES_PREFIX + name if name in file_columns else name, column): name
        for name, column in columns.items()
    }
    return {name: _join_surrogate_pairs(columns[name]) for _, name in sorted(names_by_stored_name.items())}


def list_file_columns(content: bytes | memoryview) -> list[str]:
    """Return the names of the columns that hold hashes of files, in the safetensors file `content`.

    `content` is a stored data split. Only its header is parsed.
    """
    entries, _ = array_file.parse_header(content)
    return sorted(name.removeprefix(_FILES_PREFIX) for name in entries if name.startswith(_FILES_PREFIX))


def to_stored_tensors(arrays: Mapping[str, _Storable]) -> dict[str, LazyTensor]:
    """Convert `arrays` to the tensors of a safetensors file, keyed by their names in that file.

    The names of text and datetime arrays get a prefix that identifies how they are encoded.
    """
    return {_get_stored_name(name, array): _to_tensor(array) for name, array in arrays.items()}


def iter_row_batches(column: NDArray[Any]) -> Iterator[slice]:
    """Yield slices that divide the rows of the text or datetime array `column` into batches.

    Each batch has at least one row. A batch of several rows is limited to roughly a megabyte of text.
    """
    step = max(1, _MAX_BATCH_TEXTS // max(1, column[:1].size))
    for start in range(0, len(column), step):
        rows, boundaries = column[start : start + step], []
        if rows.dtype == object and rows.size:
            lengths = np.array([len(text or "") for text in rows.ravel().tolist()])
            megabytes = lengths.reshape(len(rows), -1).sum(axis=1).cumsum() // CHUNK_BYTES
            boundaries = (np.flatnonzero(np.diff(megabytes)) + 1).tolist()
        yield from (
            slice(start + first, start + last)
            for first, last in zip([0, *boundaries], [*boundaries, len(rows)], strict=True)
        )


def _try_convert_arrays(values: Mapping[Any, Any]) -> dict[str, _Storable] | None:
    if not all(isinstance(name, str) for name in values):
        return None
    try:
        return {name: _to_storable_array("The array", value) for name, value in values.items()}
    except InputError:
        return None


def _convert_leaf_to_array(path: str, value: Any) -> _Storable:
    try:
        return _to_storable_array("", value)
    except InputError as error:
        redacted_message = error.without_values or str(error)
        raise InputError(
            f'Array "{path[1:]:.200}"{error}', without_values=f"An array{redacted_message}"
        ) from None


def _to_storable_array(subject: str, value: Any) -> _Storable:
    if is_on_device(value):
        # An empty tensor of the same dtype passes or fails the same checks, and needs no transfer from the
        # GPU.
        tensor, dtype = value.detach(), _to_storable_array(subject, value.new_empty(0).cpu()).dtype
        return LazyTensor.from_blocks(
            dtype, tuple(tensor.shape), lambda index: _to_array_or_raise("A tensor", tensor[index])
        )
    array = _to_array_or_raise(subject, value)
    if is_narrow_float(array.dtype) or array.dtype.kind == "M":
        return array
    is_object_array = isinstance(value, np.ndarray) and array.dtype == object
    if is_object_array and all(item is None or isinstance(item, str) for item in array.flat):
        return array
    return _require_numeric_or_string_dtype(subject, array)


def _to_array_or_raise(subject: str, value: Any) -> NDArray[Any]:
    try:
        return convert_to_array(subject, value)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library raises its own exception types from `__array__`
        raise InputError.quoting(f"{subject} is not an array", f": {str(error).rstrip('.')}") from None


def _require_numeric_or_string_dtype(subject: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        return array
    if array.dtype.kind in "OUT" and all(isinstance(item, str) for item in array.flat):
        return array.astype(object)
    raise InputError(f"{subject} must hold only real numbers, booleans or text; its dtype is {array.dtype}.")


def _get_stored_name(name: str, array: _Storable) -> str:
    if array.dtype == object:
        return _TEXT_PREFIX + name
    return f"{_RESERVED_PREFIX}:{array.dtype.name}:{name}" if array.dtype.kind == "M" else name


def _to_tensor(array: _Storable) -> LazyTensor:
    if isinstance(array, LazyTensor):
        return array
    if array.dtype == object:
        return LazyTensor(
            np.dtype(np.uint8),
            (sum(map(len, _iter_json_chunks(array))),),
            partial(_iter_json_chunks, array),
        )
    if array.dtype.kind == "M":
        return LazyTensor.from_array(array.view(np.dtype(np.int64).newbyteorder(array.dtype.byteorder)))
    return LazyTensor.from_array(array)


def _iter_json_chunks(texts: NDArray[Any]) -> Iterator[bytes]:
    """Yield the bytes of `json.dumps(texts.tolist())`, one batch of rows at a time."""
    if not texts.ndim:
        yield json.dumps(texts.item()).encode()
        return
    yield b"["
    for rows in iter_row_batches(texts):
        yield b", " * (rows.start > 0) + json.dumps(texts[rows].tolist())[1:-1].encode()
    yield b"]"


def _join_surrogate_pairs(column: NDArray[Any]) -> NDArray[Any]:
    """Return `column` with each surrogate pair joined into one character, as a JSON round trip does."""
    if column.dtype == object and any(
        text and not text.isascii() and nesting.SURROGATE_PAIR.search(text) for text in column.flat
    ):
        return np.array(json.loads(json.dumps(column.tolist())), dtype=object)
    return column
