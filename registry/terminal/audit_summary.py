"""Terminal rendering of an audit: claims, checks, freeze and opening times, standings and spending."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from registry.audit.audit import AuditReport
from registry.display import format_count
from registry.handle import Registry
from registry.terminal import claims
from registry.terminal.notices import render_notices
from registry.terminal.output import build_spend_table, build_table, render_text
from registry.views.notices import format_result_ids
from registry.views.summary import StudySummary, summarize_study

_MAX_LISTED_PROBLEMS = 20
_MAX_LISTED_RESULTS = 8


def render_audit_summary(
    registry: Registry, audit: AuditReport, study: str | None, *, with_advice: bool = False
) -> RenderableType:
    """Return a Rich panel with the outcome of an audit, an integrity check of a registry's rows and files.

    If the audit found no problem, the panel also shows the claims and the history of the audited studies.

    Args:
        study: The study that was audited, or None for all studies.
        with_advice: Whether to describe each claim in a full sentence, and to add advice to each warning
            about a result. `sealbook run` passes False, because it has just printed those sentences and that
            advice.
    """
    problem_count = len(audit.problems)
    verdict = format_count(problem_count, "problem") if problem_count else "clean"
    if problem_count:  # verdicts and standings are omitted, since they may come from corrupt rows
        sections = [_build_checks_table(audit), *_render_problems(audit)]
    else:
        study_summary = summarize_study(registry, study)
        render = claims.render_claims if with_advice else claims.render_claims_summary
        sections = [
            render(study_claims, "Claims" + f" of {name}" * (name != study))
            for name, study_claims in study_summary.claims.items()
        ]
        sections += [_build_checks_table(audit), *_render_study_history(study_summary, study, with_advice)]
    sections += (
        [Text("\n").join(render_text(remark, "yellow") for remark in audit.remarks)] if audit.remarks else []
    )
    sections.append(Text.assemble(("Ledger head\n", "bold"), render_text(audit.head or None)))
    return Panel(
        Group(*[part for section in sections for part in (section, "")][:-1]),
        title=render_text(
            f"Audit{f' of {study}' if study else ''}: {verdict}",
            "bold red" if problem_count else "bold green",
        ),
        border_style="red" if problem_count else "green",
        expand=False,
    )


def _build_checks_table(audit: AuditReport) -> Table:
    grid = Table.grid(padding=(0, 1))
    for check in audit.checks:
        if check.count or check.problems or check.skipped:
            mark = Text("FAIL", "bold red") if check.problems else Text("ok", "green")
            detail = check.amount + (f"; not checked: {check.skipped}" if check.skipped else "")
            grid.add_row(mark, Text(check.name, "bold"), render_text(detail))
    return grid


def _render_problems(audit: AuditReport) -> Iterator[RenderableType]:
    lines = []
    for problem in audit.problems[:_MAX_LISTED_PROBLEMS]:
        lines.append(render_text(problem.message, "red"))
        if results := audit.affected.get(problem):
            suffix = (
                f" and {len(results) - _MAX_LISTED_RESULTS} more" if results[_MAX_LISTED_RESULTS:] else ""
            )
            lines.append(
                render_text(f"  Results that rest on it: {', '.join(results[:_MAX_LISTED_RESULTS])}{suffix}")
            )
    if hidden_problems := audit.problems[_MAX_LISTED_PROBLEMS:]:
        lines.append(
            render_text(f"{len(hidden_problems)} more; `sealbook audit --format csv` lists them all.")
        )
    yield Text("\n").join(lines)


def _render_study_history(
    study_summary: StudySummary, study: str | None, with_advice: bool
) -> Iterator[RenderableType]:
    if study_summary.versions:
        lines = [
            (
                f"{version.plain} v{version.version}",
                _format_timestamp(version.frozen_at),
                version.freeze_sha256 and version.freeze_sha256[:12],
                _format_timestamp(version.opened_at),
            )
            for version in study_summary.versions
        ]
        yield build_table(["study", "frozen (UTC)", "manifest", "opened (UTC)"], lines)
    if amended := [version for version in study_summary.versions if version.amendment]:
        yield Text("\n").join(
            render_text(f"{version.plain} v{version.version} amended: {version.amendment}")
            for version in amended
        )
    if study_summary.standings:
        columns = ["study", "standing", "results", "reasons, or primary names"]
        rows = [
            (
                group.study,
                group.standing,
                group.count,
                group.reasons or ", ".join(group.primary),
            )
            for group in study_summary.standings
        ]
        yield build_table(columns[bool(study) :], (row[bool(study) :] for row in rows))
    notices = [
        (f"{name} " * (name != study) + format_result_ids(notice.result_ids), notice)
        for name, study_notices in study_summary.notices.items()
        for notice in study_notices
        # the table of standings lists results' reasons
        if with_advice or not notice.is_reason or name in study_summary.claims
    ]
    if notices:
        yield render_notices(notices, with_advice=with_advice)
    if study_summary.spend:
        yield build_spend_table(study_summary.spend)


def _format_timestamp(timestamp: str | None) -> str | None:
    return timestamp and timestamp.replace("T", " ").removesuffix("Z")
