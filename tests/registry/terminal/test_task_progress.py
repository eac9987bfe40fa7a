"""A long task displays its progress, and a short task displays nothing."""

import io
import sys
import threading

import pytest

from registry import progress
from registry.progress import BYTES_UNIT, Task
from registry.terminal import task_progress


class FakeStderr(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.progress_written = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        character_count = super().write(text)
        if "files" in text:
            self.progress_written.set()
        return character_count


@pytest.mark.parametrize(
    ("total", "done", "unit", "expected"),
    [
        (4_000_000_000, 1_000_000_000, BYTES_UNIT, "1.0 GB of 4.0 GB, about 30 s left"),
        (2000, 0, "files", "0 of 2,000 files"),
        (None, 1500, "rows", "1,500 rows"),
        (None, 0, "rows", "10 s so far"),
    ],
)
def test_progress_is_formatted_as_text(total, done, unit, expected):
    assert (
        task_progress.format_task_progress(Task("Work", total, unit, done, start_time=5), now=15) == expected
    )


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_work_is_shown_as_text_on_standard_error(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream := FakeStderr(is_terminal))
    monkeypatch.setattr(task_progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(task_progress, "LINE_SECONDS", 0.01)
    with (
        progress.attach_listener(task_progress.TaskProgressDisplay()),
        progress.track_task("Of [red]one", 4, "files") as task,
    ):
        task.advance(4)
        print("an answer")
        assert stream.progress_written.wait(60)
    assert "Of [red]one" in stream.getvalue() and " of 4 files" in stream.getvalue()
    assert capsys.readouterr().out == "an answer\n"


def test_short_work_shows_nothing_and_leaves_no_thread(monkeypatch, capsys):
    monkeypatch.setattr(task_progress, "QUIET_SECONDS", 600)
    before = set(threading.enumerate())
    with (
        progress.attach_listener(task_progress.TaskProgressDisplay()),
        progress.track_task("Outer"),
        progress.track_task("Inner"),
    ):
        assert len(set(threading.enumerate()) - before) == 1
    assert capsys.readouterr() == ("", "") and set(threading.enumerate()) <= before
