"""The ledger events that register a study version, a study's settings and a rehearsal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, Table, func, select

from registry.db import ledger, schema
from registry.db.ledger import Rows, build_row
from registry.db.queries import get_next_id
from registry.db.seal.openings import Clearance
from registry.db.studies.jobs import JobDependency, JobMembership, JobRow
from registry.db.studies.sources import SourceFile
from registry.db.studies.versions import SplitRow, VersionRow
from registry.formats.hashing import to_canonical_json
from registry.model.settings import StudySettings
from registry.model.states import EventKind
from registry.model.version import Release


@dataclass(frozen=True)
class NewJobs:
    """The database rows that add jobs to a new study version or to a rehearsal.

    Attributes:
        jobs: The jobs that are not in the registry yet.
        links: The dependencies of those new jobs on their input jobs.
        members: The rows that link each job, new or reused, to the study version.
    """

    jobs: Sequence[JobRow]
    links: Sequence[JobDependency]
    members: Sequence[JobMembership]


@dataclass(frozen=True)
class NewVersion:
    """All the rows that the registration of one study version writes."""

    row: VersionRow
    release: Release
    primary: Sequence[str]
    claims: Mapping[str, str]  # the `says` text of each claim, by name
    splits: Sequence[SplitRow]
    source_files: Sequence[SourceFile]
    jobs: NewJobs
    clearances: Sequence[Clearance]


def get_next_version_id(connection: Connection) -> int:
    """Return the first unused study version ID. Call it inside a write transaction."""
    return get_next_id(connection, schema.version)


def record_version(connection: Connection, new_version: NewVersion, settings: StudySettings | None) -> None:
    """Append a REGISTER event to the ledger with all the rows of `new_version`.

    Args:
        settings: The study's run settings, or None if they are the same as those already stored.
    """
    row, protocols = new_version.row, to_canonical_json(new_version.release.protocols)
    tables: dict[Table, Rows] = {
        schema.registration: _build_settings_rows(row.study, settings),
        schema.version: [build_row(row)],
        schema.version_release: [
            {"version_id": row.id, "number": new_version.release.number, "protocols": protocols}
        ],
        schema.primary_name: [{"version_id": row.id, "name": name} for name in new_version.primary],
        schema.claim: [
            {"version_id": row.id, "name": name, "says": says} for name, says in new_version.claims.items()
        ],
        schema.split: list(map(build_row, new_version.splits)),
        schema.source_file: list(map(build_row, new_version.source_files)),
        **_build_job_rows(new_version.jobs),
        schema.clearance: list(map(build_row, new_version.clearances)),
    }
    ledger.append_event(connection, EventKind.REGISTER, f"{row.study} v{row.number}", tables)


def record_settings(connection: Connection, study: str, version_number: int, settings: StudySettings) -> None:
    """Append a REGISTER event to the ledger that stores new run settings for `study`.

    No study version is created.

    Args:
        version_number: The version number to name in the event's description.
        settings: The locations of the study's definition file and data, and its `sealbook run` options.
    """
    tables = {schema.registration: _build_settings_rows(study, settings)}
    ledger.append_event(connection, EventKind.REGISTER, f"{study} v{version_number}: settings", tables)


def get_latest_rehearsal_job_keys(connection: Connection, version_id: int) -> set[str]:
    """Return the keys (identifying hashes) of the jobs in the latest rehearsal of study version `version_id`.

    The set is empty if the version has had no rehearsal.
    """
    rehearsal, member, job = schema.rehearsal, schema.member, schema.job
    latest_event = (
        select(func.max(rehearsal.c.event)).where(rehearsal.c.version_id == version_id).scalar_subquery()
    )
    query = (
        select(job.c.job_key).join(member, member.c.job_id == job.c.id).where(member.c.event == latest_event)
    )
    return set(connection.scalars(query))


def record_rehearsal(
    connection: Connection, subject: str, version_id: int, stand_ins: str, jobs: NewJobs
) -> None:
    """Append a REHEARSE event to the ledger that adds the rehearsal `jobs` to study version `version_id`.

    Args:
        subject: A short description of the event.
        stand_ins: JSON text that maps each held-out split to the development split that replaces it.
    """
    tables = _build_job_rows(jobs) | {schema.rehearsal: [{"version_id": version_id, "stand_ins": stand_ins}]}
    ledger.append_event(connection, EventKind.REHEARSE, subject, tables)


def _build_settings_rows(study: str, settings: StudySettings | None) -> Rows:
    return [{"study": study, "recalled": settings.to_json()}] if settings else []


def _build_job_rows(new_jobs: NewJobs) -> dict[Table, Rows]:
    return {
        schema.job: list(map(build_row, new_jobs.jobs)),
        schema.job_input: list(map(build_row, new_jobs.links)),
        schema.member: list(map(build_row, new_jobs.members)),
    }
