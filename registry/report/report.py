"""Loading of the data that a study's report shows."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from sqlalchemy import Connection

from registry.audit.audit import AuditReport, run_audit
from registry.audit.remarks import list_missing_primary_results
from registry.db.seal.openings import list_study_openings
from registry.db.studies.jobs import list_study_jobs
from registry.db.studies.versions import get_study_row, get_study_settings
from registry.handle import Registry
from registry.model.settings import StudySettings
from registry.model.version import VersionName
from registry.report import record_tables, results
from registry.report.claims import build_forest_plots
from registry.report.curves import build_curve_parts
from registry.report.custom_section import CustomSection, run_custom_section
from registry.report.parts import Chart, Section
from registry.views.claims import ClaimView, list_claim_views
from registry.views.notices import Footnotes, Notice
from registry.views.reader import DevelopmentReader, Reader
from registry.views.results import is_opened
from registry.views.timeline import (
    FrozenChoice,
    SplitState,
    TimelineEntry,
    build_timeline,
    list_labelled_frozen_policies,
    list_split_states,
)
from registry.views.unfinished import UnfinishedJobs, load_unfinished_jobs


@dataclass(frozen=True)
class Report:
    """The data that the HTML report of one study version displays.

    The field `audit` holds the outcome of an integrity check of the study's database rows and stored files.
    If that check found damage, only `study` and `audit` are set.
    """

    study: VersionName
    audit: AuditReport
    question: str = ""
    splits: list[SplitState] = field(default_factory=list)
    seen_before: str | None = None
    opened: bool = False  # by this version or an earlier one
    amended: bool = False  # an earlier version was opened
    unfinished: UnfinishedJobs = field(default_factory=UnfinishedJobs)
    rehearsed: bool = False
    claims: list[ClaimView] = field(default_factory=list)
    claim_footnotes: Footnotes = field(default_factory=Footnotes)
    primary: list[results.PrimaryResult] = field(default_factory=list)
    never_reported: list[str] = field(default_factory=list)
    footnotes: Footnotes = field(default_factory=Footnotes)  # of the primary results
    other_notices: list[Notice] = field(default_factory=list)  # of outputs that only tables and sections show
    custom: CustomSection = field(default_factory=CustomSection)
    sections: list[Section] = field(default_factory=list)
    timeline: list[TimelineEntry] = field(default_factory=list)
    choices: list[FrozenChoice] = field(default_factory=list)
    history: Section | None = None

    @property
    def sealed_splits(self) -> list[str]:
        """The names of the held-out splits that have not been opened or used for development."""
        return [split.name for split in self.splits if split.sealed]

    @property
    def development_only(self) -> bool:
        """Whether the report is limited to development data, because the held-out data is still unopened.

        This is false if the study version has no held-out split.
        """
        return not self.opened and any(split.held_out for split in self.splits)

    @property
    def forest_plots(self) -> list[Chart]:
        """The forest plots of the report's claims."""
        return build_forest_plots(self.claims)

    @property
    def charts(self) -> list[Chart]:
        """All charts in the report: those of its claims, its primary results and its sections."""
        primary = [result.chart for result in self.primary if result.chart]
        return self.forest_plots + primary + [chart for section in self.sections for chart in section.charts]


def load_report_outline(connection: Connection, study: VersionName) -> Report:
    """Return a partial report of the study version `study`, with its claims, primary results and timeline.

    The fields `audit` and `sections` are left empty. `build_report` fills them in.
    """
    name = study.study
    row, claims = get_study_row(connection, name), list_claim_views(connection, study)
    protocol = json.loads(row.protocol)
    primary = results.load_primary_results(connection, name, protocol.get("primary", []), claims)
    return Report(
        study,
        AuditReport([]),
        question=row.question,
        splits=list_split_states(connection, study),
        seen_before=protocol.get("data", {}).get("seen_before"),
        opened=is_opened(connection, study),
        amended=any(
            opening.version < study.version for opening in list_study_openings(connection, study.plain)
        ),
        unfinished=load_unfinished_jobs(connection, study),
        rehearsed=any(job.rehearsal for job in list_study_jobs(connection, name)),
        claims=claims,
        claim_footnotes=results.load_footnotes(connection, name, [], claims),
        primary=primary,
        never_reported=list_missing_primary_results(connection, study),
        footnotes=results.load_footnotes(
            connection, name, (row for result in primary for row in result.rows)
        ),
        timeline=build_timeline(connection, study),
        choices=list_labelled_frozen_policies(connection, study),
    )


def build_report(registry: Registry, study: VersionName, protocol_path: Path | None = None) -> Report:
    """Audit the study version `study`, and return all the data for its HTML report.

    If the audit finds damage, the report has no results. Job outputs are read through the public SQL views,
    so the report contains no held-out output of a study that has not been opened.

    Args:
        protocol_path: A protocol file that the user trusts. The function that it names under `report` is run
            to build a custom section.
    """
    audit_result = run_audit(registry, study.plain)
    if audit_result.problems:  # a result could not be trusted if it came from damaged rows
        return Report(study, audit_result)
    name = study.study
    with registry.db.read() as connection:
        settings = get_study_settings(connection, study.plain) or StudySettings(name)
        reader = Reader(registry) if is_opened(connection, study) else DevelopmentReader(registry)
    # These two run users' code and queries, which may take longer than a transaction should stay idle.
    custom = run_custom_section(reader, study, settings, protocol_path)
    tables = Section("Tables", list(results.build_protocol_tables(registry, study)))

    with registry.db.read() as connection:
        report = load_report_outline(connection, study)
        protocol = json.loads(get_study_row(connection, name).protocol)
        sections = [
            custom.section,
            tables,
            Section("Training curves", list(build_curve_parts(connection, study))),
            Section(
                "All results", list(results.build_searchable_result_list(connection, name, report.claims))
            ),
        ]
        record = [
            record_tables.build_cost_table(connection, study),
            record_tables.build_stages_table(list_study_jobs(connection, name), protocol),
        ]
        shows_outputs = tables.parts or custom.section
        return replace(
            report,
            audit=audit_result,
            other_notices=results.load_job_only_notices(connection, name, report.claims)
            if shows_outputs
            else [],
            custom=custom,
            sections=[section for section in sections if section and section.parts],
            history=Section("Record", record),
        )
