"""Queries and ledger events for users' notes on studies and jobs."""

from dataclasses import dataclass

from sqlalchemy import Connection, null

from registry.db import ledger, views
from registry.db.queries import fetch_all, get_next_id, select_fields
from registry.db.schema import event, note
from registry.model.states import EventKind


@dataclass(frozen=True)
class Note:
    """A user's note on a study version or on a job, with its author and time."""

    note_id: int
    job_id: int | None  # None for a note on a study
    author: str
    text: str
    noted_at: str
    on_version: int | None = None  # the number of the version that a study's note was written on


def list_study_notes(connection: Connection, study: str, job_id: int | None = None) -> list[Note]:
    """Return the users' notes on `study` and on its jobs, oldest first.

    Notes on a held-out job are omitted until an opening permits the study to show that job. If `job_id` is
    not None, only the notes on that job are returned.
    """
    columns = views.notes.c
    query = select_fields(Note, views.notes).where(columns.study == study).order_by(columns.note_id)
    return fetch_all(Note, connection, query if job_id is None else query.where(columns.job_id == job_id))


def list_job_notes(connection: Connection, job_id: int) -> list[Note]:
    """Return the users' notes on job `job_id`, oldest first.

    Unlike `list_study_notes`, this does not hide the notes on a held-out job before its opening.
    """
    query = select_fields(Note, note, note_id=note.c.id, noted_at=event.c.happened_at, on_version=null())
    query = query.join(event, event.c.id == note.c.event).where(note.c.job_id == job_id)
    return fetch_all(Note, connection, query.order_by(note.c.id))


def record_note(
    connection: Connection, subject: str, author: str, text: str, version_id: int | None, job_id: int | None
) -> int:
    """Append a NOTE event to the ledger with the note `text` by `author`, and return the note's ID.

    Args:
        subject: A short description of the event.
        version_id: The ID of the study version that the note is about, or None.
        job_id: The ID of the job that the note is about, or None.
    """
    note_id = get_next_id(connection, note)
    row = {"id": note_id, "version_id": version_id, "job_id": job_id, "author": author, "text": text}
    ledger.append_event(connection, EventKind.NOTE, subject, {note: [row]})
    return note_id
