"""Finds where a held-out split's examples occur elsewhere in the registry.

The search covers either the current registry or its state before a given ledger event.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from sqlalchemy import Connection

from registry.db.seal.openings import get_freeze_event_id, list_frozen_held_out_splits, list_opened_splits
from registry.db.seal.recovered_openings import RecoveredSplit, list_recovered_splits
from registry.db.studies.versions import (
    SplitRow,
    get_version_splits,
    list_development_splits,
    list_version_names,
)
from registry.model.version import Version
from registry.splits.overlap import rules_0_1_0
from registry.splits.overlap.columns import Matches
from registry.splits.overlap.comparison import GroupOverlap, MatchesBySplit, NearDuplicates, SplitComparer
from registry.store.store import Store


@dataclass(frozen=True)
class SplitHistory:
    """The earlier openings of one held-out split's examples, and their overlap with non-held-out data."""

    openings: Mapping[int, int]  # the version of each event that opened any of them, in any study
    before_freeze: frozenset[int]  # those events that came before this version's freeze, if it has one
    in_development: int  # how many are also in a development split of any version of any study
    shared_groups: int  # with data.group: how many of their groups are also in a development split
    groups: int
    too_early: int  # with data.time: how many are not later than all development examples
    near_duplicates: int  # how many have a text much like a development one, and are not in_development
    frozen_alike: tuple[str, ...]  # the other studies that have a version frozen on any of them
    recalled: frozenset[str]  # event hashes of their openings that were recovered after a rollback
    uncompared: frozenset[SplitRow]  # the splits that lack files which a full comparison needs


@dataclass(frozen=True)
class DevelopmentOverlap:
    """The overlap between a held-out split's examples and development data (splits not held out)."""

    identical: Mapping[SplitRow, Matches]  # in any version of any study, this version's splits first
    groups: GroupOverlap
    too_early: MatchesBySplit
    near_duplicates: NearDuplicates
    uncompared: list[SplitRow]


def build_split_history(
    connection: Connection, overlaps: SplitComparer, version: Version, split: str, before: int | None = None
) -> SplitHistory:
    """Return the earlier openings of the examples in `split`, and their overlap with non-held-out data.

    Args:
        overlaps: Performs and caches the comparisons of splits.
        split: The name of a held-out split of `version`.
        before: If set, only ledger events with lower IDs count.

    Raises:
        CheckError: A split of `version` cannot be read.
    """
    split_row = get_version_splits(connection, version.id)[split]
    opened, recalled = list_opened_splits(connection, before), list_recovered_splits(connection, before)
    frozen = [
        other for other in list_frozen_held_out_splits(connection, before) if other.study != version.study
    ]
    held_out: list[SplitRow] = [*opened, *recalled, *frozen]
    matches = overlaps.match_examples_in_splits(split_row, held_out, version.protocol.exact, opened=True)
    openings = {other.event: other.version_id for other in opened if matches[other]}
    overlap = find_development_overlap(connection, overlaps, version, split, before)
    return SplitHistory(
        openings=openings,
        before_freeze=frozenset(
            event for event in openings if _precedes_freeze(connection, event, version.id)
        ),
        in_development=_count_matched_examples(split_row, overlap.identical.values()),
        shared_groups=overlap.groups.shared_count,
        groups=overlap.groups.group_count,
        too_early=_count_matched_examples(split_row, overlap.too_early.values()),
        near_duplicates=_count_matched_examples(split_row, overlap.near_duplicates.matches.values()),
        frozen_alike=tuple(sorted({other.study for other in frozen if matches[other]})),
        recalled=frozenset(other.event_sha256 for other in recalled if matches[other]),
        uncompared=frozenset(
            [
                *overlap.uncompared,
                *(other for other in matches if overlaps.get_missing_files(split_row, other)),
            ]
        ),
    )


def find_development_overlap(
    connection: Connection,
    overlaps: SplitComparer,
    version: Version,
    split: str,
    before: int | None = None,
    *,
    all_text: bool = False,
) -> DevelopmentOverlap:
    """Return where the examples of the held-out `split` of `version` occur in data that is not held out.

    Identical examples are searched for in all studies. Group IDs (such as patient IDs), timestamps and
    near-duplicate texts are compared only among the splits of `version`, since another version may number its
    groups differently.

    Args:
        overlaps: Performs and caches the comparisons of splits.
        before: If set, only ledger events with lower IDs count.
        all_text: Whether to search every text column for near-duplicates. By default, columns are skipped
            once they would exceed a limit on the total amount of text.
    """
    splits = get_version_splits(connection, version.id)
    data, exact = version.protocol.data, version.protocol.exact
    split_row, development = splits[split], [other for other in splits.values() if not other.held_out]
    distinct: dict[tuple[str, str], SplitRow] = {}
    for other in (*development, *list_development_splits(connection, before)):
        distinct.setdefault((other.sha256, other.identity_columns), other)
    identical = overlaps.match_examples_in_splits(split_row, list(distinct.values()), exact)

    near_duplicates = overlaps.match_near_duplicates(split_row, development, limited=not all_text)
    repeated = [matches.indices for matches in identical.values()]
    return DevelopmentOverlap(
        identical=identical,
        groups=overlaps.find_group_overlap(split_row, development, data.group, exact)
        if data and data.group
        else GroupOverlap(0, 0, {}),
        too_early=overlaps.find_temporal_leakage_examples(split_row, development, data.time)
        if data and data.time
        else {},
        near_duplicates=replace(
            near_duplicates,
            matches={
                name: matches.exclude_indices(repeated) for name, matches in near_duplicates.matches.items()
            },
        ),
        uncompared=[other for other in identical if overlaps.get_missing_files(split_row, other)],
    )


def format_split_names(connection: Connection, splits: Iterable[SplitRow]) -> list[str]:
    """Return a label for each of `splits`, such as `"test" of toy`, in sorted order.

    A label has no version number, so registering a later version does not change it.
    """
    studies = {name.version_id: name.plain for name in list_version_names(connection)}
    pairs = {
        (split.study if isinstance(split, RecoveredSplit) else studies[split.version_id], split.name)
        for split in splits
    }
    return [f'"{name}" of {study}' for study, name in sorted(pairs)]


def _count_matched_examples(split: SplitRow, all_matches: Iterable[Matches]) -> int:
    is_matched = np.zeros(split.n, dtype=bool)
    for matches in all_matches:
        is_matched[matches.indices] = True
    return int(is_matched.sum())


def compute_legacy_split_history(
    connection: Connection, store: Store, version_id: int, split: str, before: int | None
) -> tuple[set[int], int]:
    """Find earlier uses of the examples in the held-out `split`, by the matching rules of Sealbook 0.1.0.

    Args:
        before: If set, only ledger events with lower IDs count.

    Returns:
        The IDs of the ledger events that opened any of the examples before the freeze of `version_id`, and
        the number of the examples that also occur in a split that is not held out.
    """
    comparer = rules_0_1_0.LegacySplitComparer(store)
    split_row = get_version_splits(connection, version_id)[split]
    earlier = [
        other
        for other in list_opened_splits(connection, before)
        if _precedes_freeze(connection, other.event, version_id)
    ]
    leaked = np.zeros(split_row.n, dtype=bool)
    for other in list_development_splits(connection, before):
        leaked |= comparer.mark_shared_examples(split_row, other)
    events = {other.event for other in earlier if comparer.mark_shared_examples(split_row, other).any()}
    return events, int(leaked.sum())


def _precedes_freeze(connection: Connection, event: int, version_id: int) -> bool:
    """Return whether the ledger `event` precedes the freeze of `version_id`, or True if it has no freeze."""
    frozen = get_freeze_event_id(connection, version_id)
    return frozen is None or event < frozen
