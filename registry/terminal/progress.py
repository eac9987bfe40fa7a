"""Displays the progress of `run`: a bar for each stage on a terminal, and plain lines otherwise."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from registry.model.states import JobState, Status
from registry.terminal.output import create_console, print_error, redact_message, render_text

LOG_INTERVAL_SECONDS = 30
COUNTDOWN_SECONDS = 10


class RunProgressDisplay:
    """A context manager that prints the messages, stage progress and job failures of a running study."""

    def __init__(self, out: Console) -> None:
        self._out = out
        self._stderr = create_console(stderr=True)
        self._tasks: dict[str, TaskID] = {}
        self._last_log_time = time.monotonic()
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[jobs]}", justify="right"),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._stderr,
            refresh_per_second=4,
            speed_estimate_period=3600,
            disable=not self._stderr.is_terminal,
        )
        # While the bars are displayed, all output must go through their console to appear above them.
        if out.is_terminal and self._stderr.is_terminal:
            self._out = self._stderr

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def show_note(self, note: str, /) -> None:
        """Print `note`, a message from the running study's scheduler, with secrets redacted."""
        self._out.print(render_text(redact_message(note)), soft_wrap=True)

    def report_progress(self, stage: str, finished: float, total: int) -> None:
        """Show that `finished` of the `total` jobs of `stage` are done.

        Without a terminal, a line is printed when the stage completes, and otherwise at most every
        `LOG_INTERVAL_SECONDS`.
        """
        jobs = f"{int(finished)}/{total}"
        if stage not in self._tasks:
            self._bars.start()
            self._tasks[stage] = self._bars.add_task(stage, total=total, completed=int(finished), jobs=jobs)
        self._bars.update(self._tasks[stage], completed=finished, jobs=jobs)
        if self._bars.disable and (
            finished == total or time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS
        ):
            self._last_log_time = time.monotonic()
            task = next(task for task in self._bars.tasks if task.id == self._tasks[stage])
            remaining = f", about {task.time_remaining:.0f} s left" if task.time_remaining else ""
            self._stderr.print(f"  {stage}: {jobs} in {task.elapsed or 0:.1f} s{remaining}")

    def count_down(self) -> bool:
        """Count down for `COUNTDOWN_SECONDS`, so that the user can cancel an opening, and return True.

        If standard error is not a terminal, return False at once, so that an unattended run does not wait.
        """
        if not sys.stderr.isatty():
            return False
        task = self._bars.add_task("opening", total=COUNTDOWN_SECONDS, jobs="")
        self.show_note(f"Opening in {COUNTDOWN_SECONDS} seconds. Press Ctrl-C to stop.")
        self._bars.start()
        for seconds_left in range(COUNTDOWN_SECONDS, 0, -1):
            self._bars.update(task, completed=COUNTDOWN_SECONDS - seconds_left, jobs=f"{seconds_left} s")
            time.sleep(1)
        self._bars.remove_task(task)
        return True

    def report_failure(self, label: str, state: JobState) -> None:
        """Print a message that a job did not finish or that its training diverged, with the reason.

        Args:
            label: The job's display name.
            state: The job's status, its exit code and the reason why it stopped.
        """
        verb = {3: "refused", 2: "failed on its input"}.get(state.exit_code, state.status)
        if state.status is Status.DIVERGED:
            self.show_note(f"  {label} diverged{': ' + state.reason if state.reason else ''}")
        else:
            reason = state.reason or ""
            print_error(
                f"{verb.capitalize()}: {label}", "\n" * reason.startswith("Traceback") + reason, self._stderr
            )
