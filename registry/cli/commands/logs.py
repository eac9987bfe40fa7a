"""The command `sealbook logs`, which prints the output of a job's attempts."""

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from registry.cli.options import open_registry, parse_row_id
from registry.cli.signals import SignalInterrupt
from registry.errors import InputError
from registry.model.states import FINISHED_STATUSES, Status

if TYPE_CHECKING:
    from collections.abc import Iterator

    from rich.text import Text

    from registry.db.attempts.events import AttemptState
    from registry.handle import Registry
    from registry.views.logs import AttemptLog, LogEvent


def show_logs(
    context: typer.Context,
    job_id: Annotated[
        str, typer.Argument(metavar="JOB_ID", help="As `status` shows it.", show_default=False)
    ],
    reveal: Annotated[
        bool,
        typer.Option(
            "--reveal",
            help="Also show what an unfinished attempt printed after it read held-out data. That is a look: "
            "later attempts at the job are exploratory.",
        ),
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on showing what it prints, until the job has ended.")
    ] = False,
) -> None:
    """Show what each attempt at a job printed, and how it ended.

    Example: sealbook logs 3 --follow
    """
    from registry.terminal.output import create_console, render_text
    from registry.views.logs import read_job_logs

    parsed_job_id = parse_row_id(
        job_id, "a job ID. `sealbook status STUDY` shows those of the jobs that failed"
    )
    if follow and reveal:
        raise InputError(
            "--follow cannot go with --reveal, which would agree to a look before any is needed.\n"
            "Follow the job. If it fails, you can then choose between a blind retry and --reveal."
        )
    if follow:
        with suppress(SignalInterrupt, KeyboardInterrupt):
            _follow_job_log(open_registry(context), parsed_job_id)
        return
    attempt_logs, out = read_job_logs(open_registry(context), parsed_job_id, reveal=reveal), create_console()
    if not attempt_logs:
        out.print(
            render_text(f"Job {parsed_job_id} is pending: it has no attempt yet. --follow waits for one.")
        )
    for log in attempt_logs:
        for part in _render_attempt_log(log):
            out.print(part, soft_wrap=True)
    if any(log.is_new_look for log in attempt_logs):
        is_finished = any(log.attempt.status in FINISHED_STATUSES for log in attempt_logs)
        consequence = (
            "The job had finished, so it keeps its standing" if is_finished else "A retry is exploratory"
        )
        out.print(render_text(f"This look is recorded. {consequence}.", "yellow"))


def _follow_job_log(registry: "Registry", job_id: int) -> None:
    from rich.live import Live
    from rich.text import Text

    from registry.terminal.output import create_console, render_text
    from registry.views.logs import OutputPrinted, follow_job_logs

    out = create_console()
    # On a terminal, an unterminated line, such as a progress bar, is redrawn below the complete lines.
    live_display = Live(Text(), console=out, auto_refresh=False, transient=True)
    with live_display if out.is_terminal and not out.is_dumb_terminal else nullcontext():
        for update in follow_job_logs(registry, job_id):
            live_display.update(
                render_text(update.partial_line[-out.width :], "none")
                if isinstance(update, OutputPrinted)
                else ""
            )
            for part in _render_log_update(update):
                out.print(part, soft_wrap=True)
            if live_display.is_started:
                live_display.refresh()


def _render_log_update(update: "LogEvent") -> "Iterator[Text]":
    from registry.terminal.output import render_text
    from registry.views.logs import AttemptEnded, AttemptStarted, JobPending, OutputPrinted

    match update:
        case JobPending(job):
            yield render_text(
                f"Job {job.job_id} ({job.stage}) is pending. Waiting for a run to start it.", "dim"
            )
        case AttemptStarted(job, attempt):
            yield _render_attempt_heading(attempt)
            if job.is_held_out and attempt.status is Status.RUNNING:
                yield render_text(
                    "What it prints after it reads held-out data is shown once it commits.", "dim"
                )
        case OutputPrinted(lines, _, has_lines=True):
            yield render_text(lines, "none")
        case AttemptEnded(attempt, is_withheld):
            yield render_text(f"Attempt {attempt.attempt_id} ended: ", "bold") + render_text(attempt.status)
            yield from _render_attempt_log_footer(attempt.reason, is_withheld)


def _render_attempt_log(log: "AttemptLog") -> "Iterator[Text]":
    from registry.terminal.output import render_text

    yield _render_attempt_heading(log.attempt)
    if log.output:
        yield render_text(log.plain_output, "none")
    if log.attempt.status is Status.RUNNING:
        yield render_text("That is all that it shows so far. --follow waits for more.", "dim")
    elif not (log.output or log.is_withheld):
        yield render_text("No output of it is kept.", "dim")
    yield from _render_attempt_log_footer(log.reason, log.is_withheld)


def _render_attempt_heading(attempt: "AttemptState") -> "Text":
    from rich.text import Text

    from registry.terminal.output import render_text

    heading = f"Attempt {attempt.attempt_id} at job {attempt.job_id} ({attempt.stage}): "
    return Text.assemble(render_text(heading, "bold"), render_text(attempt.status))


def _render_attempt_log_footer(reason: str | None, is_withheld: bool) -> "Iterator[Text]":
    from registry.terminal.output import render_text

    if reason:
        yield render_text(reason, "none")
    if is_withheld and "--reveal" not in (reason or ""):
        yield render_text(
            "What it printed after it read held-out data is hidden. --reveal shows that too, and makes later "
            "attempts exploratory.",
            "yellow",
        )
