"""Listing of the text notes that users have attached to a study or to its jobs."""

from sqlalchemy import Connection

from registry import limits
from registry.db.studies.notes import Note, list_job_notes, list_study_notes
from registry.model.version import VersionName
from registry.studies.notes import NoteTarget, resolve_note_target

__all__ = ["Note", "find_target_notes", "list_visible_notes"]


def list_visible_notes(connection: Connection, study: VersionName, job_id: int | None = None) -> list[Note]:
    """Return users' notes on job `job_id` of the study version `study`, oldest first.

    If `job_id` is None, return the notes on the study and on all its jobs. Notes on a held-out job are
    omitted unless the version has been opened for that job.
    """
    if job_id is not None and limits.to_int64_or_none(job_id) is None:
        return []
    return list_study_notes(connection, study.study, job_id)


def find_target_notes(connection: Connection, target_name: str) -> tuple[NoteTarget, list[Note]]:
    """Return the study version or job that `target_name` identifies, and the notes that users added to it.

    Args:
        target_name: A study's name or a job's ID.
    """
    if isinstance(target := resolve_note_target(connection, target_name), VersionName):
        return target, list_visible_notes(connection, target)
    return target, list_job_notes(connection, target.job_id)
