"""Queries and ledger events for caveats, the recorded warnings that limit held-out results as evidence.

A caveat is keyed by its job and by the study version whose opening permitted that job to run. An amended
version that reuses the permission therefore has the same caveats.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, and_, func, select

from registry.db import ledger, views
from registry.db.ledger import Rows
from registry.db.queries import build_before_event_filter, build_id_filter, fetch_all, select_fields
from registry.db.schema import caveat, clearance
from registry.model.caveats import CAVEAT_KINDS, Caveat, CaveatKind, parse_reason_text
from registry.model.states import EventKind


@dataclass(frozen=True)
class CaveatRow:
    """A row of `caveat`: one warning that limits the results of a held-out job as evidence.

    Attributes:
        version_id: The study version whose opening permitted the job to run.
        is_reason: Whether the caveat makes the results exploratory.
        facts: The values from which `text` was formatted, as JSON.
    """

    job_id: int
    version_id: int
    kind: str
    is_reason: bool
    facts: str
    text: str


def list_caveat_rows(
    connection: Connection, version_ids: Collection[int], before: int | None = None
) -> list[CaveatRow]:
    """Return the caveats recorded for the openings of the study versions `version_ids`, oldest first.

    Args:
        before: A ledger event ID. Only rows from earlier events are returned. None means all rows.
    """
    query = select_fields(CaveatRow, caveat).where(
        build_id_filter(caveat.c.version_id, version_ids), build_before_event_filter(caveat, before)
    )
    return fetch_all(CaveatRow, connection, query.order_by(caveat.c.event, caveat.c.seq))


def get_study_caveats(connection: Connection, study: str) -> dict[int, list[Caveat]]:
    """Return the caveats of each held-out job that the study version `study` may run, by job ID.

    In each list, the caveats that make a result exploratory come first.
    """
    named_version = views.named_version.c
    version = select(named_version.version_id).where(named_version.study == study)
    return _get_caveats_by_job(connection, clearance.c.version_id.in_(version), None)


def get_caveats_at_event(connection: Connection, version_id: int, event: int) -> dict[int, list[Caveat]]:
    """Return the caveats of each held-out job that study version `version_id` may run, by job ID.

    Only what the ledger had recorded up to and including the event with the ID `event` is considered.
    """
    return _get_caveats_by_job(connection, clearance.c.version_id == version_id, event + 1)


def _get_caveats_by_job(
    connection: Connection, version_condition: ColumnElement[bool], before: int | None
) -> dict[int, list[Caveat]]:
    query = select(clearance.c.job_id, clearance.c.opened_version_id, clearance.c.reasons)
    clearances = connection.execute(
        query.where(version_condition, build_before_event_filter(clearance, before))
    ).all()
    stored_caveats = defaultdict(list)
    for row in list_caveat_rows(
        connection, {opened_version_id for _, opened_version_id, _ in clearances}, before
    ):
        if row.kind in CAVEAT_KINDS:  # an unknown kind is corruption, which the audit reports
            stored_caveats[row.job_id, row.version_id].append(
                Caveat(CAVEAT_KINDS[row.kind], row.facts, row.text)
            )
    return {
        job_id: sorted(
            [*stored_caveats[job_id, opened_version_id], *parse_reason_text(text)],
            key=lambda job_caveat: not job_caveat.is_reason,
        )
        for job_id, opened_version_id, text in clearances
    }


def find_versions_with_caveats(
    connection: Connection, version_ids: Collection[int], kinds: Collection[CaveatKind]
) -> set[int]:
    """Return those of the opened study versions `version_ids` that have a caveat of one of `kinds`."""
    query = select(caveat.c.version_id).distinct().where(build_id_filter(caveat.c.version_id, version_ids))
    return set(connection.scalars(query.where(_build_kind_filter(kinds))))


def get_last_caveat_event(
    connection: Connection, version_id: int, kinds: Collection[CaveatKind], before: int | None = None
) -> int:
    """Return the ID of the last ledger event that recorded a matching caveat, or 0 if none did.

    A caveat is a warning that limits the results of a held-out job as evidence.

    Args:
        version_id: Only caveats on the held-out jobs that this study version may run are considered.
        kinds: Only caveats of these kinds are considered.
        before: A ledger event ID. Only earlier events are considered. None means all events.
    """
    is_cleared = and_(
        clearance.c.version_id == version_id,
        clearance.c.opened_version_id == caveat.c.version_id,
        clearance.c.job_id == caveat.c.job_id,
    )
    query = select(func.max(caveat.c.event)).where(
        is_cleared, _build_kind_filter(kinds), build_before_event_filter(caveat, before)
    )
    return connection.scalar(query) or 0


def _build_kind_filter(kinds: Collection[CaveatKind]) -> ColumnElement[bool]:
    return caveat.c.kind.in_(sorted(kind.value for kind in kinds))


def build_caveat_rows(version_id: int, caveats_by_job: Mapping[int, Sequence[Caveat]]) -> Rows:
    """Convert caveats (warnings on the results of held-out jobs) to rows for the table `caveat`.

    Args:
        version_id: The study version whose opening permitted the jobs to run.
        caveats_by_job: The caveats of each job, by job ID.
    """
    return [
        ledger.build_row(
            CaveatRow(job_id, version_id, entry.kind.value, entry.is_reason, entry.facts, entry.text)
        )
        for job_id, job_caveats in caveats_by_job.items()
        for entry in job_caveats
    ]


def record_caveats(
    connection: Connection, subject: str, version_id: int, caveats_by_job: Mapping[int, Sequence[Caveat]]
) -> None:
    """Append an ASSESS event to the ledger that records caveats (warnings on held-out results).

    Do nothing if there are no caveats.

    Args:
        subject: A short description of the event.
        version_id: The study version whose opening permitted the jobs to run.
        caveats_by_job: The caveats of each job, by job ID.
    """
    if rows := build_caveat_rows(version_id, caveats_by_job):
        ledger.append_event(connection, EventKind.ASSESS, subject, {caveat: rows})
