"""Listings of the registered and built-in studies, with the state of each version."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from sqlalchemy import Connection

from registry.db.reporting.activity import StageCounts, count_jobs_by_stage
from registry.db.studies.versions import StudyRow, list_study_rows, list_version_names
from registry.handle import Registry
from registry.model.version import VersionName
from registry.protocol import toml_files
from registry.views.claims import ClaimView, list_claim_views

VersionState = Literal["development", "sealed", "frozen", "opened", "amended"]


@dataclass(frozen=True)
class ListedStudy:
    """A row of the study listing. `version` is None for a built-in study that has not been registered."""

    study: str
    version: int | None
    state: str
    question: str | None


@dataclass(frozen=True)
class VersionSummary:
    """A study version's name, research question, registration time and state, such as frozen or opened."""

    name: VersionName
    question: str
    registered_at: str
    # "development" if nothing is held out, and "amended" if an earlier version was opened
    state: VersionState


class StudyCard(NamedTuple):
    """A study's entry on the web app's home page: its current version, job counts and claims."""

    version: VersionSummary
    stages: list[StageCounts]
    claims: list[ClaimView]


def list_version_summaries(connection: Connection, study: str) -> list[VersionSummary]:
    """Return a summary of each version of `study`, oldest first."""
    names = {name.study: name for name in list_version_names(connection)}
    rows = sorted(list_study_rows(connection, study), key=lambda row: row.version)
    return [
        VersionSummary(names[row.study], row.question, row.registered_at, _get_version_state(row, rows[:i]))
        for i, row in enumerate(rows)
    ]


def list_study_overviews(connection: Connection) -> list[StudyCard]:
    """Return the current version, job counts and claims of each study, newest first, for the home page."""
    current = [name for name in list_version_names(connection) if name.study == name.plain]
    counts = count_jobs_by_stage(connection, None)
    return [
        StudyCard(
            list_version_summaries(connection, name.plain)[-1],
            [stage for stage in counts if stage.study == name.study],
            list_claim_views(connection, name),
        )
        for name in sorted(current, key=lambda name: -name.version_id)
    ]


def _get_version_state(row: StudyRow, earlier_rows: list[StudyRow]) -> VersionState:
    if any(other.opened_at for other in earlier_rows):
        return "amended"
    if not row.has_held_out_data:
        return "development"
    if row.frozen_at:
        return "opened" if row.opened_at else "frozen"
    return "sealed"


def list_all_studies(registry: Registry | None) -> list[ListedStudy]:
    """Return every version in `registry`, followed by the built-in studies that are not registered in it."""
    studies = []
    if registry:
        with registry.db.read() as connection:
            studies = [
                ListedStudy(row.study, row.version, row.phase, row.question)
                for row in list_study_rows(connection)
            ]
    registered_names = {row.study for row in studies}
    return studies + [
        ListedStudy(name, None, "built in", toml_files.read_protocol(path).get("question"))
        for name, path in toml_files.find_built_in_protocols().items()
        if name not in registered_names
    ]
