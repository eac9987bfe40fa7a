"""The rules for when two examples are the same, regardless of their columns' names, order and dtypes.

Two examples are the same if they agree on all the identity columns (the columns that identify an example) of
either split. One column may have been re-encoded or renumbered, so agreement on the remaining columns counts
too, unless it could be a coincidence.

`sealbook audit` verifies past openings by applying these rules again, so released rules must never change.
Put new rules in a new module, in the same way that this module is separate from `rules_0_1_0`.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from registry.formats.example_digests_v1 import Digests
from registry.formats.example_digests_v2 import ColumnKind
from registry.splits.overlap.coincidence import (
    KeyAgreement,
    are_labels_equal_up_to_encoding,
    have_high_entropy,
    match_unique_keys,
)
from registry.splits.overlap.columns import (
    ColumnDigests,
    ColumnPair,
    ColumnPairing,
    Matches,
    SplitDigests,
    compute_column_hash_terms,
    compute_example_keys,
    pair_columns,
)

_MIN_AGREEMENT = 0.9
_SAMPLE_SIZE = 1000


def find_shared_examples(split: SplitDigests, other: SplitDigests, *, opened: bool = False) -> Matches:
    """Return the examples of `split` that `other` also contains.

    Args:
        opened: Whether `other` is held-out data. If so, examples also match when they differ in one column
            that is not their content (such as an image or a text), since a relabelled example has still been
            seen. If not, a different label makes a different example.
    """
    matches = []
    for pairing in _list_column_pairings(split, other, split.identity, other.identity):
        matches += [
            *_match_on_all_columns(split, other, pairing),
            *_match_without_identifiers(pairing),
        ]
        if opened:
            matches += [
                *_match_leaving_one_column_out(split, other, pairing),
                *_match_by_text_ids(split, other, pairing),
            ]
    if opened and (_has_declared_identity(split) or _has_declared_identity(other)):
        # The ID column that `identity` names may itself have been regenerated.
        for pairing in _list_column_pairings(split, other, list(split.columns), list(other.columns)):
            matches += _match_without_identifiers(pairing)
    return Matches.union(matches)


def _list_column_pairings(
    split: SplitDigests, other: SplitDigests, names: Sequence[str], other_names: Sequence[str]
) -> list[ColumnPairing]:
    candidates = (
        pair_columns(split, other, names, from_other=False),
        pair_columns(split, other, other_names, from_other=True),
    )
    return list(dict.fromkeys(pairing for pairing in candidates if pairing and pairing.pairs))


def _has_declared_identity(examples: SplitDigests) -> bool:
    return len(examples.identity) < len(examples.columns)


def _match_on_all_columns(
    split: SplitDigests, other: SplitDigests, column_pairing: ColumnPairing
) -> Iterator[Matches]:
    pairs = column_pairing.pairs
    if any(column.is_varied for column in column_pairing.unpaired):
        return
    covers_identity = {pair.left.name for pair in pairs} >= set(split.identity)
    covers_other_identity = {pair.right.name for pair in pairs} >= set(other.identity)
    covers_declared_identity = (covers_identity and _has_declared_identity(split)) or (
        covers_other_identity and _has_declared_identity(other)
    )
    is_identity = (covers_identity and covers_other_identity) or (
        covers_declared_identity and all(pair.has_same_name for pair in pairs)
    )
    # Otherwise the paired columns must suffice to identify the examples. An unpaired column may then be one
    # that only one split has, or labels in another encoding, such as "yes" for 1.
    varied = [pair for pair in pairs if pair.is_varied]
    has_several_varied = len(varied) > 1 and not all(pair.is_identifier for pair in varied)
    if is_identity or has_several_varied or _can_identify_examples(pairs, allow_codes=True):
        matches = Matches.from_digests(*compute_example_keys(pairs))
        if matches and not _are_matches_only_row_numbers(split, other, pairs, matches):
            yield matches


def _are_matches_only_row_numbers(
    split: SplitDigests, other: SplitDigests, pairs: Sequence[ColumnPair], matches: Matches
) -> bool:
    """Return whether `split` and `other` are unrelated data that match only because of equal row numbers.

    The result is False unless all the columns in `pairs` hold integers or dates. The remaining columns then
    decide. The splits are related if all those columns of one split occur in the other with the same name and
    cell size, as in rescaled data. They are also related if two of those columns agree on the matched
    examples in some encoding, as the labels of reshaped data do.

    Args:
        pairs: The pairs of corresponding columns on which the examples were matched.
        matches: The examples that were matched.
    """
    if any(column.kind is not ColumnKind.WHOLE for pair in pairs for column in pair.columns):
        return False
    left, right = _list_unpaired_columns(split, other, pairs)
    left_shapes, right_shapes = ({(c.name, c.layout.width) for c in side} for side in (left, right))
    if left_shapes <= right_shapes or right_shapes <= left_shapes:
        return False
    return not any(
        np.mean(a == b) >= _MIN_AGREEMENT or are_labels_equal_up_to_encoding(a, b)
        for a, b in _sample_matched_cells(left, right, matches)
    )


def _match_without_identifiers(column_pairing: ColumnPairing) -> Iterator[Matches]:
    """Yield the examples that two splits share when ID columns are ignored, as IDs may be regenerated.

    Up to two sets of matches are yielded. One ignores numeric IDs, such as row numbers, but compares text
    IDs, such as UUIDs. The other ignores all IDs, and is yielded only if the agreement is unlikely to be a
    coincidence.

    Args:
        column_pairing: The corresponding columns of the two splits, and the columns without a counterpart.
    """
    if any(column.is_varied and not column.is_identifier for column in column_pairing.unpaired):
        return
    other_pairs = [pair for pair in column_pairing.pairs if not pair.is_identifier]
    codes = [
        pair for pair in column_pairing.pairs if pair.is_identifier and pair.left.kind is ColumnKind.CODE
    ]
    if codes and (column_pairing.unpaired or len(other_pairs) + len(codes) < len(column_pairing.pairs)):
        yield Matches.from_digests(*compute_example_keys([*other_pairs, *codes]))
    # Columns of few values can repeat by design, as the calendar does from year to year. A column whose
    # values the splits do not share, such as the year or a running time, is then what tells them apart.
    if other_pairs and (not column_pairing.unpaired or _are_columns_informative(other_pairs)):
        left, right = compute_example_keys(other_pairs)
        if _is_significant_agreement(KeyAgreement.from_keys(left, right), other_pairs):
            yield Matches.from_digests(left, right)


def _match_leaving_one_column_out(
    split: SplitDigests, other: SplitDigests, column_pairing: ColumnPairing
) -> Iterator[Matches]:
    for remaining, left, right in _iter_keys_without_one_column(column_pairing):
        agreement = KeyAgreement.from_keys(left, right)
        if (_is_significant_agreement(agreement, remaining) and _are_columns_informative(remaining)) or (
            agreement.is_total
            and _has_recoded_column(split, other, remaining, match_unique_keys(left, right))
        ):
            yield Matches.from_digests(left, right)


def _iter_keys_without_one_column(
    column_pairing: ColumnPairing,
) -> Iterator[tuple[list[ColumnPair], Digests, Digests]]:
    """Yield hashes of two splits' examples, each time leaving out one column that may have been changed.

    ID columns are always left out. If one other column has no counterpart, that is the column left out, and
    if several have none, nothing is yielded. Otherwise each column is left out in turn, except for columns of
    mostly distinct free text or arrays.

    Args:
        column_pairing: The corresponding columns of the two splits, and the columns without a counterpart.

    Yields:
        The pairs of columns that were hashed, the left split's hashes, and the right split's hashes.
    """
    pairs = [pair for pair in column_pairing.pairs if not pair.is_identifier]
    changed = [column for column in column_pairing.unpaired if not column.is_identifier]
    if len(changed) > 1 or not pairs:
        return
    left, right = compute_example_keys(pairs)
    if changed:
        yield pairs, left, right
    elif len(pairs) > 1:
        for index, pair in enumerate(pairs):
            if not (pair.left.kind is ColumnKind.CONTENT and pair.is_varied):
                left_term, right_term = compute_column_hash_terms(pair, index)
                yield pairs[:index] + pairs[index + 1 :], left - left_term, right - right_term


def _match_by_text_ids(
    split: SplitDigests, other: SplitDigests, column_pairing: ColumnPairing
) -> Iterator[Matches]:
    """Yield the examples of `split` and `other` with equal text IDs, such as image file names.

    Nothing is yielded unless there is exactly one column besides the text IDs, and the two splits hold the
    same labels in it in different encodings, such as "yes" and 1.

    Args:
        column_pairing: The corresponding columns of the two splits, and the columns without a counterpart.
    """
    codes = [
        pair for pair in column_pairing.pairs if pair.is_identifier and pair.left.kind is ColumnKind.CODE
    ]
    if codes and len(column_pairing.pairs) + len(column_pairing.unpaired) == len(codes) + 1:
        matches = Matches.from_digests(*compute_example_keys(codes))
        if _has_recoded_column(split, other, codes, matches):
            yield matches


def _has_recoded_column(
    split: SplitDigests, other: SplitDigests, pairs: Sequence[ColumnPair], matches: Matches
) -> bool:
    return any(
        are_labels_equal_up_to_encoding(a, b)
        for a, b in _sample_matched_cells(*_list_unpaired_columns(split, other, pairs), matches)
    )


def _list_unpaired_columns(
    split: SplitDigests, other: SplitDigests, pairs: Sequence[ColumnPair]
) -> tuple[list[ColumnDigests], list[ColumnDigests]]:
    """Return the columns of `split`, and those of `other`, that are in none of `pairs`."""
    left_names, right_names = {pair.left.name for pair in pairs}, {pair.right.name for pair in pairs}
    return (
        [column for column in split.columns.values() if column.name not in left_names],
        [column for column in other.columns.values() if column.name not in right_names],
    )


def _sample_matched_cells(
    left: Sequence[ColumnDigests], right: Sequence[ColumnDigests], matches: Matches
) -> Iterator[tuple[Digests, Digests]]:
    """Yield the cell hashes of a sample of matched examples, for each combination of two splits' columns.

    Args:
        left: Columns of the first split. Constant ones are skipped, since they carry no information.
        right: Columns of the second split.
        matches: The pairs of matching examples to sample from.

    Yields:
        Two aligned arrays of cell hashes, from one `left` column and one `right` column.
    """
    sample = slice(None, None, 1 + len(matches) // _SAMPLE_SIZE)
    for a, b in product((column for column in left if len(column.get_distinct_digests()) > 1), right):
        left_cells, right_cells = ColumnPair(a, b, exact=False).digests
        yield left_cells[matches.indices[sample]], right_cells[matches.other_indices[sample]]


def _is_significant_agreement(agreement: KeyAgreement, pairs: Sequence[ColumnPair]) -> bool:
    return agreement.exceeds_chance_agreement(pairs) or (
        agreement.is_total and _are_columns_informative(pairs)
    )


def _are_columns_informative(pairs: Sequence[ColumnPair]) -> bool:
    """Return whether the column `pairs` carry enough information that equal values imply the same example.

    An image or a text does. A date does not, since it only gives an example's position in a sequence.
    """
    return _can_identify_examples(pairs) or have_high_entropy(pairs)


def _can_identify_examples(pairs: Sequence[ColumnPair], *, allow_codes: bool = False) -> bool:
    """Return whether the column `pairs` include a type of data that distinguishes examples.

    Only columns with mostly distinct values count. One column of content (free text or arrays) is enough, and
    so are two columns of real numbers.

    Args:
        allow_codes: Whether one column of text IDs, such as UUIDs, is also enough.
    """
    kinds = [pair.left.kind for pair in pairs if pair.is_varied]
    return (
        ColumnKind.CONTENT in kinds
        or (allow_codes and ColumnKind.CODE in kinds)
        or kinds.count(ColumnKind.REAL) > 1
    )
