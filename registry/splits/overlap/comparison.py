"""Comparison of registered splits for shared examples, shared groups, time order and near-duplicate texts."""

import json
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, proxy

import numpy as np
from numpy.typing import NDArray

from registry import progress
from registry.db.studies.versions import SplitRow
from registry.errors import CheckError
from registry.formats import arrays, example_digests_v1, example_digests_v2
from registry.formats.example_digests_v1 import Digests
from registry.formats.example_digests_v2 import DEFAULT_VARIANT, EXACT_VARIANT, TEXT_DTYPE, ColumnKind
from registry.splits.overlap import near_duplicates, rules_0_1_0
from registry.splits.overlap.columns import ColumnDigests, Matches, SplitDigests, count_distinct
from registry.splits.overlap.missing_files import MissingFiles, MissingFilesByKey, get_split_key
from registry.splits.overlap.rules import find_shared_examples
from registry.splits.overlap.time_column import parse_time_columns
from registry.store.store import Store

T = TypeVar("T")
S = TypeVar("S", bound=SplitRow)
MatchesBySplit = Mapping[str, Matches]  # by the name of the other split

UNKNOWN_POSITION = -1
_MAX_CACHED_SPLITS = 16  # digests can be as large as the data, and a registry may have hundreds of splits


@dataclass(frozen=True)
class GroupOverlap:
    """The overlap between the groups (values of the `data.group` column) of a split and of other splits.

    Attributes:
        group_count: The number of groups in the split.
        shared_count: The number of those groups that also occur in another split.
        members: The split's examples that belong to a shared group, by the other split's name.
    """

    group_count: int
    shared_count: int
    members: MatchesBySplit


@dataclass(frozen=True)
class NearDuplicates:
    """The examples of a split whose text nearly equals a text of another split."""

    matches: MatchesBySplit
    skipped_columns: tuple[str, ...]  # the columns that have too much text to compare


@dataclass
class _ComparisonCache:
    results: dict[Hashable, Any] = field(default_factory=dict)
    columns: dict[str, dict[str, ColumnDigests]] = field(default_factory=dict)  # least recently used first


_CACHES: WeakKeyDictionary[Store, _ComparisonCache] = WeakKeyDictionary()


def create_split_comparer(store: Store, missing_files: MissingFilesByKey | None = None) -> "SplitComparer":
    """Return a `SplitComparer` whose results are cached for the lifetime of `store`.

    Args:
        missing_files: The split files that an earlier comparison could not read. If given, exactly those
            files are treated as missing, so that the earlier result is reproduced.
    """
    return SplitComparer(store, _CACHES.setdefault(store, _ComparisonCache()), missing_files)


class SplitComparer:
    """Compares a registered data split with other splits, to detect leakage between them.

    It finds identical examples, shared group IDs (such as patient IDs), overlapping time ranges and
    near-duplicate texts. A method's `exact` parameter names the text columns that are compared without
    normalization. Pass the `data.exact` setting of the protocol of the split that is being checked.
    """

    def __init__(
        self, store: Store, cache: _ComparisonCache, missing_files: MissingFilesByKey | None = None
    ) -> None:
        self._store, self._cache, self._is_repeat = store, cache, missing_files is not None
        self.missing_files = dict(missing_files or {})

    def match_examples_in_splits(
        self, split: SplitRow, others: Sequence[S], exact: Collection[str], *, opened: bool = False
    ) -> dict[S, Matches]:
        """Return, for each split in `others`, the examples of `split` that also occur in that split.

        If a split of another study version has unreadable files, that is recorded in `self.missing_files` and
        does not raise an error.

        Args:
            exact: The text columns that are compared without normalization.
            opened: Whether `others` are held-out data, in which case examples that differ only in their label
                also match.
        """
        matches = {}
        with progress.track_task(
            f'Comparing split "{split.name}" with others', len(others), "splits"
        ) as task:
            for other in others:
                matches[other] = self._match_with_available_files(split, other, exact, opened)
                task.advance()
        return matches

    def get_missing_files(self, split: SplitRow, other: SplitRow) -> MissingFiles | None:
        """Return which stored files of the split `other` were unreadable when it was compared with `split`.

        Returns:
            A value that says whether only the data file, or also the file of example hashes, was unreadable.
            It is None if no file was recorded as unreadable.
        """
        return (
            self.missing_files.get(get_split_key(other))
            if _can_tolerate_missing_files(split, other)
            else None
        )

    def match_examples(
        self, split: SplitRow, other: SplitRow, exact: Collection[str] = (), *, opened: bool = False
    ) -> Matches:
        """Return the examples of `split` that `other` also contains.

        Args:
            exact: The text columns that are compared without normalization.
            opened: Whether `other` is held-out data, in which case a relabelled example also matches.
        """

        def compute_matches() -> Matches:
            if split.sha256 == other.sha256:
                return Matches(np.arange(split.n), np.arange(split.n))
            return find_shared_examples(
                self._load_examples(split, exact), self._load_examples(other), opened=opened
            )

        identities = split.identity_columns, other.identity_columns
        return self._get_or_compute(
            ("same", split.sha256, other.sha256, *identities, opened, *exact), compute_matches
        )

    def find_group_overlap(
        self, split: SplitRow, others: Sequence[SplitRow], column: str, exact: Collection[str]
    ) -> GroupOverlap:
        """Return the groups of `split` that also occur in `others`, with their examples.

        Args:
            column: The column whose value is an example's group, such as a patient ID.
            exact: The text columns that are compared without normalization.
        """

        def compute_overlap() -> GroupOverlap:
            digests = self.get_group_digests(split, column, exact)
            members = {
                o.name: Matches.from_digests(digests, self.get_group_digests(o, column, exact))
                for o in others
            }
            shared = digests[Matches.union(members.values()).indices]
            return GroupOverlap(
                len(count_distinct(digests)[0]), len(count_distinct(shared)[0]) if len(shared) else 0, members
            )

        return self._get_or_compute(
            ("groups", column, column in exact, *_build_cache_key(split, others)), compute_overlap
        )

    def get_group_digests(self, split: SplitRow, column: str, exact: Collection[str]) -> Digests:
        """Return the hash of each example's value in `column`, which holds the group IDs of `split`.

        Text is normalized before it is hashed, unless `column` is in `exact`.
        """
        return self._load_columns(split)[column].get_digests(
            EXACT_VARIANT if column in exact else DEFAULT_VARIANT
        )

    def find_temporal_leakage_examples(
        self, split: SplitRow, others: Sequence[SplitRow], column: str
    ) -> MatchesBySplit:
        """Return the examples of `split` whose timestamp is not later than every timestamp in `others`.

        Args:
            column: The name of the timestamp column.

        Returns:
            A dict with one entry, keyed by the name of the split in `others` that has the latest timestamp.
            The value pairs each early example with the example that has that timestamp. The dict is empty if
            `others` is empty.
        """

        def compute_matches() -> MatchesBySplit:
            if not others:
                return {}
            times = parse_time_columns(
                {s.name: _read_column_values(self._store, s.sha256, column) for s in (split, *others)}, column
            )
            latest = {other.name: int(times[other.name].argmax()) for other in others}
            last = max(latest, key=lambda other: times[other][latest[other]])
            early = np.flatnonzero(times[split.name] <= times[last][latest[last]])
            return {last: Matches(early, np.full(len(early), latest[last]))}

        return self._get_or_compute(("times", column, *_build_cache_key(split, others)), compute_matches)

    def match_near_duplicates(
        self, split: SplitRow, others: Sequence[SplitRow], *, limited: bool = True
    ) -> NearDuplicates:
        """Return the examples of `split` whose text nearly or exactly equals a text in the splits `others`.

        Only columns with the same name are compared.

        Args:
            limited: Whether to skip any column that would bring the total number of compared characters above
                the limit `near_duplicates.MAX_CHARACTERS`.
        """

        def compute_matches() -> NearDuplicates:
            matches_by_split: dict[str, list[Matches]] = {other.name: [] for other in others}
            remaining_characters, skipped = near_duplicates.MAX_CHARACTERS, []
            for name, size in self._count_text_characters(split).items():
                splits_with_column = [other for other in others if name in self._count_text_characters(other)]
                if not splits_with_column:
                    continue
                size += sum(self._count_text_characters(other)[name] for other in splits_with_column)
                if limited and size > remaining_characters:
                    skipped.append(name)
                    continue
                remaining_characters -= size
                for other, matches in self._match_text_column(split, splits_with_column, name).items():
                    matches_by_split[other].append(matches)
            return NearDuplicates(
                {name: Matches.union(parts) for name, parts in matches_by_split.items()}, tuple(skipped)
            )

        return self._get_or_compute(("texts", limited, *_build_cache_key(split, others)), compute_matches)

    def _match_with_available_files(
        self, split: SplitRow, other: SplitRow, exact: Collection[str], opened: bool
    ) -> Matches:
        while (missing := self.get_missing_files(split, other)) is not MissingFiles.BOTH:
            try:
                return (self._match_by_digests if missing else self.match_examples)(
                    split, other, exact, opened=opened
                )
            except CheckError:
                if self._is_repeat or not _can_tolerate_missing_files(split, other):
                    raise
                self._get_or_compute(("sound", split.sha256), lambda: self._require_intact_data(split))
                self.missing_files[get_split_key(other)] = MissingFiles.BOTH if missing else MissingFiles.DATA
        return Matches.union()

    def _require_intact_data(self, split: SplitRow) -> None:
        """Raise `CheckError` if the stored data of `split` is damaged.

        A failed comparison calls this, so that damage to `split` is not blamed on the split it was compared
        with.
        """
        for error in self._store.verify_files([split.sha256]).values():
            raise error

    def _match_by_digests(
        self, split: SplitRow, other: SplitRow, exact: Collection[str], *, opened: bool
    ) -> Matches:
        def compute_matches() -> Matches:
            content = self._store.get_buffer(other.digests_sha256)
            if (digests := example_digests_v2.read_digest_file(content)) is not None:
                columns = {layout.name: ColumnDigests(layout, cells, None) for layout, cells in digests}
                other_examples = SplitDigests(columns, _parse_identity_columns(other))
                return find_shared_examples(self._load_examples(split, exact), other_examples, opened=opened)
            # The digests of release 0.1.0 can be compared only by that release's rules.
            split_digests = example_digests_v1.compute_cell_digests(
                arrays.decode_arrays(self._store.get_buffer(split.sha256))
            )
            shared = rules_0_1_0.compute_shared_mask(
                rules_0_1_0.LegacySplitDigests.from_digests(split_digests, _parse_identity_columns(split)),
                rules_0_1_0.LegacySplitDigests.from_digests(
                    arrays.decode_arrays(content), _parse_identity_columns(other)
                ),
            )
            return Matches(np.flatnonzero(shared), np.full(shared.sum(), UNKNOWN_POSITION))

        cache_key = split.sha256, other.digests_sha256, split.identity_columns, other.identity_columns
        return self._get_or_compute(("same by digests", *cache_key, opened, *exact), compute_matches)

    def _count_text_characters(self, split: SplitRow) -> dict[str, int]:
        """Return the number of characters in each free-text column of `split`."""
        layouts = (column.layout for column in self._load_columns(split).values())
        return {
            c.name: c.characters
            for c in layouts
            if (c.dtype, c.kind, c.width) == (TEXT_DTYPE, ColumnKind.CONTENT, 1)
        }

    def _match_text_column(self, split: SplitRow, others: Sequence[SplitRow], column: str) -> MatchesBySplit:
        split_texts, *texts = (
            example_digests_v2.convert_column_to_texts(_read_column_values(self._store, s.sha256, column))
            for s in (split, *others)
        )
        nearest = near_duplicates.find_near_duplicates(split_texts, list(chain.from_iterable(texts)))
        indices, other_indices = np.array(list(nearest), np.intp), np.array(list(nearest.values()), np.intp)
        matches, start = {}, 0
        for other in others:
            is_in_other = (start <= other_indices) & (other_indices < start + other.n)
            matches[other.name] = Matches(indices[is_in_other], other_indices[is_in_other] - start)
            start += other.n
        return matches

    def _get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache.results:
            self._cache.results[key] = compute()
        result: T = self._cache.results[key]
        return result

    def _load_examples(self, split: SplitRow, exact: Collection[str] = ()) -> SplitDigests:
        return SplitDigests(self._load_columns(split), _parse_identity_columns(split), exact)

    def _load_columns(self, split: SplitRow) -> dict[str, ColumnDigests]:
        cached = self._cache.columns
        columns = cached.pop(split.sha256, {}) or self._read_columns(split)
        cached[split.sha256] = columns
        for oldest in list(cached)[:-_MAX_CACHED_SPLITS]:
            cached.pop(oldest, None)
        return columns

    def _read_columns(self, split: SplitRow) -> dict[str, ColumnDigests]:
        digests = None
        with suppress(CheckError):
            digests = example_digests_v2.read_digest_file(self._store.get_buffer(split.digests_sha256))
        if digests is None:  # the file is lost, or release 0.1.0 registered the split
            data = arrays.decode_arrays(self._store.get_buffer(split.sha256))
            digests = [example_digests_v2.digest_column(name, column) for name, column in data.items()]
        # A strong reference to the store would keep its entry in the weak-keyed cache alive forever.
        values = partial(_read_column_values, proxy(self._store), split.sha256)
        return {
            layout.name: ColumnDigests(layout, cells, partial(values, layout.name))
            for layout, cells in digests
        }


def _can_tolerate_missing_files(split: SplitRow, other: SplitRow) -> bool:
    return other.version_id != split.version_id and other.sha256 != split.sha256


def _parse_identity_columns(split: SplitRow) -> tuple[str, ...]:
    return tuple(json.loads(split.identity_columns))


def _read_column_values(store: Store, sha256: str, column: str) -> NDArray[Any]:
    return arrays.decode_arrays(store.get_buffer(sha256))[column]


def _build_cache_key(split: SplitRow, others: Sequence[SplitRow]) -> list[tuple[str, str]]:
    return [(row.name, row.sha256) for row in (split, *others)]
