"""Loading of a study version's claims and results, and of the SQL tables that its protocol declares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from registry.audit.remarks import list_missing_primary_results
from registry.db.outputs.results import (
    FallbackCertificate,
    ResultRow,
    list_policies_using_fallback,
    list_study_results,
)
from registry.db.reporting import user_sql
from registry.db.seal.caveats import get_study_caveats
from registry.db.seal.openings import list_study_openings
from registry.db.studies.versions import get_study_row, get_study_settings
from registry.errors import SealbookError
from registry.handle import Registry
from registry.model.caveats import Caveat
from registry.model.row_set import RowSet
from registry.model.version import VersionName
from registry.views.claims import ClaimView, list_claim_views

_COLUMNS = (
    "study version result_id name labels estimate low high n missing verdict standing reasons note "
    "primary_rank stage params remarks interval_over says p p_adjusted examples"
)


@dataclass(frozen=True)
class StudyResults:
    """The research question, claims and results of one version of a study.

    Attributes:
        caveats: The warnings about each held-out job, by job ID.
        never_reported: The names of the results that the protocol declares as its main (primary) outcomes,
            but that no stage reported.
        fallbacks: One record for each decision rule (policy) that failed the statistical test of its error
            rate, and was therefore replaced by its fallback rule.
    """

    question: str
    claims: list[ClaimView]
    results: list[ResultRow]
    caveats: dict[int, list[Caveat]]
    never_reported: list[str]
    fallbacks: list[FallbackCertificate]

    def filter_by_name(self, substring: str) -> "StudyResults":
        """Return a copy with only the claims and results whose name contains `substring`, ignoring case."""
        needle = substring.casefold()
        return replace(
            self,
            claims=[claim for claim in self.claims if needle in claim.declaration.name.casefold()],
            results=[row for row in self.results if needle in row.name.casefold()],
            never_reported=[name for name in self.never_reported if needle in name.casefold()],
            fallbacks=[],
        )


@dataclass(frozen=True)
class ProtocolTable:
    """The output of a SQL query that a protocol declares for display: its rows, or an error message."""

    title: str
    row_set: RowSet
    error: str | None = None  # why its query failed


def load_study_results(registry: Registry, study: VersionName) -> StudyResults:
    """Return the claims and results of the study version `study`, with the warnings that apply to them."""
    with registry.db.read() as connection:
        return StudyResults(
            question=get_study_row(connection, study.study).question,
            claims=list_claim_views(connection, study),
            results=list_study_results(connection, study.study),
            caveats=get_study_caveats(connection, study.study),
            never_reported=list_missing_primary_results(connection, study),
            fallbacks=list_policies_using_fallback(connection, study.study),
        )


def build_result_rows(study_results: StudyResults, study: VersionName) -> RowSet:
    """Return a table with one row for each claim and each result in `study_results`, for CSV or JSON output.

    A result that the protocol declares as primary, but that no stage reported, also gets a row.
    """
    defaults = {
        "study": study.study,
        "version": study.version,
        "labels": "{}",
        "params": "{}",
        "n": 0,
        "missing": 0,
    }
    records = [
        *(defaults | vars(claim.row) | {"n": claim.row.seeds or 0} for claim in study_results.claims),
        *map(vars, study_results.results),
        *(defaults | {"name": name, "note": "never reported"} for name in study_results.never_reported),
    ]
    columns = _COLUMNS.split()
    return RowSet(columns, [tuple(map(record.get, columns)) for record in records])


def is_opened(connection: Connection, study: VersionName) -> bool:
    """Return whether the version `study` was opened, or amends an earlier version that was opened."""
    return any(opening.version <= study.version for opening in list_study_openings(connection, study.plain))


def query_protocol_tables(registry: Registry, study: VersionName) -> Iterator[ProtocolTable]:
    """Run the query of each table in the protocol of `study`, and yield its rows or its error.

    Until the study has been opened, the queries see only development data.
    """
    with registry.db.read() as connection:
        settings = get_study_settings(connection, study.plain)
        fetch = user_sql.fetch_user_query if is_opened(connection, study) else user_sql.fetch_development_rows
    for table in settings.tables if settings else ():
        try:
            yield ProtocolTable(table["title"], fetch(registry.db, table["sql"], study=study.study))
        except SealbookError as error:
            yield ProtocolTable(table["title"], RowSet([], []), str(error))
