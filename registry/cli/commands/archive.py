"""The commands `sealbook export` and `sealbook import`, which write and read an archive of a registry."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.options import get_database_location, open_registry

if TYPE_CHECKING:
    from registry.export.archive.contents import ArchiveSummary


def export_registry(
    context: typer.Context,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The archive to write.", show_default=False)
    ],
    with_data: Annotated[
        bool, typer.Option("--with-data", help="Include the splits, the held-out ones too.")
    ] = False,
    without_weights: Annotated[
        bool, typer.Option("--without-weights", help="Leave out the checkpoints' weights.")
    ] = False,
) -> None:
    """Write the whole registry as one archive that others can import and audit.

    Example: sealbook export -o paper.zip --without-weights
    """
    from registry.export.archive import write

    excluded_kinds = ["data"] * (not with_data) + ["weights"] * without_weights
    summary = write.export_archive(open_registry(context), output.expanduser(), excluded_kinds)
    _print_archive_summary(
        summary, "Exported", f"{output} ({output.expanduser().stat().st_size / 1e6:,.1f} MB)"
    )


def import_registry(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An exported archive.", show_default=False)],
) -> None:
    """Verify an archive, and make a new registry of it. None of its code is run.

    Example: sealbook --db review/registry.db import paper.zip
    """
    from registry.export.archive.restore import restore_archive

    database_location = get_database_location(context)
    _print_archive_summary(
        restore_archive(database_location, file.expanduser()), "Verified and imported", str(database_location)
    )


def _print_archive_summary(summary: "ArchiveSummary", verb: str, target: str) -> None:
    from registry.display import describe_omitted_files
    from registry.terminal.output import create_console, render_text

    lines = [f"{verb} {summary.event_count:,} events and {summary.file_count:,} files to {target}."]
    lines += (
        [f"Left out: {describe_omitted_files(summary.omitted_counts)}."] if summary.omitted_counts else []
    )
    create_console().print(render_text("\n".join([*lines, f"Ledger head: {summary.head}"])), soft_wrap=True)
