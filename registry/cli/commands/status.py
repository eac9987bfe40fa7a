"""The commands `sealbook studies`, which lists studies, and `sealbook status`, which shows their progress."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.options import FormatOption, OptionalStudyArgument, get_database_location, open_registry
from registry.cli.signals import SignalInterrupt
from registry.errors import InputError
from registry.model.row_set import RowSet
from registry.model.states import JOB_STATUSES
from registry.studies.arguments import find_study
from registry.terminal.output_format import OutputFormat

if TYPE_CHECKING:
    from registry.handle import Registry

WATCH_INTERVAL_SECONDS = 2


def print_studies(context: typer.Context, output_format: FormatOption = OutputFormat.table) -> None:
    """List the registered and the built-in studies.

    Example: sealbook studies
    """
    from registry.handle import Registry
    from registry.terminal.output import print_rows
    from registry.views.studies import list_all_studies

    if registry := Registry.find(get_database_location(context)):
        context.call_on_close(registry.db.close)
    print_rows(
        RowSet.from_objects(list_all_studies(registry), ["study", "version", "state", "question"]),
        output_format,
    )


def print_status(
    context: typer.Context,
    study: OptionalStudyArgument = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show job counts by stage, hosts, running attempts and their metrics, lost leases, and spending.

    Example: sealbook status layerdrop-digits
    """
    from registry.terminal.output import create_console, print_rows
    from registry.terminal.status_tables import render_status
    from registry.views.status import list_stage_counts, load_status_overview

    if watch and output_format is not OutputFormat.table:
        raise InputError(f"--watch draws tables, so it cannot go with --format {output_format}.")
    registry = open_registry(context)
    name = find_study(registry, study).study if study else None
    if watch:
        _watch_status(registry, name)
    elif output_format is OutputFormat.table:
        create_console().print(render_status(load_status_overview(registry, name), one_study=bool(name)))
    else:
        print_rows(
            RowSet.from_objects(
                list_stage_counts(registry, name), ["study", "version", "stage", *JOB_STATUSES, "seconds"]
            ),
            output_format,
        )


def _watch_status(registry: "Registry", study: str | None) -> None:
    """Print the job status of `study`, or of all studies if it is None, repeatedly until a signal arrives.

    On a terminal the tables are redrawn in place. On any other stream they are printed again whenever they
    change.
    """
    from rich.live import Live

    from registry.db.engine.errors import UnreachableError
    from registry.terminal.output import create_console, render_text
    from registry.terminal.status_tables import render_status
    from registry.views.status import load_status_overview

    out, previous_segments = create_console(), None
    with (
        suppress(SignalInterrupt),
        Live(console=out, auto_refresh=False, transient=not out.is_terminal) as live,
    ):
        while True:
            try:
                # A terminal truncates what does not fit, so the stages' counts, which change least, go last.
                renderable = render_status(
                    load_status_overview(registry, study), one_study=bool(study), live_first=True
                )
            except UnreachableError as error:
                renderable = render_text(f"Waiting: {error}", "yellow")
            if out.is_terminal:
                live.update(renderable, refresh=True)
            elif (segments := list(out.render(renderable))) != previous_segments:
                previous_segments = segments
                out.rule(time.strftime("%Y-%m-%d %H:%M:%S"))
                out.print(renderable)
            time.sleep(WATCH_INTERVAL_SECONDS)
