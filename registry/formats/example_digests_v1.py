"""Version 1 of the hashes (digests) that are used to find the same example in different data splits.

Each cell, meaning the value of one column for one example, gets a 64-bit digest.
"""

import hashlib
import json
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.formats import arrays

Digests = NDArray[np.uint64]

# The kinds of digest. A single number per example is weak evidence that two examples are equal: labels and
# row numbers recur in unrelated data. Real numbers are also digested as float16, for comparison with a split
# that is stored as float16.
NUMBER, CONTENT, AS_HALF, IS_HALF = "number", "content", "as half", "is half"
_CHUNK_VALUES = 1 << 21


def encode_digest_file_v1(split_file: bytes | memoryview) -> bytes:
    """Hash every cell of a data split, and return the hashes as a safetensors file in format version 1.

    Args:
        split_file: The safetensors file in which the split is stored.
    """
    return arrays.encode_arrays(compute_cell_digests(arrays.decode_arrays(split_file)))


def compute_cell_digests(split: arrays.Arrays) -> dict[str, Digests]:
    """Return a 64-bit hash of each row of each column of the data split `split`.

    Returns:
        The arrays of hashes, keyed by "KIND:COLUMN". KIND is "number" for a column with one number per row,
        and "content" otherwise. A float column has a second array, with the hashes of its values cast to
        float16. The KIND of that array is "is half" if the column is already float16, and "as half"
        otherwise.
    """
    digests = {}
    for name, column in split.items():
        flat = column.reshape(len(column), -1)
        if flat.dtype == object:
            with suppress(ValueError):  # numbers kept as text, such as IDs
                flat = flat.astype(np.float64)
        kind = NUMBER if flat.dtype != object and flat.shape[1] == 1 else CONTENT
        digests[f"{kind}:{name}"] = _digest_rows(flat)
        if flat.dtype.kind == "f":
            with np.errstate(over="ignore"):
                half = _digest_rows(flat.astype(np.float16))
            digests[f"{IS_HALF if flat.dtype == np.float16 else AS_HALF}:{name}"] = half
    return digests


def mix_bits(words: Digests) -> Digests:
    """Apply the SplitMix64 hash function to each 64-bit integer in `words`, and return the results."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    shifted = words >> np.uint64(30)
    words ^= shifted
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= np.right_shift(words, np.uint64(27), out=shifted)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= np.right_shift(words, np.uint64(31), out=shifted)
    return words


def _digest_rows(flat: NDArray[Any]) -> Digests:
    if flat.dtype == object:
        return _hash_cells([json.dumps(row).encode() for row in flat.tolist()])
    if flat.shape[1] == 1:
        return mix_bits(_normalize_numbers(flat[:, 0]).view(np.uint64))
    chunks = np.array_split(flat, 1 + flat.size // _CHUNK_VALUES)
    return np.concatenate([_hash_cells(list(_normalize_numbers(chunk))) for chunk in chunks])


def _normalize_numbers(numbers: NDArray[Any]) -> NDArray[np.float64]:
    """Return `numbers` as float64, with non-integers rounded to float32 precision.

    The result is what gets hashed, so that equal numbers have the same hash whatever their original dtype.
    """
    values = numbers.astype(np.float64)
    if numbers.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.where(values == np.rint(values), values, values.astype(np.float32)) + 0.0
        values[np.isnan(values)] = np.nan
    return np.ascontiguousarray(values)


def _hash_cells(cells: list[Any]) -> Digests:
    return np.frombuffer(b"".join(hashlib.sha256(cell).digest()[:8] for cell in cells), "<u8")
