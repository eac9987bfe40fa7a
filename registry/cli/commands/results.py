"""The command `sealbook results`, which prints a study's claims and results."""

from typing import Annotated

import typer

from registry.cli.options import StudyArgument, open_registry
from registry.studies.arguments import find_study
from registry.terminal.output_format import ResultsFormat


def show_results(
    context: typer.Context,
    study: StudyArgument,
    show_all: Annotated[bool, typer.Option("--all", help="List the secondary results too.")] = False,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only the results whose name contains this.")
    ] = None,
    output_format: Annotated[
        ResultsFormat,
        typer.Option(
            "--format",
            metavar="FORMAT",
            case_sensitive=False,
            help="table, csv or json; or, for a paper, markdown or latex.",
        ),
    ] = ResultsFormat.table,
) -> None:
    """Show what a study found: its claims, primary results and tables. CSV and JSON list every result.

    Example: sealbook results layerdrop-digits --name h1
    """
    from registry.terminal.results import print_results

    registry = open_registry(context)
    print_results(registry, find_study(registry, study), output_format, show_all=show_all, name_filter=name)
