"""Listing of the held-out examples that overlap with development data, by index and without their values."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from registry.db.studies.versions import list_version_names
from registry.handle import Registry
from registry.model.row_set import RowSet
from registry.model.version import VersionName
from registry.seal.caveats.split_history import find_development_overlap, format_split_names
from registry.splits.overlap.columns import Matches
from registry.splits.overlap.comparison import UNKNOWN_POSITION, create_split_comparer
from registry.studies import versions

COLUMNS = ["split", "position", "why", "other_study", "other_split", "other_position"]
OverlapRow = tuple[str, int, str, str, str, int | None]


class OverlapKind(StrEnum):
    """The way in which a held-out example overlaps with development data."""

    SAME_EXAMPLE = "same example"
    SAME_GROUP = "same group"
    TOO_EARLY = "too early"
    NEAR_DUPLICATE = "near-duplicate"


@dataclass(frozen=True)
class OverlapFinding:
    """The examples of one held-out split that overlap with one development split in the same way.

    Attributes:
        split: The name of the held-out split.
        kind: The way in which the examples overlap, such as being identical or near-duplicates.
        other_study: The study that has the development split.
        other_split: The name of the development split.
        matches: The indices of the overlapping examples in both splits.
    """

    split: str
    kind: OverlapKind
    other_study: str
    other_split: str
    matches: Matches

    def iter_rows(self) -> Iterator[OverlapRow]:
        """Yield one table row for each held-out example that overlaps with the development split.

        A row holds the held-out split's name, the example's index, the kind of overlap, the names of the
        development split's study and of that split, and the index of the matching development example. The
        last index is None if it is unknown.
        """
        for held_out_position, other_position in zip(
            self.matches.indices.tolist(), self.matches.other_indices.tolist(), strict=True
        ):
            position = None if other_position == UNKNOWN_POSITION else other_position
            yield self.split, held_out_position, self.kind.value, self.other_study, self.other_split, position


@dataclass(frozen=True)
class OverlapReport:
    """The overlaps of a version's held-out splits with development data, and what could not be compared."""

    split_sizes: dict[str, int]  # of the held-out splits
    findings: list[OverlapFinding]
    skipped_columns: list[str]  # the columns with too much text to search for near-duplicates
    uncompared_splits: list[str]  # the splits of other studies that lack files

    def to_row_set(self) -> RowSet:
        """Return a table with one row for each overlap, sorted by held-out split and by example index."""
        return RowSet(
            COLUMNS, heapq.merge(*(finding.iter_rows() for finding in self.findings), key=lambda row: row[:2])
        )

    def count_by_kind(self, split: str) -> dict[OverlapKind, int]:
        """Return the number of distinct examples of `split` that have each kind of overlap."""
        matches_by_kind = {
            kind: [f.matches for f in self.findings if (f.split, f.kind) == (split, kind)]
            for kind in OverlapKind
        }
        return {kind: len(Matches.union(matches)) for kind, matches in matches_by_kind.items() if matches}


def build_overlap_report(registry: Registry, study: VersionName, *, all_text: bool = False) -> OverlapReport:
    """Find the held-out examples of the study version `study` that overlap with development data.

    An example overlaps if, for instance, it is identical or nearly identical to a development example. The
    search uses the registry's current contents, so it may find overlaps that were unknown when `study` was
    opened.

    Args:
        all_text: Whether to search for near-duplicates even in columns with so much text that they are
            skipped by default.
    """
    overlaps = create_split_comparer(registry.store)
    findings: list[OverlapFinding] = []
    skipped: set[str] = set()
    uncompared: set[str] = set()
    with registry.db.read() as connection:
        version = versions.load_version(connection, study.version_id)
        studies = {name.version_id: name.study for name in list_version_names(connection)}
        for split in version.protocol.held_out:
            split_overlap = find_development_overlap(connection, overlaps, version, split, all_text=all_text)
            findings += [
                OverlapFinding(
                    split, OverlapKind.SAME_EXAMPLE, studies[other.version_id], other.name, matches
                )
                for other, matches in split_overlap.identical.items()
            ]
            matches_by_kind = {
                OverlapKind.SAME_GROUP: split_overlap.groups.members,
                OverlapKind.TOO_EARLY: split_overlap.too_early,
                OverlapKind.NEAR_DUPLICATE: split_overlap.near_duplicates.matches,
            }
            findings += [
                OverlapFinding(split, kind, study.study, other, matches)
                for kind, by_split in matches_by_kind.items()
                for other, matches in by_split.items()
            ]
            skipped.update(split_overlap.near_duplicates.skipped_columns)
            uncompared.update(format_split_names(connection, split_overlap.uncompared))
    sizes = {split: version.splits[split].n for split in version.protocol.held_out}
    return OverlapReport(
        sizes, [finding for finding in findings if finding.matches], sorted(skipped), sorted(uncompared)
    )
