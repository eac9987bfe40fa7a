"""Displays the progress of long tasks: as bars on a terminal, and otherwise as a periodic line."""

import sys
import threading
import time
from collections.abc import Iterable

from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from registry.display import escape_control_characters
from registry.progress import BYTES_UNIT, Task

QUIET_SECONDS = 1.5  # a task that ends sooner is never displayed
LINE_SECONDS = 10.0
_FRAME_SECONDS = 0.2


class TaskProgressDisplay:
    """A listener that shows the progress of long-running operations (tasks) on standard error.

    A background thread updates the display. The `on_task_end` call for the last running task returns only
    after the progress bars have been erased.
    """

    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._lock = threading.Lock()
        self._finished = threading.Event()
        self._thread: threading.Thread | None = None

    def on_task_start(self, task: Task) -> None:
        """Add `task` to the display, and start the display thread if it is not running."""
        with self._lock:
            self._tasks = [*self._tasks, task]
            if self._thread is None:
                self._finished.clear()
                self._thread = threading.Thread(target=self._run_display_loop, daemon=True)
                self._thread.start()

    def on_task_end(self, task: Task) -> None:
        """Remove `task` from the display, and stop and join the display thread if no task remains."""
        with self._lock:
            self._tasks = [other for other in self._tasks if other is not task]
            if self._thread and not self._tasks:
                self._finished.set()
                self._thread.join()
                self._thread = None

    def _run_display_loop(self) -> None:
        if self._finished.wait(QUIET_SECONDS):
            return
        # While the bars of `run` are displayed, Rich replaces stderr with a proxy that prints lines above
        # them.
        if sys.stderr.isatty() and not hasattr(sys.stderr, "rich_proxied_file"):
            out = Console(file=sys.stderr)
            with Live(console=out, auto_refresh=False, transient=True, redirect_stdout=False) as live:
                while not self._finished.wait(_FRAME_SECONDS):
                    live.update(_build_progress_bars(self._tasks), refresh=True)
        else:
            while not self._finished.wait(LINE_SECONDS):
                for task in self._tasks[-1:]:
                    description = escape_control_characters(task.description)
                    print(f"  {description}: {format_task_progress(task, time.monotonic())}", file=sys.stderr)


def format_task_progress(task: Task, now: float) -> str:
    """Return the progress of `task` at the monotonic time `now`, such as "3 of 10 files, about 7 s left"."""
    done, total = (
        decimal(n) if task.unit == BYTES_UNIT else f"{n:,}" for n in (task.completed, task.total or 0)
    )
    unit = "" if task.unit == BYTES_UNIT else f" {task.unit}"
    if not task.total:
        return f"{done}{unit}" if task.completed else f"{now - task.start_time:.0f} s so far"
    if not 0 < task.completed < task.total:
        return f"{done} of {total}{unit}"
    seconds_left = (now - task.start_time) * (task.total / task.completed - 1)
    return f"{done} of {total}{unit}, about {seconds_left:.0f} s left"


def _build_progress_bars(tasks: Iterable[Task]) -> Table:
    grid = Table.grid(padding=(0, 1))
    for task in tasks:
        bar = ProgressBar(task.total or None, task.completed, width=16)
        grid.add_row(
            Text(escape_control_characters(task.description)),
            bar,
            Text(format_task_progress(task, time.monotonic()), "dim"),
        )
    return grid
