"""Adds a user's free-text notes to studies and jobs.

A note is recorded in the ledger, and affects no result or standing.
"""

import getpass
import os
from dataclasses import dataclass

from sqlalchemy import Connection

from registry import limits
from registry.db.attempts.events import JobSummary, find_job_summary
from registry.db.studies.notes import record_note
from registry.db.studies.versions import list_version_names
from registry.display import escape_control_characters
from registry.errors import InputError
from registry.handle import Registry
from registry.model.version import VersionName
from registry.redaction.scanner import SecretScanner
from registry.studies import lookup

NoteTarget = VersionName | JobSummary


@dataclass(frozen=True)
class AddedNote:
    """The ID of a new note, and the study version or job that it is attached to."""

    note_id: int
    target: NoteTarget

    @property
    def is_held_out(self) -> bool:
        """Whether the note is attached to a held-out job."""
        return isinstance(self.target, JobSummary) and self.target.is_held_out


def resolve_note_target(connection: Connection, reference: str) -> NoteTarget:
    """Return the study (`name` or `name@version`) or the job (`ID` or `#ID`) that `reference` names.

    Raises:
        InputError: `reference` matches nothing, or both a study and a job.
    """
    digits = (reference := reference.strip()).removeprefix("#")
    if not (digits.isascii() and digits.isdecimal() and len(digits) <= 30):
        return lookup.resolve_version(connection, reference)
    job = find_job_summary(connection, int(digits))
    study = next(
        (candidate for candidate in list_version_names(connection) if candidate.study == reference), None
    )
    if job and study:
        raise InputError(
            f'"{reference}" is the name of a study and the ID of a job.\n'
            f"Write {reference}@{study.version} for the study, or '#{reference}' for the job."
        )
    if (target := study or job) is None:
        raise InputError(f"There is no job {digits} here. `sealbook runs STUDY` shows the IDs of jobs.")
    return target


def format_note_target(target: NoteTarget) -> str:
    """Return a display name for `target`, such as "wine v2" or "job 7 (train)"."""
    if isinstance(target, VersionName):
        return f"{target.plain} v{target.version}"
    return f"job {target.job_id} ({target.stage})"


def add_note(registry: Registry, reference: str, text: str) -> AddedNote:
    """Record `text`, with its secrets redacted, as a note on the study or job that `reference` names.

    Raises:
        InputError: `text` is empty or invalid, or `reference` does not identify one study or job.
    """
    if not (note_text := limits.validate_text("the note", text).strip()):
        raise InputError("The note is empty. Give its text, or leave TEXT out to list the notes.")
    note_text = SecretScanner.from_directories().redact(note_text, certain_only=True)
    # The write is not retried after a lost connection, since that could add the note twice.
    with registry.db.write() as connection:
        target = resolve_note_target(connection, reference)
        target_ids = (target.version_id, None) if isinstance(target, VersionName) else (None, target.job_id)
        return AddedNote(
            record_note(connection, format_note_target(target), _get_author_name(), note_text, *target_ids),
            target,
        )


def _get_author_name() -> str:
    try:
        return escape_control_characters(getpass.getuser())[: limits.MAX_NAME_LENGTH]
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
