"""The summary of a study: its versions, its claims, the standing of its results, and its spend."""

from dataclasses import dataclass
from itertools import groupby

from sqlalchemy import Connection

from registry.db.attempts.budgets import Spend, list_budget_spend
from registry.db.outputs.results import count_results_by_standing, list_study_results
from registry.db.seal.caveats import get_study_caveats
from registry.db.seal.openings import get_opening_event_id
from registry.db.studies.versions import StudyRow, list_study_rows, list_version_names
from registry.handle import Registry
from registry.model.states import Standing
from registry.model.version import VersionName
from registry.views.claims import ClaimView, list_claim_views
from registry.views.notices import Notice, build_notices


@dataclass(frozen=True)
class StandingGroup:
    """The results of a study that have the same standing for the same reasons."""

    study: str
    standing: Standing
    reasons: str
    count: int
    primary: list[str]


@dataclass(frozen=True)
class StudySummary:
    """The versions, claims, result standings, warnings and spending of one study or of all studies."""

    versions: list[StudyRow]
    claims: dict[str, list[ClaimView]]  # by study
    standings: list[StandingGroup]  # of current versions only
    notices: dict[str, list[Notice]]  # on those results, by study
    spend: list[Spend]


def summarize_study(registry: Registry, study: str | None) -> StudySummary:
    """Return the versions, claims, standings and spending of `study`, or of all studies if it is None."""
    with registry.db.read() as connection:
        versions, counts = list_study_rows(connection, study), count_results_by_standing(connection, study)
        spend = list_budget_spend(connection, study, all_versions=True)
        claims, notices = {}, {}
        for version in list_version_names(connection):
            if _should_show_claims(connection, version, study) and (
                claim_views := list_claim_views(connection, version)
            ):
                claims[version.study] = claim_views
        for name in dict.fromkeys([*claims, *(row.study for row in counts)]):
            caveats_by_job = get_study_caveats(connection, name)
            results = list_study_results(connection, name, primary_only=not any(caveats_by_job.values()))
            notices[name] = build_notices(results, caveats_by_job, name, claims.get(name, ()))
    standings = []
    for key, group in groupby(counts, lambda row: (row.study, row.standing, row.reasons)):
        rows = list(group)
        primary = [row.name for row in rows if row.primary_rank]
        standings.append(StandingGroup(*key, sum(row.count for row in rows), primary))
    sorted_versions = sorted(versions, key=lambda row: (row.plain, row.version))
    return StudySummary(sorted_versions, claims, standings, notices, spend)


def _should_show_claims(connection: Connection, version: VersionName, study: str | None) -> bool:
    """Return whether the summary of `study` (None for all studies) includes the claims of `version`.

    A study's current version is included. The summary of a single study also includes each replaced version
    that was opened, so that an amendment cannot hide an earlier verdict.
    """
    if study not in (None, version.plain):
        return False
    return version.study == version.plain or bool(
        study and get_opening_event_id(connection, version.version_id)
    )
