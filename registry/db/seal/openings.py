"""Queries and ledger events for freezes and openings, and for permissions to run held-out jobs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, Table, and_, exists, func, or_, select, union

from registry.db import ledger, views
from registry.db.ledger import Rows, build_row
from registry.db.queries import (
    build_before_event_filter,
    build_id_filter,
    fetch_all,
    fetch_scalar,
    has_rows,
    select_fields,
)
from registry.db.schema import (
    caveat,
    clearance,
    ending,
    event,
    job,
    manifest,
    member,
    opening,
    prior_opening,
    recalled_opening,
    snapshot,
    split,
    version,
)
from registry.db.seal.caveats import build_caveat_rows
from registry.db.seal.snapshots import SnapshotPhase, build_prior_opening_rows, build_snapshot_rows
from registry.db.studies.versions import SplitRow
from registry.formats.manifest import hash_manifest
from registry.model.caveats import Caveat
from registry.model.states import EventKind


@dataclass(frozen=True)
class Freeze:
    """The manifest of a frozen study version, which is the document that lists what the freeze fixed.

    Attributes:
        number: The version number.
        sha256: The hash of the manifest.
        content: The text of the manifest.
    """

    version_id: int
    study: str
    number: int
    sha256: str
    content: str


@dataclass(frozen=True)
class JobToFreeze:
    """The fields of a job that go into the manifest, the document that lists what a freeze fixes."""

    stage: str
    job_key: str
    sealed: bool
    commit: str | None  # hash of the commit event, for a finished development job


@dataclass(frozen=True)
class Clearance:
    """A row of `clearance`: permission for one study version to run a held-out job and show its outputs.

    Attributes:
        opened_version_id: The version whose opening granted the permission. It may be earlier than
            `version_id`.
    """

    job_id: int
    version_id: int
    opened_version_id: int
    reasons: str | None  # see `model.caveats.parse_reason_text`


@dataclass(frozen=True)
class NewOpening:
    """All the rows that the opening of one study version writes."""

    version_id: int
    splits: Sequence[str]
    clearances: Sequence[Clearance]
    caveats: Mapping[int, Sequence[Caveat]]  # by job ID
    prior_openings: Mapping[str, set[int]]  # version IDs, by split name
    snapshot_sha256: str


@dataclass(frozen=True)
class Opening:
    """A record that the study version with the number `version` opened the held-out split named `split`."""

    version: int
    split: str


@dataclass(frozen=True)
class OpenedSplit(SplitRow):
    """A held-out split that has been opened, with the ID of the opening's event."""

    event: int  # ID of the opening's ledger event


@dataclass(frozen=True)
class FrozenSplit(SplitRow):
    """A held-out split of a frozen version, with its study's name and whether that version was opened."""

    study: str
    opened: bool


_OPENS_SPLIT = and_(opening.c.version_id == split.c.version_id, opening.c.split == split.c.name)


def get_freeze_hash(connection: Connection, version_id: int) -> str | None:
    """Return the hash of the freeze document of study version `version_id`, or None if not frozen."""
    return fetch_scalar(str, connection, select(manifest.c.sha256).where(manifest.c.version_id == version_id))


def list_freezes(connection: Connection, version_ids: Collection[int]) -> list[Freeze]:
    """Return the manifest of each of the study versions `version_ids` that has been frozen.

    A manifest is the document that lists what a freeze fixed.
    """
    query = (
        select_fields(Freeze, manifest, study=version.c.study, number=version.c.number)
        .join(version, version.c.id == manifest.c.version_id)
        .where(build_id_filter(manifest.c.version_id, version_ids))
    )
    return fetch_all(Freeze, connection, query)


def list_jobs_to_freeze(connection: Connection, version_id: int) -> list[JobToFreeze]:
    """Return the jobs of version `version_id`, without rehearsal jobs, in the order registered."""
    query = (
        select_fields(JobToFreeze, member, job_key=job.c.job_key, sealed=job.c.sealed, commit=event.c.sha256)
        .join(job, job.c.id == member.c.job_id)
        .outerjoin(ending, and_(ending.c.finished_job_id == job.c.id, job.c.sealed == 0))
        .outerjoin(event, event.c.id == ending.c.event)
        .where(member.c.version_id == version_id, member.c.rehearsed == 0)
        .order_by(member.c.event, member.c.seq)
    )
    return fetch_all(JobToFreeze, connection, query)


def record_freeze(
    connection: Connection, subject: str, version_id: int, content: str, snapshot_sha256: str | None
) -> None:
    """Append a FREEZE event to the ledger for study version `version_id`.

    Args:
        subject: A short description of the event.
        content: The text of the manifest, the document that lists what the freeze fixes.
        snapshot_sha256: The hash of the stored list of the project's files and their hashes, if there is one.
    """
    tables: dict[Table, Rows] = {
        manifest: [{"version_id": version_id, "sha256": hash_manifest(content), "content": content}],
        snapshot: build_snapshot_rows(version_id, SnapshotPhase.FREEZE, snapshot_sha256),
    }
    ledger.append_event(connection, EventKind.FREEZE, subject, tables)


def find_previous_frozen_version(connection: Connection, study: str, version_id: int) -> int | None:
    """Return the ID of the newest frozen version of `study` before `version_id`, or None if there is none."""
    query = select(func.max(version.c.id)).join(manifest, manifest.c.version_id == version.c.id)
    return fetch_scalar(int, connection, query.where(version.c.study == study, version.c.id < version_id))


def get_freeze_event_id(connection: Connection, version_id: int) -> int | None:
    """Return the ID of the event that froze version `version_id`, or None if it is not frozen."""
    return fetch_scalar(int, connection, select(manifest.c.event).where(manifest.c.version_id == version_id))


def list_frozen_held_out_splits(connection: Connection, before: int | None = None) -> list[FrozenSplit]:
    """Return the held-out splits of every frozen version of every study, oldest version first.

    Each item also says whether its version has been opened.

    Args:
        before: A ledger event ID. Freezes and openings from that event onwards are ignored. None ignores
            none.
    """
    version_openings = select(1).where(
        opening.c.version_id == version.c.id, build_before_event_filter(opening, before)
    )
    is_opened = version_openings.limit(1).scalar_subquery()
    query = (
        select_fields(FrozenSplit, split, study=version.c.study, opened=func.coalesce(is_opened, 0))
        .join(manifest, manifest.c.version_id == split.c.version_id)
        .join(version, version.c.id == split.c.version_id)
        .where(split.c.held_out == 1, build_before_event_filter(manifest, before))
        .order_by(version.c.id)
    )
    return fetch_all(FrozenSplit, connection, query)


def list_study_openings(connection: Connection, study: str) -> list[Opening]:
    """Return the openings of every version of `study`, ordered by version number and split name."""
    query = (
        select_fields(Opening, opening, version=version.c.number)
        .join(version, version.c.id == opening.c.version_id)
        .where(version.c.study == study)
        .order_by(version.c.number, opening.c.split)
    )
    return fetch_all(Opening, connection, query)


def list_opened_splits(connection: Connection, before: int | None = None) -> list[OpenedSplit]:
    """Return the splits that any study has opened, optionally only those opened before event `before`."""
    query = select_fields(OpenedSplit, split, event=opening.c.event).join(opening, _OPENS_SPLIT)
    return fetch_all(OpenedSplit, connection, query.where(build_before_event_filter(opening, before)))


def is_split_readable(connection: Connection, sha256: str) -> bool:
    """Return whether the split with the content hash `sha256` may be read.

    That is so if at least one study version does not hold the split out, or has opened it.
    """
    is_readable = or_(split.c.held_out == 0, exists().where(_OPENS_SPLIT))
    return has_rows(connection, select(split.c.name).where(split.c.sha256 == sha256, is_readable))


def get_unauthorized_job_keys(connection: Connection, version_id: int) -> set[str]:
    """Return the held-out jobs of study version `version_id` that no opening has yet permitted to run.

    Each job is represented by its key, which is the hash of its definition.
    """
    columns = views.study_job.c
    return set(
        connection.scalars(
            select(columns.job_key).where(columns.version_id == version_id, columns.shown == 0)
        )
    )


def list_study_clearances(connection: Connection, study: str) -> list[Clearance]:
    """Return the permissions to run held-out jobs that any version of `study` has, oldest first."""
    query = select_fields(Clearance, clearance).join(version, version.c.id == clearance.c.version_id)
    return fetch_all(Clearance, connection, query.where(version.c.study == study).order_by(clearance.c.event))


def find_versions_with_opening_rows(connection: Connection, version_ids: Collection[int]) -> list[int]:
    """Return, sorted, those of the study versions `version_ids` that have any record of an opening.

    Such a record is a row in one of the tables that an opening writes: `opening`, `clearance` or `caveat`.
    """
    queries = [
        select(table.c.version_id).where(build_id_filter(table.c.version_id, version_ids))
        for table in (opening, clearance, caveat)
    ]
    return sorted(connection.scalars(union(*queries)))


def get_opening_event_id(connection: Connection, version_id: int) -> int | None:
    """Return the ID of the event that opened version `version_id`, or None if it has not been opened."""
    return fetch_scalar(int, connection, select(opening.c.event).where(opening.c.version_id == version_id))


def get_latest_held_out_state_event_id(connection: Connection) -> int:
    """Return the ID of the last ledger event that recorded a data split, a freeze or an opening.

    An opening that was restored after a database rollback also counts. Return 0 if there is no such event.
    """
    tables = split, manifest, opening, recalled_opening
    return max(connection.scalar(select(func.max(table.c.event))) or 0 for table in tables)


def record_opening(connection: Connection, subject: str, new_opening: NewOpening) -> None:
    """Append an OPEN event to the ledger, which records the opening of a study version.

    Args:
        subject: A short description of the event.
        new_opening: The rows to write. They include the opened splits, the permissions to run held-out jobs,
            and the caveats (warnings) on the results of those jobs.
    """
    tables: dict[Table, Rows] = {
        opening: [{"version_id": new_opening.version_id, "split": name} for name in new_opening.splits],
        clearance: list(map(build_row, new_opening.clearances)),
        caveat: build_caveat_rows(new_opening.version_id, new_opening.caveats),
        prior_opening: build_prior_opening_rows(new_opening.version_id, new_opening.prior_openings),
        snapshot: build_snapshot_rows(
            new_opening.version_id, SnapshotPhase.OPENING, new_opening.snapshot_sha256
        ),
    }
    ledger.append_event(connection, EventKind.OPEN, subject, tables)
