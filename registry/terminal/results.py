"""Prints a study's claims, primary results, protocol tables and, on request, its other results."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from registry.db.outputs.results import FallbackCertificate, ResultRow
from registry.display import format_estimate, format_interval, format_narrow_interval_cells
from registry.errors import suggest_name
from registry.export import paper
from registry.handle import Registry
from registry.model.version import VersionName
from registry.terminal import certificates, claims
from registry.terminal.notices import render_notices
from registry.terminal.output import build_table, create_console, print_rows, render_text
from registry.terminal.output_format import OutputFormat, ResultsFormat
from registry.views.certificates import load_study_risks
from registry.views.labels import build_distinct_labels
from registry.views.notices import Notice, build_job_only_notices, build_notices, format_result_ids
from registry.views.results import StudyResults, build_result_rows, load_study_results, query_protocol_tables

DEFAULT_RESULT_LIMIT = 20
_INTERVAL_HEADER = "95% interval"


def print_results(
    registry: Registry,
    study: VersionName,
    output_format: str,
    *,
    show_all: bool = False,
    name_filter: str | None = None,
) -> None:
    """Print the claims and results of the study version `study` to standard output.

    Args:
        output_format: "table", "csv", "json", "markdown" or "latex".
        show_all: Whether to list every result that the protocol does not declare as a main (primary) outcome,
            and every statistical bound on the error rate of a decision rule. Otherwise these lists are
            shortened or omitted.
        name_filter: If set, only the claims and results whose name contains this text are printed.
    """
    study_results = (
        load_study_results(registry, study).filter_by_name(name_filter)
        if name_filter
        else load_study_results(registry, study)
    )
    if output_format == ResultsFormat.table:
        _print_result_tables(registry, study, study_results, show_all, name_filter)
    elif format_paper := {"markdown": paper.render_markdown, "latex": paper.render_latex}.get(output_format):
        print(
            format_paper(
                paper.build_paper(
                    registry, study, study_results, include_secondary=show_all or bool(name_filter)
                )
            )
        )
    else:
        print_rows(build_result_rows(study_results, study), OutputFormat(output_format))


def _print_result_tables(
    registry: Registry,
    study: VersionName,
    study_results: StudyResults,
    show_all: bool,
    name_filter: str | None,
) -> None:
    results = study_results.results
    primary = [row for row in results if row.primary_rank]
    others = [row for row in results if not row.primary_rank]
    tables = [] if name_filter else list(_render_protocol_tables(registry, study))
    visible_others = others
    if len(others) > DEFAULT_RESULT_LIMIT and not (show_all or name_filter):
        visible_others = [] if tables else others[:DEFAULT_RESULT_LIMIT]

    out = create_console()
    out.print()
    out.print(
        render_text(
            f"{study.plain} v{study.version}{': ' * bool(study_results.question)}{study_results.question}",
            "bold",
        )
    )
    out.print()
    if study_results.claims:
        out.print(Group(claims.render_claims(study_results.claims), ""))
    for title, group in (
        ("Primary results", primary),
        ("Other results" if primary else "Results", visible_others),
    ):
        if group:
            out.print(Group(*_render_result_table(group, title), ""))
    if notices := list(_iter_notices(study_results, study.study, with_tables=bool(tables))):
        out.print(Group(render_notices(notices), ""))
    for rendered_table in tables:
        out.print(rendered_table)
        out.print()

    if risks := [] if name_filter else load_study_risks(registry, study):
        out.print(Group(*certificates.render_certified_risks(risks, show_all=show_all), ""))

    recorded = {row.name for row in results}
    for missing in study_results.never_reported:
        suggestion = suggest_name(missing, recorded) if recorded else ""
        warning = (
            f'The primary result "{missing}" was never recorded, and stays listed as never reported. '
            f"{suggestion}"
        )
        out.print(render_text(warning, "bold yellow"))
    footer_lines = list(_describe_policy_fallbacks(study_results.fallbacks))
    if hidden_count := len(others) - len(visible_others):
        footer_lines.append(
            f"{hidden_count:,} more results: sealbook results {study.study} --name TEXT, or --all"
        )
    is_empty = not (results or any(claim.row.verdict for claim in study_results.claims))
    if is_empty and name_filter and not (study_results.claims or study_results.never_reported):
        footer_lines.append(f'No result has "{name_filter}" in its name.')
    elif is_empty and not name_filter:
        previous_version_hint = f" Those of the version before are under {study.plain}@{study.version - 1}."
        footer_lines.append("No results yet." + previous_version_hint * (study.version > 1))
    for line in footer_lines:
        out.print(render_text(line, "dim"))


def _render_result_table(results: list[ResultRow], title: str) -> Iterator[RenderableType]:
    """Yield a table with one row for each of `results`, and then its footnotes.

    A `key=value` label that all the results share is appended to `title` and omitted from the rows.
    """
    labels_by_row = build_distinct_labels(results)
    shared_labels = [
        label
        for label in labels_by_row[0]
        if len(labels_by_row) > 1 and all(label in row_labels for row_labels in labels_by_row)
    ]
    lines = [
        _format_result_row(row, [label for label in row_labels if label not in shared_labels])
        for row, row_labels in zip(results, labels_by_row, strict=True)
    ]
    columns = [name for name in lines[0] if any(line[name] is not None for line in lines)]
    if len(lines) > 1 and len({line["n"] for line in lines}) == 1:
        columns.remove("n")
        shared_labels.append(f"n={lines[0]['n']}")
    heading = f"{title} ({', '.join(shared_labels)})" if shared_labels else title
    heading += ", with intervals over seeds only" * (_INTERVAL_HEADER in columns)
    grid = build_table(columns, ([line[name] for name in columns] for line in lines), heading)
    for column, name in zip(grid.columns, columns, strict=True):
        column.no_wrap = name != "result"
        if name == "estimate":
            column.justify = "right"
    yield grid
    yield from (render_text(note, "dim") for note in _iter_footnotes(results))


def _format_result_row(row: ResultRow, labels: list[str]) -> dict[str, Any]:
    estimate = format_estimate(row.estimate, row.low, row.high, extra_digits=1)
    return {
        "#": row.result_id,
        "result": Text(" ").join(
            [render_text(row.name, "none"), *(render_text(label, "dim") for label in labels)]
        ),
        "estimate": render_text(estimate, "dim" if row.estimate is None else ""),
        _INTERVAL_HEADER: format_interval(row.low, row.high, row.estimate),
        "n": f"{row.n}/{row.n + row.missing}" if row.missing else row.n,
        "verdict": row.verdict,
        "standing": row.standing,
    }


def _iter_footnotes(results: list[ResultRow]) -> Iterator[str]:
    ids_by_note: dict[str, list[int]] = {}
    for row in results:
        missing_seeds_note = (
            "n counts the seeds with a value, out of all seeds" if row.missing and row.n else None
        )
        for note in filter(None, (row.note, missing_seeds_note)):
            ids_by_note.setdefault(note, []).append(row.result_id)
    for note, ids in ids_by_note.items():
        yield note if len(ids) == len(results) else f"{format_result_ids(ids)}: {note}"


def _iter_notices(
    study_results: StudyResults, study: str, *, with_tables: bool
) -> Iterator[tuple[str, Notice]]:
    """Yield a `(prefix, warning)` pair for each warning about the results and claims in `study_results`.

    The prefix lists the IDs of the affected results, and is empty if all are affected. Results that are not
    printed are covered too, because the SQL tables that the protocol declares may show their values.

    Args:
        study: The name of the study version.
        with_tables: Whether the protocol's SQL tables are printed. If so, warnings about held-out jobs that
            reported no result are also yielded.
    """
    arguments = (study_results.results, study_results.caveats, study, study_results.claims)
    for notice in build_notices(*arguments):
        applies_to_all = len(notice.result_ids) == len(study_results.results) + len(study_results.claims)
        yield "" if applies_to_all else format_result_ids(notice.result_ids), notice
    for notice in build_job_only_notices(*arguments) if with_tables else ():
        yield "Held-out outputs without a result", notice


def _render_protocol_tables(registry: Registry, study: VersionName) -> Iterator[RenderableType]:
    for protocol_table in query_protocol_tables(registry, study):
        if protocol_table.error:
            yield render_text(f"{protocol_table.title}: {protocol_table.error}", "red")
        elif protocol_table.row_set.rows:
            columns = protocol_table.row_set.columns
            yield build_table(
                columns,
                [format_narrow_interval_cells(columns, row) for row in protocol_table.row_set.rows],
                protocol_table.title,
            )


def _describe_policy_fallbacks(certificates: list[FallbackCertificate]) -> Iterator[str]:
    """Yield lines that explain why decision rules (policies) were replaced by their fallback rules.

    There is one line for each policy name. It gives the reason for the first policy with that name, and
    counts the other policies with that name.

    Args:
        certificates: The outcomes of the statistical tests that the policies failed, grouped by policy name.
    """
    for name, group in groupby(certificates, key=lambda row: row.name):
        first, *others = group
        qualifier = " ".join(
            str(part) for part in (first.arm, first.seed, first.endpoint) if part is not None
        )
        suffix = f" So did {len(others)} more; see the view certificates." if others else ""
        yield f"{name}{f' ({qualifier})' if qualifier else ''} {first.note}.{suffix}"
