"""The command `sealbook get`, which copies one of a job's stored outputs to a local path."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from registry.cli.options import open_registry, parse_row_id
from registry.display import format_count


class OutputKindChoice(StrEnum):
    """The kinds of job output that `sealbook get --kind` accepts."""

    file = "file"
    arrays = "arrays"
    checkpoint = "checkpoint"


def copy_job_output(
    context: typer.Context,
    job_id: Annotated[
        str, typer.Argument(metavar="JOB_ID", help="The job's ID, as in the views.", show_default=False)
    ],
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="As given to job.file, job.save or job.checkpoint.", show_default=False
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="PATH", help="The file or directory to make.", show_default=False
        ),
    ],
    kind: Annotated[
        OutputKindChoice | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            case_sensitive=False,
            help="file, arrays or checkpoint, where they share the name.",
        ),
    ] = None,
    arm: Annotated[
        str | None, typer.Option("--arm", metavar="ARM", help="Where checkpoints share the name.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Where checkpoints share the name.")] = None,
) -> None:
    """Copy out a file, directory, checkpoint or set of arrays that a job stored.

    Checkpoints and arrays are safetensors files. Nothing that exists is replaced.

    Example: sealbook get 3 final -o weights.safetensors
    """
    from registry.export.job_output import OutputSelector, export_job_output
    from registry.terminal.output import create_console, render_text

    parsed_job_id = parse_row_id(
        job_id, "a job ID. The views `files`, `artifacts` and `checkpoints` have them"
    )
    listing = export_job_output(
        open_registry(context), OutputSelector(parsed_job_id, name, kind, arm, seed), output.expanduser()
    )
    file_count = len(listing.entries)
    message = f"Wrote {format_count(file_count, 'file')} ({listing.size:,} bytes) to {output}."
    create_console().print(render_text(message), soft_wrap=True)
