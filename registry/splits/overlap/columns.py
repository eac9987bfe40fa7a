"""Holds the hash of each cell of a split's columns, and pairs up the columns of two splits."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry.formats.example_digests_v1 import Digests, mix_bits
from registry.formats.example_digests_v2 import (
    DEFAULT_VARIANT,
    EXACT_VARIANT,
    FLOAT32_VARIANT,
    TEXT_DTYPE,
    ColumnKind,
    ColumnLayout,
    digest_numeric_column,
)

Indices = NDArray[np.intp]
SMALL_SAMPLE_SIZE = 20
_HALF = "half"
_SAMPLE_ROWS, _SAMPLE_VALUES = 1000, 1 << 20


class ColumnDigests:
    """The hash (digest) of each cell in one column of a split.

    A column can have several sets of hashes, called variants, which differ in numeric precision or text
    normalization. The constructor's `read_values` loads the column's raw values. If it is None, computations
    that need those values fall back to the hashes, and may miss a match.
    """

    def __init__(
        self,
        layout: ColumnLayout,
        digests: Mapping[str, Digests],
        read_values: Callable[[], NDArray[Any]] | None,
    ) -> None:
        self.layout, self.name, self.kind = layout, layout.name, layout.kind
        self.example_count = len(digests[DEFAULT_VARIANT])
        self._digests, self._read_values = dict(digests), read_values
        self._distinct: dict[str, Digests] = {}

    def get_digests(self, variant: str = DEFAULT_VARIANT) -> Digests:
        """Return the hash of each of the column's cells.

        Args:
            variant: The numeric precision or text normalization at which the cells were hashed. If the column
                has no such hashes, `DEFAULT_VARIANT` is used.
        """
        return self._digests[self._resolve_variant(variant)]

    def get_distinct_digests(self, variant: str = DEFAULT_VARIANT) -> Digests:
        """Return the distinct hashes of the column's cells, sorted.

        Args:
            variant: The numeric precision or text normalization at which the cells were hashed. If the column
                has no such hashes, the default hashes are used.
        """
        if (resolved := self._resolve_variant(variant)) not in self._distinct:
            self._distinct[resolved] = count_distinct(self._digests[resolved])[0]
        return self._distinct[resolved]

    @property
    def is_varied(self) -> bool:
        """Whether the number of distinct values in the column exceeds half the number of examples.

        This is typical of a column of images, for example.
        """
        return 2 * len(self.get_distinct_digests()) > self.example_count

    @property
    def is_identifier(self) -> bool:
        """Whether the column holds a unique integer, time or text ID for each example."""
        return (
            self.kind in (ColumnKind.WHOLE, ColumnKind.CODE)
            and len(self.get_distinct_digests()) == self.example_count
        )

    @cached_property
    def entropy_bits(self) -> float:
        """The estimated collision entropy of the column's values, in bits.

        Two unrelated examples have equal values with a probability of about `2 ** -entropy_bits`.
        """
        cell_bits = _compute_collision_entropy(self.get_digests()[:, None])
        if self.kind is not ColumnKind.CONTENT or not self.is_varied:
            return cell_bits
        # Distinct cells give only a lower bound, so the entropy of their elements is estimated too.
        if self.layout.dtype == TEXT_DTYPE:
            # Prose has about one bit of entropy for each character.
            return max(cell_bits, self.layout.characters / self.example_count)
        if not self._read_values:
            return cell_bits
        row_count = min(_SAMPLE_ROWS, max(SMALL_SAMPLE_SIZE, _SAMPLE_VALUES // max(1, self.layout.width)))
        stride = 1 + self.example_count // (row_count + 1)
        sample = self._read_values().reshape(self.example_count, -1)[::stride]
        return max(cell_bits, _compute_collision_entropy(np.nan_to_num(sample)))

    def _resolve_variant(self, variant: str) -> str:
        # Few splits are float16, so these digests are computed on demand instead of being stored.
        is_missing = variant == _HALF and _HALF not in self._digests
        if is_missing and self._read_values and self.layout.dtype not in (TEXT_DTYPE, "float16"):
            self._digests[_HALF] = digest_numeric_column(self._read_values(), np.float16)
        return variant if variant in self._digests else DEFAULT_VARIANT


def _compute_collision_entropy(table: NDArray[Any]) -> float:
    """Return the sum, over the columns of `table`, of -log2 of the fraction of row pairs that are equal."""
    ordered, indices = np.sort(table, axis=0), np.arange(1, len(table))[:, None]
    run_starts = np.maximum.accumulate(np.where(ordered[1:] != ordered[:-1], indices, 0))
    equal_counts, pair_count = (indices - run_starts).sum(axis=0), len(table) * (len(table) - 1) // 2
    return float(np.log2((pair_count + 1) / (equal_counts + 1)).sum())


@dataclass(frozen=True)
class SplitDigests:
    """The cell hashes of all the columns of a split.

    Attributes:
        columns: The hashes, by column name.
        identity: The names of the columns that identify an example.
        exact: The text columns that are compared without normalization (the protocol's `data.exact`).
    """

    columns: Mapping[str, ColumnDigests]
    identity: tuple[str, ...]
    exact: Collection[str] = ()

    @property
    def example_count(self) -> int:
        """The number of examples in the split."""
        return self.columns[self.identity[0]].example_count


@dataclass(frozen=True)
class ColumnPair:
    """A column of the split that is being checked (`left`), and its counterpart in another (`right`)."""

    left: ColumnDigests
    right: ColumnDigests
    exact: bool

    @cached_property
    def variant(self) -> str:
        """The name of the numeric precision or text normalization at which the columns are compared.

        Numbers are compared at the lower precision of the two columns.
        """
        dtypes = {column.layout.dtype for column in self.columns}
        if dtypes == {TEXT_DTYPE}:
            return EXACT_VARIANT if self.exact else DEFAULT_VARIANT
        if "float16" in dtypes:
            return _HALF
        has_decimal_text = any(
            c.layout.dtype == TEXT_DTYPE and c.kind is not ColumnKind.WHOLE for c in self.columns
        )
        return FLOAT32_VARIANT if has_decimal_text or "float32" in dtypes else DEFAULT_VARIANT

    @property
    def columns(self) -> tuple[ColumnDigests, ColumnDigests]:
        """The two columns, as `(left, right)`."""
        return self.left, self.right

    @property
    def digests(self) -> tuple[Digests, Digests]:
        """The cell hashes of `left` and `right`, at a common numeric precision or text normalization."""
        return self.left.get_digests(self.variant), self.right.get_digests(self.variant)

    @property
    def has_same_name(self) -> bool:
        """Whether both columns have the same name."""
        return self.left.name == self.right.name

    @cached_property
    def larger_column(self) -> ColumnDigests:
        """The column that has more examples."""
        return max(self.columns, key=lambda column: column.example_count)

    @cached_property
    def is_varied(self) -> bool:
        """Whether either column has mostly distinct values.

        In a very small split even labels may all differ, so the smaller column counts only if it has more
        than `SMALL_SAMPLE_SIZE` examples.
        """
        return self.larger_column.is_varied or any(
            column.is_varied and column.example_count > SMALL_SAMPLE_SIZE for column in self.columns
        )

    @property
    def is_identifier(self) -> bool:
        """Whether this is a pair of ID columns, which have a unique value for each example.

        If the columns have the same name, both must be ID columns. Otherwise one is enough, since regenerated
        row numbers may have been paired with an unrelated column that shares a few values.
        """
        flags = [column.is_identifier for column in self.columns]
        return all(flags) if self.has_same_name else any(flags)

    @cached_property
    def similarity(self) -> float:
        """The Jaccard index of the two columns' sets of distinct values.

        It is 0 if the columns have different numbers of elements per cell.
        """
        if self.left.layout.width != self.right.layout.width:
            return 0.0
        smaller, larger = sorted(
            (column.get_distinct_digests(self.variant) for column in self.columns), key=len
        )
        common = int(isin_sorted(smaller, larger).sum())
        return common / (len(smaller) + len(larger) - common)


@dataclass(frozen=True)
class ColumnPairing:
    """The corresponding columns of two splits (`pairs`), and the columns that have no counterpart."""

    pairs: tuple[ColumnPair, ...]
    unpaired: tuple[ColumnDigests, ...]


def pair_columns(
    split: SplitDigests, other: SplitDigests, names: Sequence[str], *, from_other: bool
) -> ColumnPairing | None:
    """Find the corresponding column in the other split for each of the columns `names` of one split.

    A column is paired with the column of the same name if they share a value, and otherwise with the unpaired
    column whose values are most similar.

    Args:
        names: The columns to pair.
        from_other: True if `names` are columns of `other`, and False if they are columns of `split`.

    Returns:
        The pairs and the columns that have no counterpart, or None if the splits hold different data. They do
        if a column of content (free text or arrays), or any two columns, have no counterpart. Only non-ID
        columns with mostly distinct values count for this test.
    """
    source, target = (other, split) if from_other else (split, other)

    def build_column_pair(name: str, counterpart: str) -> ColumnPair:
        left_name, right_name = (counterpart, name) if from_other else (name, counterpart)
        return ColumnPair(split.columns[left_name], other.columns[right_name], left_name in split.exact)

    named = {name: build_column_pair(name, name) for name in names if name in target.columns}
    pairs = {name: candidate for name, candidate in named.items() if candidate.similarity}
    available = [name for name in target.columns if name not in pairs]
    if len(names) == 1 and source.columns[names[0]].kind in (ColumnKind.WHOLE, ColumnKind.REAL):
        # Row numbers and labels recur in unrelated data, so both splits must declare a lone number as ID.
        available = list(target.identity) if len(target.identity) == 1 else []
    unpaired = []
    for name in (name for name in names if name not in pairs):
        candidates = {counterpart: build_column_pair(name, counterpart) for counterpart in available}
        best = max(candidates, key=lambda counterpart: candidates[counterpart].similarity, default=None)
        if best is not None and candidates[best].similarity:
            pairs[name] = candidates[best]
            available.remove(best)
            continue
        unpaired.append(source.columns[name])
        varied_unpaired = [column for column in unpaired if column.is_varied and not column.is_identifier]
        if len(varied_unpaired) > 1 or any(column.kind is ColumnKind.CONTENT for column in varied_unpaired):
            return None
    return ColumnPairing(
        tuple(sorted(pairs.values(), key=lambda candidate: candidate.left.name)), tuple(unpaired)
    )


def compute_column_hash_terms(pair: ColumnPair, index: int) -> tuple[Digests, Digests]:
    """Return the terms that one pair of corresponding columns adds to the example hashes of two splits.

    An example's hash (its key) is a weighted sum of the hashes of its cells, with one term for each column. A
    column can therefore be removed from a key by subtracting its term.

    Args:
        pair: A column of the left split, and its counterpart in the right split.
        index: The position of `pair` among the key's columns, which determines its weight.

    Returns:
        Two arrays, for the left and the right split, each with one term for each example.
    """
    weight = mix_bits(np.array([index], dtype=np.uint64)) | np.uint64(1)
    left, right = pair.digests
    return left * weight, right * weight


def compute_example_keys(pairs: Iterable[ColumnPair]) -> tuple[Digests, Digests]:
    """Return a hash of each example's cells in the column `pairs`, for the left and the right split.

    `pairs` must not be empty.
    """
    key_terms = (compute_column_hash_terms(pair, index) for index, pair in enumerate(pairs))
    left, right = next(key_terms)
    for left_term, right_term in key_terms:
        left += left_term
        right += right_term
    return left, right


def count_distinct(digests: Digests) -> tuple[Digests, Indices]:
    """Return the distinct `digests`, sorted, and their counts. This is many times faster than `np.unique`."""
    ordered = np.sort(digests)
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    return ordered[starts], np.diff(starts, append=len(ordered))


def isin_sorted(digests: Digests, ordered: Digests) -> NDArray[np.bool_]:
    """Return whether each of `digests` occurs in the sorted array `ordered`."""
    if not len(ordered):
        return np.zeros(len(digests), dtype=bool)
    is_member: NDArray[np.bool_] = ordered.take(np.searchsorted(ordered, digests), mode="clip") == digests
    return is_member


@dataclass(frozen=True)
class Matches:
    """Pairs of matching examples in two splits.

    Attributes:
        indices: The sorted indices of the matched examples in the first split.
        other_indices: For each of `indices`, the index of the matching example in the second split.
    """

    indices: Indices
    other_indices: Indices

    def __len__(self) -> int:
        return len(self.indices)

    def exclude_indices(self, excluded: Sequence[Indices]) -> "Matches":
        """Return these matches without those whose index in the first split is in any array of `excluded`."""
        if not (self and excluded):
            return self
        is_retained = ~np.isin(self.indices, np.concatenate(excluded))
        return Matches(self.indices[is_retained], self.other_indices[is_retained])

    @classmethod
    def from_digests(cls, left: Digests, right: Digests) -> "Matches":
        """Match each digest in `left` that also occurs in `right` with its first occurrence there."""
        ordered = np.sort(left)
        common = ordered[isin_sorted(ordered, np.sort(right))]
        indices = np.flatnonzero(isin_sorted(left, common))
        candidates = np.flatnonzero(isin_sorted(right, common))
        candidates = candidates[np.argsort(right[candidates], kind="stable")]
        return cls(indices, candidates[np.searchsorted(right[candidates], left[indices])])

    @classmethod
    def union(cls, matches: Iterable["Matches"] = ()) -> "Matches":
        """Merge several sets of `matches` between the same two splits into one.

        If an example of the first split is matched in more than one set, the earliest set's match is kept.
        """
        parts = [cls(np.zeros(0, np.intp), np.zeros(0, np.intp)), *matches]
        indices, first = np.unique(np.concatenate([part.indices for part in parts]), return_index=True)
        return cls(indices, np.concatenate([part.other_indices for part in parts])[first])
