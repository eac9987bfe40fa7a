"""Writes safetensors files in chunks, and reads them without copying their data.

The output is identical to that of `safetensors.numpy.save`, which is not used because it holds the whole file
in memory twice. A file consists of the header's length in 8 bytes, the JSON header, and the tensors. Tensors
with wider dtypes come first, so that every tensor is aligned.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.formats.tensors import NARROW_FLOATS, get_narrow_float_dtype

CHUNK_BYTES = 1 << 20

# NumPy dtype names by safetensors code, in the order in which the tensors are written.
_DTYPE_NAMES_BY_CODE = {
    **{"U64": "uint64", "I64": "int64", "F64": "float64", "F32": "float32", "U32": "uint32", "I32": "int32"},
    **{"BF16": "bfloat16", "F16": "float16", "U16": "uint16", "I16": "int16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "I8": "int8", "U8": "uint8", "BOOL": "bool"},
}
_CODES_BY_DTYPE_NAME = {name: code for code, name in _DTYPE_NAMES_BY_CODE.items()}
_DTYPE_RANKS = {name: rank for rank, name in enumerate(_CODES_BY_DTYPE_NAME)}


@dataclass(frozen=True)
class LazyTensor:
    """The dtype and shape of a tensor, with a function that yields its bytes on demand."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[bytes]]  # its values in C order, little-endian

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> "LazyTensor":
        """Create a tensor that reads from `array` without copying it first."""
        # Indexing an array without axes would give a scalar, which need not keep the bits.
        return cls.from_blocks(array.dtype, array.shape, lambda index: array[index] if index else array)

    @classmethod
    def from_bytes(cls, content: bytes) -> "LazyTensor":
        """Create a one-dimensional uint8 tensor of `content`."""
        return cls.from_array(np.frombuffer(content, np.uint8))

    @classmethod
    def from_blocks(
        cls, dtype: np.dtype[Any], shape: tuple[int, ...], read_block: Callable[[tuple[slice, ...]], Any]
    ) -> "LazyTensor":
        """Create a tensor whose values are read one block at a time, when its bytes are requested.

        Args:
            read_block: Takes a tuple of slices into an array of `shape`, and returns the values that they
                select.
        """

        def iter_chunks() -> Iterator[bytes]:
            # Each chunk is a copy, so the hashed bytes are the written bytes even if another thread changes
            # the array.
            for index in iterate_blocks(shape, CHUNK_BYTES // dtype.itemsize):
                values = np.asarray(read_block(index))
                yield np.ascontiguousarray(values, values.dtype.newbyteorder("<")).tobytes()

        return cls(dtype, shape, iter_chunks)

    @property
    def size(self) -> int:
        """The total size of the tensor's elements, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class ArrayFile:
    """A safetensors file of `tensors` whose bytes are generated on demand, not held in memory."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        names = sorted(tensors, key=lambda name: (_DTYPE_RANKS[tensors[name].dtype.name], name))
        self._tensors = [tensors[name] for name in names]
        entries, end = {}, 0
        for name, tensor in zip(names, self._tensors, strict=True):
            start, end = end, end + tensor.size
            code = _CODES_BY_DTYPE_NAME[tensor.dtype.name]
            entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": (start, end)}
        header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        header += b" " * (-len(header) % 8)
        self._header = len(header).to_bytes(8, "little") + header
        self.size = len(self._header) + end

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the bytes of the safetensors file in chunks.

        Small tensors are combined into one chunk, so that uploading a small file takes a single request.
        """
        pending, size = [self._header], len(self._header)
        for tensor in self._tensors:
            for chunk in tensor.chunks():
                pending.append(chunk)
                if (size := size + len(chunk)) >= CHUNK_BYTES:
                    yield b"".join(pending)
                    pending, size = [], 0
        if pending:
            yield b"".join(pending)

    def iter_text_chunks(self) -> Iterator[bytes]:
        """Yield the parts of the safetensors file that may contain text.

        These are the JSON header, and the values of uint8 tensors with at most two dimensions.
        """
        yield self._header
        for tensor in self._tensors:
            if tensor.dtype == np.uint8 and len(tensor.shape) <= 2:
                yield from tensor.chunks()


def iterate_blocks(shape: Sequence[int], max_values: int) -> Iterator[tuple[slice, ...]]:
    """Divide an array of `shape` into blocks of at most `max_values` elements, and yield their indices.

    Each index is a tuple of slices. The blocks are yielded in row-major (C) order.
    """
    if not shape:
        yield ()
    elif (row_size := math.prod(shape[1:])) > max_values:
        for index in range(shape[0]):
            yield from ((slice(index, index + 1), *rest) for rest in iterate_blocks(shape[1:], max_values))
    elif row_size:
        step = max_values // row_size
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def parse_header(content: bytes | memoryview) -> tuple[dict[str, Any], int]:
    """Return the header entries of the safetensors file `content` by tensor name, and the offset of its data.

    Raises:
        ValueError: `content` has no valid header.
    """
    start = 8 + int.from_bytes(content[:8], "little")
    if start > len(content):
        raise ValueError(f"not a safetensors file: the header ends beyond its {len(content)} bytes")
    entries = dict(json.loads(bytes(content[8:start])))
    entries.pop("__metadata__", None)
    return entries, start


def read_tensors(content: bytes | memoryview) -> dict[str, NDArray[Any]]:
    """Return the tensors of the safetensors file `content` as writable arrays, sorted by name.

    They share memory with `content` if it is writable and aligned, and are copies otherwise.

    Raises:
        ValueError: The header does not match the data.
    """
    entries, start = parse_header(content)
    values, tensors, end = np.frombuffer(content, np.uint8)[start:], {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        start_offset, end_offset = entry["data_offsets"]
        if not end == start_offset <= end_offset:
            raise ValueError("the tensors of the safetensors file overlap, or have gaps between them")
        tensor = values[start_offset:end_offset].view(parse_dtype(entry["dtype"])).reshape(entry["shape"])
        end = end_offset
        tensors[name] = tensor if tensor.flags.writeable and tensor.flags.aligned else tensor.copy()
    if end != len(values):
        raise ValueError("the length of the safetensors file does not match its header")
    return dict(sorted(tensors.items()))


def parse_dtype(code: str) -> np.dtype[Any]:
    """Return the little-endian NumPy dtype of the safetensors type `code`, such as "F32"."""
    return (
        get_narrow_float_dtype(_DTYPE_NAMES_BY_CODE[code])
        if code in NARROW_FLOATS
        else np.dtype(_DTYPE_NAMES_BY_CODE[code]).newbyteorder("<")
    )
