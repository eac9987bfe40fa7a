"""Version 2 of the hashes (digests) that are used to find the same example in different data splits.

Each cell, meaning the value of one column for one example, gets a 64-bit digest that depends only on that
value. Values are normalized before they are hashed. Integers stay exact, and other numbers are rounded to
float32. Text is normalized in Unicode form, case and white space, and numeric text is hashed as the number. A
datetime is hashed as its ISO 8601 text, and a missing text or datetime as the empty string.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import StrEnum
from itertools import compress, count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from registry.formats import arrays
from registry.formats.array_file import ArrayFile, LazyTensor, iterate_blocks
from registry.formats.digest_spool import open_digest_spool
from registry.formats.example_digests_v1 import Digests, mix_bits
from registry.formats.hashing import to_canonical_json
from registry.formats.unicode_14 import fold_text

# A variant is one way of hashing a column. The default variant is always stored. The exact variant hashes
# text without normalizing it, and the float32 variant casts numbers to float32. Each of those two is stored
# only if it differs from the default.
DEFAULT_VARIANT, EXACT_VARIANT, FLOAT32_VARIANT = "usual", "exact", "single"
TEXT_DTYPE = "text"

_LAYOUTS_NAME = "columns of format 2"  # every name in a file of format 1 has a colon
_NEGATIVE_SALT, _REAL_SALT = 0xD6E8FEB86659FD93, 0xA0761D6478BD642F
_CHUNK_VALUES = 1 << 15  # small enough to stay in the processor's cache
_MAX_BATCH_ROWS = 1 << 16
_MAX_BATCH_VALUES = 1 << 24
_SAMPLE_SIZE = 1000
_UINT8_DIGESTS = mix_bits(np.arange(256, dtype=np.uint64))
_FLOAT32_DIGITS = 6  # float32 distinguishes all decimals with this many significant digits

# An exponent needs a point or a sign, or hexadecimal IDs such as "12e345" would be numbers.
_NUMERAL = re.compile(
    r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]*(?:e[+-]?[0-9]{1,3})?|e[+-][0-9]{1,3})?|\.[0-9]+)", re.ASCII
)
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}(?:-[0-9]{2}(?:[t ][0-9:.,+z-]+)?)?")
_CODE = re.compile(r"[a-z_#:/-]{1,24}[0-9][0-9_-]*|(?=.*[0-9])[0-9a-f-]{7,64}")


class ColumnKind(StrEnum):
    """The kind of value that most rows of a dataset column hold.

    It determines how much an equal value suggests that two rows are the same example: equal labels suggest
    little, and equal images a lot.
    """

    WHOLE = "whole"  # one whole number or date, such as a label or a row number
    REAL = "real"  # one other number
    CODE = "code"  # text such as "A17" or a UUID
    CONTENT = "content"  # any other text, or several values, such as an image


@dataclass(frozen=True)
class ColumnLayout:
    """The metadata of one dataset column, which is stored with the hashes of the column's values.

    The field names are keys of the stored JSON.

    Attributes:
        kind: The kind of value that most rows hold: an integer or date, another number, an identifier, or
            content such as text or an image.
        width: The number of values in each row of the column.
        characters: The total length of the column's text.
    """

    name: str
    kind: ColumnKind
    dtype: str  # NumPy's name, or TEXT_DTYPE
    width: int  # the number of values in each cell
    characters: int  # the total length of the column's text


@contextmanager
def build_digest_file(
    split: arrays.Arrays, advance: Callable[[int], None] = lambda _: None
) -> Iterator[ArrayFile]:
    """Hash every cell of the data split `split`, and yield a safetensors file of the hashes.

    The file can be read only within the `with` block.

    Args:
        split: The columns by name, in the form and order that `decode_arrays` returns.
        advance: A progress callback. It is called after each batch of rows with the number of values in that
            batch.
    """
    with open_digest_spool() as spool:
        tensors: dict[str, LazyTensor] = {}
        layouts = []
        for index, (name, column) in enumerate(split.items()):
            variants = spool.add_column(_iter_digest_batches(column, advance), DEFAULT_VARIANT)
            tensors |= {f"{index} {variant}": tensor for variant, tensor in variants.items()}
            layouts.append(to_canonical_json(asdict(_build_column_layout(name, column))))
        yield ArrayFile(tensors | arrays.to_stored_tensors({_LAYOUTS_NAME: np.array(layouts, dtype=object)}))


def encode_digest_file(split_file: bytes | memoryview) -> bytes:
    """Hash every cell of a data split, and return the hashes as a safetensors file in format version 2.

    Args:
        split_file: The safetensors file in which the split is stored.
    """
    with build_digest_file(arrays.decode_arrays(split_file)) as file:
        return b"".join(file.iter_chunks())


def read_digest_file(content: bytes | memoryview) -> list[tuple[ColumnLayout, dict[str, Digests]]] | None:
    """Parse `content`, a file of the per-row hashes (digests) of a data split's columns.

    Returns:
        For each column, its metadata and its digests by variant. A variant is one way of hashing the values,
        such as with or without text normalization. The result is None if the file is in format version 1.
    """
    stored = arrays.decode_arrays(content)
    if _LAYOUTS_NAME not in stored:
        return None
    return [
        (
            ColumnLayout(**fields | {"kind": ColumnKind(fields["kind"])}),
            {
                name: stored[key]
                for name in (DEFAULT_VARIANT, EXACT_VARIANT, FLOAT32_VARIANT)
                if (key := f"{index} {name}") in stored
            },
        )
        for index, fields in enumerate(map(json.loads, stored[_LAYOUTS_NAME]))
    ]


def digest_column(name: str, column: NDArray[Any]) -> tuple[ColumnLayout, dict[str, Digests]]:
    """Compute a 64-bit hash of each row of `column`, the dataset column called `name`.

    Returns:
        The column's metadata, and a dict of arrays of hashes with one entry for each hashing method. The
        default method is always included. The other methods, such as hashing text without normalizing it, are
        included only if they give different hashes.
    """
    batches = list(_iter_digest_batches(column))
    digests = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    default_digests = digests[DEFAULT_VARIANT]
    differing = {
        key: variant_digests
        for key, variant_digests in digests.items()
        if variant_digests is default_digests or not np.array_equal(variant_digests, default_digests)
    }
    return _build_column_layout(name, column), differing


def convert_column_to_texts(column: NDArray[Any]) -> list[str]:
    """Return the values of a text or datetime `column` as a flat list of strings.

    Each datetime is formatted as ISO 8601, in the coarsest unit that represents it exactly. A missing value
    becomes "".
    """
    values = column.ravel()
    if values.dtype.kind != "M":
        return ["" if text is None else text for text in values.tolist()]
    texts, is_pending = np.full(len(values), "", dtype=object), ~np.isnat(values)
    ticks, tick = values.astype(np.int64), np.ones((), values.dtype.name.replace("datetime", "timedelta"))
    for unit in ("D", "s", "us", "ns"):
        # Integer arithmetic, since a cast between units can overflow, which NumPy 2.6 raises as an error.
        fits = is_pending & (ticks % max(1, int(np.timedelta64(1, unit) // tick)) == 0)
        texts[fits] = np.datetime_as_string(values[fits], unit)
        is_pending &= ~fits
    return list(texts)


def digest_numeric_column(column: NDArray[Any], cast: type[np.floating[Any]] | None = None) -> Digests:
    """Return a 64-bit hash of each row of the numeric array `column`.

    Args:
        cast: A float type to which the values are converted before they are hashed, or None for no
            conversion.
    """
    width, sums, offset = _get_cell_size(column), np.zeros(len(column), np.uint64), 0
    for index in iterate_blocks(column.shape[1:], _CHUNK_VALUES):  # one cell may be larger than a chunk
        block = column[:, *index]
        weights = _compute_hash_multipliers(offset, offset := offset + _get_cell_size(block))
        step = _CHUNK_VALUES // len(weights)
        for start in range(0, len(block), step):
            numbers = block[start : start + step].ravel()
            with np.errstate(over="ignore"):
                values = _digest_numbers(numbers.astype(cast) if cast else numbers)
            sums[start : start + step] += values if width == 1 else values.reshape(-1, len(weights)) @ weights
    return sums if width == 1 else mix_bits(sums)


def _iter_digest_batches(
    column: NDArray[Any], advance: Callable[[int], None] = lambda _: None
) -> Iterator[dict[str, Digests]]:
    """Yield the 64-bit hashes of the rows of the dataset column `column`, one batch of rows at a time.

    Each batch is a dict of arrays of hashes, with one entry for each hashing method. The default method is
    always present. The others are present only for columns that they apply to: hashing text without
    normalizing it, and hashing numbers after a cast to float32.

    Args:
        advance: A progress callback. It is called after each batch with the number of values in that batch.
    """
    width = _get_cell_size(column)
    if column.dtype.kind in "OM":
        for rows in arrays.iter_row_batches(column):
            batch = column[rows]
            yield {
                key: _combine_digests(digests.reshape(len(batch), width))
                for key, digests in _digest_texts(convert_column_to_texts(batch)).items()
            }
            advance(batch.size)
        return
    may_round = column.itemsize > 2 and column.dtype.name != "float32"
    has_rounding = may_round and any(
        ((chunk > 2**24) | (chunk < -(2**24))).any() for chunk in _iter_chunks(column)
    )
    step = min(_MAX_BATCH_ROWS, 1 + _MAX_BATCH_VALUES // max(1, width))
    for start in range(0, len(column), step):
        batch = column[start : start + step]
        yield {DEFAULT_VARIANT: digest_numeric_column(batch)} | (
            {FLOAT32_VARIANT: digest_numeric_column(batch, np.float32)} if has_rounding else {}
        )
        advance(batch.size)


def _build_column_layout(name: str, column: NDArray[Any]) -> ColumnLayout:
    width = _get_cell_size(column)
    if column.dtype.kind in "OM":
        characters = sum(
            sum(map(len, convert_column_to_texts(column[rows]))) for rows in arrays.iter_row_batches(column)
        )
        kind = _infer_text_column_kind(_sample_texts(column)) if width == 1 else ColumnKind.CONTENT
        return ColumnLayout(name, kind, TEXT_DTYPE, width, characters)
    kind = (
        ColumnKind.CONTENT
        if width != 1
        else ColumnKind.WHOLE
        if all(map(_are_all_integral, _iter_chunks(column)))
        else ColumnKind.REAL
    )
    return ColumnLayout(name, kind, column.dtype.name, width, 0)


def _sample_texts(column: NDArray[Any]) -> list[str]:
    """Return up to `_SAMPLE_SIZE` evenly spaced texts of `column`, skipping missing values."""
    present_count = sum(int(np.sum(~arrays.mask_missing_values(chunk))) for chunk in _iter_chunks(column))
    stride = 1 + present_count // _SAMPLE_SIZE
    texts, seen_count = [], 0
    for chunk in _iter_chunks(column):
        present = chunk[~arrays.mask_missing_values(chunk)]
        texts += convert_column_to_texts(present[-seen_count % stride :: stride])
        seen_count += len(present)
    return texts


def _get_cell_size(column: NDArray[Any]) -> int:
    return math.prod(column.shape[1:])


def _iter_chunks(column: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (column[index] for index in iterate_blocks(column.shape, _CHUNK_VALUES))


def _compute_hash_multipliers(start: int, stop: int) -> Digests:
    """Return a pseudorandom odd 64-bit multiplier for each index in `range(start, stop)`.

    The hashes of a row's values are combined in a sum with these weights, so the result depends on their
    order.
    """
    return mix_bits(np.arange(start, stop, dtype=np.uint64)) | np.uint64(1)


def _combine_digests(values: Digests) -> Digests:
    """Combine the 64-bit hashes in each row of the two-dimensional array `values` into one hash per row."""
    return (
        values[:, 0]
        if values.shape[1] == 1
        else mix_bits(values @ _compute_hash_multipliers(0, values.shape[1]))
    )


def _digest_numbers(numbers: NDArray[Any]) -> Digests:
    """Return a 64-bit hash of each element of the one-dimensional array `numbers`."""
    if numbers.dtype == np.uint8:  # a fast path, since most images are uint8
        return np.asarray(_UINT8_DIGESTS.take(numbers))
    if numbers.dtype.kind in "bu":
        return mix_bits(numbers.astype(np.uint64))
    if numbers.dtype.kind == "i":
        return mix_bits(_encode_integers(numbers.astype(np.int64)))
    with np.errstate(over="ignore", invalid="ignore"):
        if numbers.itemsize > 4:
            numbers = np.where(numbers == np.rint(numbers), numbers, numbers.astype(np.float32))
        values = numbers.astype(np.float64)
        values[np.isnan(numbers)] = np.nan
        # Rounding to float32 can make a number whole, and then it must equal that integer.
        indices = np.flatnonzero(numbers == np.rint(numbers))
    integers, words = values[indices], values.view(np.uint64)
    words ^= np.uint64(_REAL_SALT)
    if not (fits := (integers >= -(2.0**63)) & (integers < 2.0**63)).all():
        indices, integers = indices[fits], integers[fits]
    words[indices] = _encode_integers(integers.astype(np.int64))
    return mix_bits(words)


def _encode_integers(integers: NDArray[np.int64]) -> Digests:
    """Reinterpret `integers` as uint64, and XOR the negative ones with a constant.

    Without the constant, -1 would have the same bits, and so the same hash, as the unsigned 2**64 - 1.
    """
    return integers.view(np.uint64) ^ ((integers >> 63).view(np.uint64) & np.uint64(_NEGATIVE_SALT))


def _digest_texts(texts: list[str]) -> dict[str, Digests]:
    folded = list(map(fold_text, texts))
    exact = _hash_texts(texts)
    default_digests = exact.copy() if folded == texts else _hash_texts(folded)
    integers, words, decimals = [], [], []
    for index in compress(count(), map(_NUMERAL.fullmatch, folded)):
        integer_part, _, fraction = folded[index].partition(".")
        if fraction.strip("0") or not integer_part[-1:].isdigit() or "e" in integer_part:
            decimals.append(index)
        elif -(2**63) <= (value := int(integer_part)) < 2**64:
            integers.append(index)
            words.append(value if value >= 0 else (value + 2**64) ^ _NEGATIVE_SALT)
    default_digests[integers] = mix_bits(np.array(words, dtype=np.uint64))
    canonical_integers = [index for index in integers if _INTEGER.fullmatch(texts[index])]
    exact[canonical_integers] = default_digests[canonical_integers]

    # Longer decimals may be IDs, such as "2301.12345", that float32 would merge. They stay text, except for
    # comparing with a column of numbers.
    float32_digests = default_digests.copy()
    float32_digests[decimals] = _digest_numbers(np.array([float(folded[index]) for index in decimals]))
    short_decimals = [
        index for index in decimals if _count_significant_digits(folded[index]) <= _FLOAT32_DIGITS
    ]
    default_digests[short_decimals] = float32_digests[short_decimals]
    return {DEFAULT_VARIANT: default_digests, EXACT_VARIANT: exact, FLOAT32_VARIANT: float32_digests}


def _count_significant_digits(numeral: str) -> int:
    return len(numeral.partition("e")[0].replace(".", "").strip("+-0"))


def _hash_texts(texts: Sequence[str]) -> Digests:
    hashes = [xxh3_64_intdigest(text.encode("utf-8", "surrogatepass")) for text in texts]
    return np.array(hashes, dtype=np.uint64)


def _are_all_integral(numbers: NDArray[Any]) -> bool:
    return numbers.dtype.kind != "f" or bool(np.all((numbers == np.rint(numbers)) | np.isnan(numbers)))


def _infer_text_column_kind(texts: list[str]) -> ColumnKind:
    sample = list(map(fold_text, texts))
    numbers = [float(text) for text in sample if _NUMERAL.fullmatch(text)]
    if 2 * len(numbers) > len(sample):
        return ColumnKind.WHOLE if _are_all_integral(np.array(numbers)) else ColumnKind.REAL
    for kind, pattern in ((ColumnKind.WHOLE, _DATE), (ColumnKind.CODE, _CODE)):
        if 2 * sum(bool(pattern.fullmatch(text)) for text in sample) > len(sample):
            return kind
    return ColumnKind.CONTENT
