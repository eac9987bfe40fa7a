"""The command `sealbook report`, which writes a study as one self-contained HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from registry import progress
from registry.cli.options import StudyArgument, open_registry
from registry.display import format_count
from registry.studies.arguments import find_study


def write_report(
    context: typer.Context,
    study: StudyArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE.html", help="Default: the study's name, in this directory."
        ),
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save every chart here, as SVG and PNG.")
    ] = None,
    as_name: Annotated[
        str | None,
        typer.Option(
            "--as", metavar="NAME", help="With a protocol's path: the name or NAME@N it was run as."
        ),
    ] = None,
) -> None:
    """Write a study as one self-contained HTML page. Pass its protocol's path to add its custom section.

    Example: sealbook report layerdrop-digits -o layerdrop.html --figures figures
    """
    from registry.export.destination import require_suffix, write_output_file_atomically
    from registry.export.secret_check import SecretCheck
    from registry.protocol.paths import is_protocol_path
    from registry.report.page import render_report_page
    from registry.report.report import build_report
    from registry.terminal.output import create_console, print_error, render_text

    if output:
        require_suffix(output, ".html", ".htm")
    registry = open_registry(context)
    version_name = find_study(registry, as_name or study)
    path = (output or Path(f"{version_name.study}.html")).expanduser()
    with write_output_file_atomically(path) as file, progress.track_task("Making the page"):
        study_report = build_report(
            registry, version_name, Path(study).expanduser() if is_protocol_path(study) else None
        )
        page, secret_check = render_report_page(study_report), SecretCheck(registry)
        secret_check.scan_html_page(page)
        secret_check.require_no_secrets("no page was written")
        file.write_bytes(page.encode())
    lines = [f"Wrote {path} ({path.stat().st_size / 1e6:.2f} MB)."]
    if figures:
        from registry.report.figures import save_figures

        with progress.track_task("Drawing the figures"):
            figure_count = len(save_figures(study_report.charts, figures.expanduser()))
        lines.append(f"Saved {format_count(figure_count, 'figure')} in {figures}, as SVG and PNG.")
    if study_report.development_only:
        state = "The study is still sealed" if study_report.sealed_splits else "This version was not opened"
        lines.append(f"{state}, so the page shows development data only.")
    if failure_count := len(study_report.unfinished.failures):
        lines.append(f"{format_count(failure_count, 'job')} failed, which the page says at its top.")
    for line in filter(None, [*lines, study_report.custom.notice]):
        create_console().print(render_text(line), soft_wrap=True)
    if study_report.custom.failure:
        print_error("Failed", f"the page lacks the study's own section. {study_report.custom.failure}")
    if study_report.audit.problems:
        print_error(
            "Failed",
            f"the audit found damage, so the page has no results. Run: sealbook audit {version_name.plain}",
        )
    raise typer.Exit(int(bool(study_report.custom.failure or study_report.audit.problems)))
