"""The rules by which Sealbook 0.1.0 detected examples that two splits have in common.

Two examples are the same if their cell hashes agree on all the identity columns (the columns that identify an
example) of either split. `sealbook audit` uses these rules to verify the openings that 0.1.0 recorded, so
they must not change.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from registry.db.studies.versions import SplitRow
from registry.formats import arrays
from registry.formats.example_digests_v1 import AS_HALF, CONTENT, IS_HALF, NUMBER, Digests, mix_bits
from registry.store.store import Store


@dataclass(frozen=True)
class LegacySplitDigests:
    """The hash of every cell of a split, in the format of Sealbook 0.1.0 (format 1).

    Attributes:
        cells: One hash for each example, by column name.
        numeric_columns: The columns whose cells are single numbers.
        identity: The names of the columns that identify an example.
        float16_cells: The hashes of cells at float16 precision, by column name.
        has_float16: Whether the split has a float16 column.
    """

    cells: dict[str, Digests]
    numeric_columns: frozenset[str]
    identity: tuple[str, ...]
    float16_cells: dict[str, Digests]
    has_float16: bool

    @classmethod
    def from_digests(cls, digests: Mapping[str, Digests], identity: tuple[str, ...]) -> "LegacySplitDigests":
        """Build an instance from the contents of a file of cell hashes in format 1.

        Args:
            digests: The file's arrays, whose keys have the form "kind:column".
            identity: The names of the columns that identify an example.
        """
        by_kind: dict[str, dict[str, Digests]] = defaultdict(dict)
        for key, column in digests.items():
            kind, _, name = key.partition(":")
            by_kind[kind][name] = column
        numbers, halved = by_kind[NUMBER], by_kind[AS_HALF] | by_kind[IS_HALF]
        return cls(numbers | by_kind[CONTENT], frozenset(numbers), identity, halved, bool(by_kind[IS_HALF]))

    @property
    def example_count(self) -> int:
        """The number of examples in the split."""
        return len(self.cells[self.identity[0]])

    def is_varied(self, column: str) -> bool:
        """Return whether the number of distinct values in `column` exceeds half the number of examples.

        This is typical of a column of images, for example.
        """
        return 2 * len(np.unique(self.cells[column])) > self.example_count


class LegacySplitComparer:
    """Compares registered splits by the rules of release 0.1.0, reading each digest file once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._digests: dict[str, arrays.Arrays] = {}
        self._results: dict[tuple[str, ...], NDArray[np.bool_]] = {}

    def mark_shared_examples(self, split: SplitRow, other: SplitRow) -> NDArray[np.bool_]:
        """Return a boolean for each example of `split`: whether `other` also contains it."""
        key = (split.digests_sha256, split.identity_columns, other.digests_sha256, other.identity_columns)
        if key not in self._results:
            self._results[key] = compute_shared_mask(self._load_digests(split), self._load_digests(other))
        return self._results[key]

    def _load_digests(self, split: SplitRow) -> LegacySplitDigests:
        if split.digests_sha256 not in self._digests:
            self._digests[split.digests_sha256] = arrays.decode_arrays(
                self._store.get_buffer(split.digests_sha256)
            )
        return LegacySplitDigests.from_digests(
            self._digests[split.digests_sha256], tuple(json.loads(split.identity_columns))
        )


def compute_shared_mask(split: LegacySplitDigests, other: LegacySplitDigests) -> NDArray[np.bool_]:
    """Return a boolean for each example of `split`: whether `other` also contains it."""
    if split.has_float16 or other.has_float16:
        split, other = (replace(side, cells=side.cells | side.float16_cells) for side in (split, other))
    is_shared = np.zeros(split.example_count, dtype=bool)
    reverse = {name: other_name for other_name, name in _pair_identity_columns(other, split).items()}
    for pairs in (_pair_identity_columns(split, other), reverse):
        if pairs:
            is_shared |= np.isin(
                _combine_digests(split, list(pairs)), _combine_digests(other, list(pairs.values()))
            )
    return is_shared


def _pair_identity_columns(split: LegacySplitDigests, other: LegacySplitDigests) -> dict[str, str]:
    """Map each column that identifies the examples of `split` to the corresponding column of `other`.

    Columns correspond if they have the same name and a common value, or else if their values overlap most.
    Return an empty dict if the columns that could be paired are not enough to identify an example.
    """
    named = (name for name in split.identity if name in other.cells)
    pairs = {name: name for name in named if _compute_jaccard_index(split.cells[name], other.cells[name])}
    lone_number = len(split.identity) == 1 and split.identity[0] in split.numeric_columns
    eligible = other.cells if not lone_number else other.identity if len(other.identity) == 1 else ()
    for name in split.identity:
        if name not in pairs:
            unpaired = [column for column in eligible if column not in pairs.values()]
            similarity = {
                column: _compute_jaccard_index(split.cells[name], other.cells[column]) for column in unpaired
            }
            if any(similarity.values()):
                pairs[name] = max(similarity, key=similarity.__getitem__)
            elif split.is_varied(name):
                return {}
    # A column that is still unpaired may hold labels in another coding, such as "yes" for 1. It can be
    # ignored only if the paired columns are enough to identify the examples.
    has_identifying_column = any(
        split.is_varied(name) and name not in split.numeric_columns for name in pairs
    )
    has_several_varied = sum(split.is_varied(name) for name in pairs) > 1
    return pairs if len(pairs) == len(split.identity) or has_identifying_column or has_several_varied else {}


def _compute_jaccard_index(a: Digests, b: Digests) -> float:
    return len(np.intersect1d(a, b)) / len(np.union1d(a, b))


def _combine_digests(examples: LegacySplitDigests, columns: list[str]) -> Digests:
    digests = np.zeros(examples.example_count, dtype=np.uint64)
    for column in columns:
        digests = mix_bits(digests) ^ examples.cells[column]
    return digests
