"""The command `sealbook overlap`, which lists the held-out examples that overlap with development data."""

from typing import Annotated

import typer

from registry.cli.options import FormatOption, StudyArgument, open_registry
from registry.display import format_count
from registry.studies.arguments import find_study
from registry.terminal.output_format import OutputFormat

_MAX_TABLE_ROWS = 200


def show_held_out_overlap(
    context: typer.Context,
    study: StudyArgument,
    all_text: Annotated[
        bool, typer.Option("--all-text", help="Search for near-duplicates however much text there is.")
    ] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """List the positions of held-out examples that overlap with development data. This is not an opening.

    Example: sealbook overlap layerdrop-digits --format csv
    """
    from dataclasses import replace
    from itertools import islice

    from registry.terminal.output import create_console, print_rows, render_text
    from registry.views import overlap as view

    registry = open_registry(context)
    version_name = find_study(registry, study)
    report = view.build_overlap_report(registry, version_name, all_text=all_text)
    rows = report.to_row_set()
    lines = [] if report.split_sizes else [f"{version_name.study} has no held-out split."]
    if output_format is not OutputFormat.table:
        print_rows(rows, output_format)
    elif report.findings:
        print_rows(replace(rows, rows=islice(rows.rows, _MAX_TABLE_ROWS)), output_format)
        if (total := sum(len(finding.matches) for finding in report.findings)) > _MAX_TABLE_ROWS:
            lines.append(f"These are the first of {total:,} rows. --format csv lists them all.")
    for split, example_count in report.split_sizes.items():
        counts = ", ".join(f"{reason} {count:,}" for reason, count in report.count_by_kind(split).items())
        lines.append(f'Split "{split}", {format_count(example_count, "example")}: {counts or "no overlap"}.')
    lines += [
        f'Column "{column}" has too much text to be searched for near-duplicates unasked. Add --all-text.'
        for column in report.skipped_columns
    ]
    lines += [
        f"For lack of its files, {other} could not be fully compared." for other in report.uncompared_splits
    ]
    out = create_console(stderr=output_format is not OutputFormat.table)
    for line in lines:
        out.print(render_text(line), soft_wrap=True)
