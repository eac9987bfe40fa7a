"""Detects that the database was rolled back to an older state, and so lost openings or looks.

Each opening and look also writes a marker file to the file store. A marker that has no database row reveals a
rollback.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.seal import recovered_openings
from registry.db.seal.recovered_openings import OpeningRecord
from registry.db.studies.versions import get_digest_files_by_split
from registry.integrity.checks import Check, Problem
from registry.model.caveats import quote_names
from registry.store.opening_markers import OpeningMarkers
from registry.store.store import Store
from registry.store.tombstones import OmittedFileError

ROLLBACK_ADVICE = (
    "The database was restored from an old backup or copied without its -wal file, or a copy of it shares "
    "the store. Restore the newer database. If that is gone, `sealbook repair` puts what was forgotten back "
    "on record, and any later opening of those examples is exploratory."
)


@dataclass(frozen=True)
class UnrecordedOpening:
    """An opening or a look that has a marker file in the store, but no row in the database."""

    event_sha256: str
    marker_url: str
    records: Sequence[OpeningRecord]  # empty if the marker file is damaged

    def __str__(self) -> str:
        if self.records:
            return f"the database has forgotten {describe_opening(self.records)}, which the store remembers"
        return (
            f"the database has forgotten an opening or a look, and the store's note of it, "
            f"{self.marker_url}, is damaged. "
            "Restore that file from a backup of the store. If there is none, delete it, and "
            "declare `seen_before` in each study whose examples may have been opened"
        )


def list_unrecorded_openings(
    connection: Connection, store: Store, registry_id: str
) -> list[UnrecordedOpening]:
    """Return the openings and looks that `store` records and the database lacks, oldest first."""
    markers = OpeningMarkers(store.volume, registry_id)
    return _find_unrecorded_openings(connection, markers, markers.list_event_hashes())


def check_openings(connection: Connection, store: Store, registry_id: str, *, with_files: bool) -> Check:
    """Check that every opening and look with a marker file in `store` has a row in the database.

    A missing row shows that the database was rolled back to an older state.

    Args:
        with_files: Whether to also verify the stored files of example hashes that are used only by openings
            that were restored after a rollback.

    Returns:
        The result of the check, with one problem for each missing row or damaged file.
    """
    markers = OpeningMarkers(store.volume, registry_id)
    events = markers.list_event_hashes()
    unrecorded = _find_unrecorded_openings(connection, markers, events)
    check = Check("Openings", "remembered by the store, and on record", len(events) - len(unrecorded))
    check.problems += [Problem(f"{opening}. {ROLLBACK_ADVICE}") for opening in unrecorded]
    if with_files:
        for error in store.verify_files(find_unregistered_digest_files(connection)).values():
            if not isinstance(error, OmittedFileError):
                message = f"the digests of a recalled opening: {error} Run `sealbook repair`."
                check.problems.append(Problem(message))
    return check


def find_unregistered_digest_files(connection: Connection) -> dict[str, str]:
    """Return the digest files that are used by a recovered opening but not by any registered split.

    A digest file holds the hashes of a split's examples. A recovered opening is one whose rows were restored
    from the file store after a database rollback.

    Returns:
        A map from each digest file's hash to the hash of its split's data.
    """
    registered = {file for files in get_digest_files_by_split(connection).values() for file in files}
    rows = recovered_openings.list_recovered_openings_and_looks(connection)
    return {row.digests_sha256: row.sha256 for row in rows if row.digests_sha256 not in registered}


def describe_opening(records: Sequence[OpeningRecord]) -> str:
    """Return a phrase that identifies one opening or look, given its `records` (one for each split)."""
    first, splits = records[0], " and ".join(quote_names(row.split for row in records))
    action = "a look at a held-out job of" if first.look else f"the opening of {splits} by"
    timestamp = first.opened_at.replace("T", " ").replace("Z", " UTC")
    return f"{action} {first.study} v{first.number} at {timestamp}"


def group_by_event(records: Iterable[OpeningRecord]) -> list[list[OpeningRecord]]:
    """Group `records` by the ledger event of their opening or look, in order of first appearance."""
    grouped = defaultdict(list)
    for row in records:
        grouped[row.event_sha256].append(row)
    return list(grouped.values())


def _find_unrecorded_openings(
    connection: Connection, markers: OpeningMarkers, events: set[str]
) -> list[UnrecordedOpening]:
    if unknown := events - recovered_openings.get_opening_event_hashes(connection):
        # Another process may have opened a study, and written its marker, since this transaction began.
        unknown -= recovered_openings.fetch_current_opening_event_hashes(connection)
    openings = [
        UnrecordedOpening(
            event, markers.get_marker_url(event), [OpeningRecord(**row) for row in markers.read(event) or ()]
        )
        for event in sorted(unknown)
    ]
    return sorted(
        openings, key=lambda opening: [(row.opened_at, bool(row.look)) for row in opening.records[:1]]
    )
