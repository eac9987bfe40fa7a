"""The command `sealbook note`, which adds or lists text notes on a study or a job."""

from typing import Annotated

import typer

from registry import limits
from registry.cli.options import open_registry


def add_or_list_notes(
    context: typer.Context,
    target: Annotated[
        str,
        typer.Argument(metavar="TARGET", help="A study, NAME@VERSION, or a job's ID.", show_default=False),
    ],
    note_text: Annotated[
        str | None,
        typer.Argument(
            metavar="TEXT",
            help=f"Up to {limits.MAX_TEXT_LENGTH:,} characters. Without it, the notes are listed.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Add a note to a study or a job, or list its notes.

    A note is recorded permanently in the ledger. It does not change the standing of any result.

    Example: sealbook note 3 "The loss spikes where the warm-up ends."
    """
    from textwrap import indent

    from registry.studies.notes import add_note, format_note_target
    from registry.terminal.output import create_console, render_text
    from registry.views.notes import find_target_notes

    registry, out = open_registry(context), create_console()
    if note_text is not None:
        new_note = add_note(registry, target, note_text)
        visibility_hint = " It shows only in studies that have opened this job." * new_note.is_held_out
        out.print(
            render_text(
                f"Added note {new_note.note_id} to {format_note_target(new_note.target)}.{visibility_hint}"
            ),
            soft_wrap=True,
        )
        return
    resolved_target, notes = registry.db.read_with_retry(
        lambda connection: find_target_notes(connection, target)
    )
    for note in notes:
        subject = f"version {note.on_version}" if note.job_id is None else f"job {note.job_id}"
        heading = f"Note {note.note_id} on {subject}, by {note.author} at {note.noted_at}"
        out.print(render_text(heading, "bold"), soft_wrap=True)
        out.print(render_text(indent(note.text.replace("\r\n", "\n"), "  "), "none"), soft_wrap=True)
    if not notes:
        subject = format_note_target(resolved_target)
        out.print(render_text(f'There is no note on {subject}. `sealbook note TARGET "TEXT"` adds one.'))
