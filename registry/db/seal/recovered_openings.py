"""Queries that keep openings and looks on record if the database is rolled back to an older backup.

Each opening and look is also written to the file store, from which it can be restored to the ledger.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, and_, select, union

from registry.db import ledger
from registry.db.queries import build_before_event_filter, build_id_filter, fetch_all, select_fields
from registry.db.schema import attempt, event, job, look, opening, recalled_opening, split, version
from registry.db.studies.versions import SplitRow
from registry.formats.events import hash_event
from registry.formats.hashing import to_canonical_json
from registry.model.states import EventKind, LookKind


@dataclass(frozen=True)
class OpeningRecord:
    """A record that one held-out split was opened or looked at, in the form kept in the file store.

    The record must outlast a rollback of the database to an older backup. It therefore contains no row IDs,
    which would be reassigned.
    """

    event_sha256: str
    study: str
    number: int
    split: str
    opened_at: str
    n: int
    sha256: str
    digests_sha256: str
    identity_columns: str
    facts: str  # Canonical JSON. For a look, "look" is its kind and "jobs" lists its job keys.

    @property
    def look(self) -> LookKind | None:
        """The kind of look that this object records, or None if it records an opening."""
        kind = json.loads(self.facts).get("look")
        return LookKind(kind) if kind else None


@dataclass(frozen=True)
class RecoveredRecord(OpeningRecord):
    """An `OpeningRecord` that was lost in a database rollback and restored from the file store."""

    event: int  # ID of the RECALL event that restored it to the ledger


@dataclass(frozen=True)
class RecoveredSplit(SplitRow):
    """A held-out split whose opening was lost in a database rollback and restored from the file store.

    `version_id` is always 0, because the rolled-back database may lack the study version that was opened.
    """

    study: str
    event_sha256: str
    opened_at: str
    event: int


@dataclass(frozen=True)
class RecoveredLook:
    """A look (a disclosure of held-out information) that was lost in a database rollback and restored.

    Attributes:
        job_id: The job whose attempt disclosed the information.
        kind: How the information was disclosed.
        event: The ID of the ledger event that restored the look.
    """

    job_id: int
    kind: LookKind
    event: int


def get_opening_records(connection: Connection) -> dict[str, list[OpeningRecord]]:
    """Return a record of every opening and look, grouped by the hash of its original ledger event.

    Records that were restored after a database rollback are included. A ledger event is omitted if it is
    corrupt, which means that its stored hash does not match its content.
    """
    query = select_fields(OpeningRecord, recalled_opening).order_by(*recalled_opening.primary_key)
    records_by_event = defaultdict(list)
    for row in (*_iter_ledger_opening_records(connection), *fetch_all(OpeningRecord, connection, query)):
        records_by_event[row.event_sha256].append(row)
    return dict(records_by_event)


def get_opening_event_hashes(connection: Connection) -> set[str]:
    """Return the ledger event hashes of all openings and looks, including those restored after a rollback."""
    ledger_hashes = select(event.c.sha256).where(
        event.c.kind.in_([EventKind.OPEN.value, EventKind.LOOK.value])
    )
    return set(connection.scalars(union(ledger_hashes, select(recalled_opening.c.event_sha256))))


def fetch_current_opening_event_hashes(connection: Connection) -> set[str]:
    """Return the ledger event hashes of all openings and looks, as of now.

    The query runs on a new connection, so it also sees commits made after the transaction of `connection`
    began.
    """
    with connection.engine.connect() as new_connection:
        return get_opening_event_hashes(new_connection)


def list_recovered_openings_and_looks(
    connection: Connection, before: int | None = None
) -> list[RecoveredRecord]:
    """Return the openings and looks that were restored after a database rollback, oldest first.

    Args:
        before: A ledger event ID. Only records restored by earlier events are returned. None means all.
    """
    query = select_fields(RecoveredRecord, recalled_opening).where(
        build_before_event_filter(recalled_opening, before)
    )
    return fetch_all(RecoveredRecord, connection, query.order_by(*recalled_opening.primary_key))


def list_recovered_splits(connection: Connection, before: int | None = None) -> list[RecoveredSplit]:
    """Return the held-out splits whose openings were lost in a database rollback and then restored.

    Args:
        before: A ledger event ID. Only openings restored by earlier events are considered. None means all.
    """
    return [
        _to_recovered_split(row)
        for row in list_recovered_openings_and_looks(connection, before)
        if not row.look
    ]


def _to_recovered_split(row: RecoveredRecord) -> RecoveredSplit:
    split_fields = row.n, row.sha256, row.digests_sha256, row.identity_columns
    return RecoveredSplit(
        0, row.split, True, *split_fields, row.study, row.event_sha256, row.opened_at, row.event
    )


def list_recovered_records_for_versions(
    connection: Connection, version_ids: Collection[int]
) -> list[RecoveredRecord]:
    """Return the openings and looks, restored after a rollback, that concern versions `version_ids`.

    A record concerns a version if it has the same study name, or the hash of one of its held-out splits.
    """
    study_query = select(version.c.study).where(build_id_filter(version.c.id, version_ids))
    hash_query = select(split.c.sha256).where(
        build_id_filter(split.c.version_id, version_ids), split.c.held_out == 1
    )
    studies, hashes = set(connection.scalars(study_query)), set(connection.scalars(hash_query))
    return [
        row
        for row in list_recovered_openings_and_looks(connection)
        if row.study in studies or row.sha256 in hashes
    ]


def iter_recovered_looks(connection: Connection) -> Iterator[RecoveredLook]:
    """Yield the looks that were restored after a database rollback, with one item for each affected job.

    Jobs that do not exist in this database are skipped.
    """
    for row in list_recovered_openings_and_looks(connection):
        if kind := row.look:
            jobs = select(job.c.id).where(job.c.job_key.in_(json.loads(row.facts)["jobs"]))
            yield from (RecoveredLook(job_id, kind, row.event) for job_id in connection.scalars(jobs))


def record_recovered_openings(connection: Connection, subject: str, rows: Sequence[OpeningRecord]) -> None:
    """Append a RECALL event to the ledger, to restore openings and looks lost in a database rollback.

    Args:
        subject: A short description of the event.
        rows: The records of those openings and looks.
    """
    ledger.append_event(
        connection, EventKind.RECALL, subject, {recalled_opening: list(map(ledger.build_row, rows))}
    )


def _iter_ledger_opening_records(connection: Connection) -> Iterator[OpeningRecord]:
    opens_split = and_(opening.c.version_id == split.c.version_id, opening.c.split == split.c.name)
    opened_query = select(opening.c.event.label("seen"), split.c.version_id, split.c.name).join(
        split, opens_split
    )
    looked_query = (
        select(look.c.event, split.c.version_id, split.c.name)
        .join(job, and_(job.c.id == look.c.job_id, job.c.sealed == 1))
        .join(attempt, attempt.c.id == look.c.attempt_id)
        .join(split, and_(split.c.version_id == attempt.c.version_id, split.c.held_out == 1))
    )
    seen_splits = union(opened_query, looked_query).subquery()
    split_columns = split.c.n, split.c.sha256, split.c.digests_sha256, split.c.identity_columns
    query = (
        select(seen_splits.c.seen, version.c.study, version.c.number, split.c.name, *split_columns)
        .join(split, and_(split.c.version_id == seen_splits.c.version_id, split.c.name == seen_splits.c.name))
        .join(version, version.c.id == split.c.version_id)
        .order_by(seen_splits.c.seen, split.c.name)
    )
    rows = connection.execute(query).all()
    events = connection.execute(select(event).where(build_id_filter(event.c.id, {row.seen for row in rows})))
    # Skip events whose hash is corrupt. If such a hash were written to the store, it would be taken for an
    # unrecorded opening once the database was repaired.
    valid_events = {row.id: row for row in events if hash_event(row._asdict()) == row.sha256}
    facts = _get_look_details_by_event(connection)
    for event_id, study, number, name, n, sha256, digests, identity in rows:
        if event_id in valid_events:
            event_row = valid_events[event_id]
            event_fields = event_row.sha256, study, number, name, event_row.happened_at
            yield OpeningRecord(
                *event_fields, n, sha256, digests, identity, to_canonical_json(facts.get(event_id, {}))
            )


def _get_look_details_by_event(connection: Connection) -> dict[int, dict[str, Any]]:
    query = select(look.c.event, look.c.kind, job.c.job_key).join(job, job.c.id == look.c.job_id)
    facts: dict[int, dict[str, Any]] = {}
    for event_id, kind, job_key in connection.execute(query.order_by(look.c.event, look.c.seq)):
        facts.setdefault(event_id, {"look": kind, "jobs": []})["jobs"].append(job_key)
    return facts
