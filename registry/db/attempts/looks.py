"""Queries and ledger events for looks: disclosures of held-out information by unfinished attempts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db import ledger
from registry.db.ledger import build_row
from registry.db.queries import build_id_filter, fetch_all, select_fields
from registry.db.schema import look
from registry.model.states import EventKind, LookKind


@dataclass(frozen=True)
class Look:
    """A row of `look`, which records that an attempt disclosed held-out information without finishing.

    Attributes:
        kind: How the information was disclosed: a user viewed the attempt's output, or an assertion failed.
    """

    attempt_id: int
    job_id: int
    kind: LookKind


@dataclass(frozen=True)
class RecordedLook(Look):
    """A `Look`, with the ID of the ledger event that recorded it."""

    event: int


def list_job_looks(connection: Connection, job_ids: Collection[int]) -> list[RecordedLook]:
    """Return the looks (disclosures of held-out information) for the jobs `job_ids`, oldest first."""
    query = select_fields(RecordedLook, look).where(build_id_filter(look.c.job_id, job_ids))
    return fetch_all(RecordedLook, connection, query.order_by(look.c.event, look.c.seq))


def record_looks(connection: Connection, subject: str, looks: Sequence[Look]) -> None:
    """Append a LOOK event to the ledger, which records the disclosures of held-out information `looks`.

    Args:
        subject: A short description of the event.
    """
    ledger.append_event(connection, EventKind.LOOK, subject, {look: list(map(build_row, looks))})
