"""Tests of whether examples that agree on only some columns could agree by coincidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from registry.formats.example_digests_v1 import Digests, mix_bits
from registry.splits.overlap.columns import (
    SMALL_SAMPLE_SIZE,
    ColumnPair,
    Matches,
    count_distinct,
    isin_sorted,
)

_UNSEEN_DOUBLETONS = 3  # an observed count of 0 is still plausible where the expected count is 3
_CHANCE_HITS = 1  # however small the smaller split is, one of its examples may agree by chance
_MARGIN_BITS = 10  # a coincidence in one comparison of a thousand


@dataclass(frozen=True)
class KeyAgreement:
    """Statistics on how many example keys of the smaller of two splits also occur in the larger.

    An example key is a hash of an example's cells in the columns that are compared.
    """

    hits: int  # keys that occur once in the larger split; frequent keys (blank images) prove nothing
    doubletons: int  # keys that occur exactly twice in the larger split
    size_ratio: float  # the smaller split's size divided by the larger's
    # Whether the larger split has every key of the smaller, although its keys are mostly distinct.
    is_total: bool

    @classmethod
    def from_keys(cls, left: Digests, right: Digests) -> "KeyAgreement":
        """Compute the statistics from the example hashes `left` and `right` of two splits, in any order."""
        smaller, larger = sorted((left, right), key=len)
        smaller_keys, (values, counts) = count_distinct(smaller)[0], count_distinct(larger)
        return cls(
            hits=int(isin_sorted(smaller_keys, values[counts == 1]).sum()),
            doubletons=int(np.sum(counts == 2)),
            size_ratio=len(smaller) / len(larger),
            is_total=2 * len(values) > len(larger) and bool(isin_sorted(smaller_keys, values).all()),
        )

    def exceeds_chance_agreement(self, pairs: Sequence[ColumnPair]) -> bool:
        """Return whether the two splits share far more examples than coincidence would explain.

        The probability of a coincidence is estimated from the duplicates within the larger split. By the
        Good-Turing estimate, a new example equals one that occurs exactly once in that split with probability
        `2 * doubletons / n`, where `n` is the split's size and `doubletons` is the number of distinct
        examples that occur exactly twice in it.

        Args:
            pairs: The pairs of corresponding columns on which the examples were compared. If their entropy is
                high, fewer shared examples suffice.
        """
        if self.hits > self._estimate_max_chance_hits(self.doubletons + _UNSEEN_DOUBLETONS) + _CHANCE_HITS:
            return True
        return self.hits > self._estimate_max_chance_hits(self.doubletons) and have_high_entropy(pairs)

    def _estimate_max_chance_hits(self, doubletons: int) -> float:
        expected = 2 * doubletons * self.size_ratio
        return 2 * expected + 4 * math.sqrt(expected)


def have_high_entropy(pairs: Sequence[ColumnPair]) -> bool:
    """Return whether columns vary so much that unrelated examples are unlikely to be equal in all of them.

    The columns' total entropy must be high enough that a chance match anywhere between the two splits has a
    probability of about 1 in 1,000 or less.

    Args:
        pairs: The pairs of corresponding columns of two splits.
    """
    if not pairs:
        return False
    comparisons = pairs[0].left.example_count * pairs[0].right.example_count
    return sum(pair.larger_column.entropy_bits for pair in pairs) >= math.log2(comparisons) + _MARGIN_BITS


def match_unique_keys(left: Digests, right: Digests) -> Matches:
    """Return the index pairs at which `left` and `right` hold an equal hash that is unique in both arrays."""
    matches = Matches.from_digests(left, right)
    is_unique = [
        isin_sorted(left[matches.indices], values[counts == 1])
        for values, counts in map(count_distinct, (left, right))
    ]
    is_unique_in_both = is_unique[0] & is_unique[1]
    return Matches(matches.indices[is_unique_in_both], matches.other_indices[is_unique_in_both])


def are_labels_equal_up_to_encoding(left: Digests, right: Digests) -> bool:
    """Return whether `left` and `right` are the same labels in two encodings, such as "yes" for 1."""
    if len(left) < SMALL_SAMPLE_SIZE:
        return False
    left_count, right_count, pair_count = (
        len(count_distinct(labels)[0]) for labels in (left, right, mix_bits(left) + right)
    )
    return 1 < left_count == right_count == pair_count <= len(left) // 2
