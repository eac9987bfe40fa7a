"""The safeguards against an accidental opening: the announcement, the countdown and `--frozen`."""

import os
import pty
import signal

import pytest

from registry.seal.caveats import at_opening
from tests.lab import wait_until
from tests.registry import projects, toy

pytestmark = pytest.mark.usefixtures("inline_jobs")


def count_openings(lab):
    return len(lab.sql("SELECT 1 FROM openings"))


def test_a_noninteractive_opening_prints_its_cost_and_does_not_wait(lab):
    lab.ok("budget", "set", "cloud", "--cap", 30, "--hourly", 2)
    output = toy.write_study(lab).ok("run", "toy.toml", "--open", "--budget", "cloud")
    (freeze,) = lab.column("SELECT freeze_sha256 FROM openings")
    assert 'About to open "test" (60 examples) for toy v1' in output
    assert f'Freeze {freeze[:16]}: 2 held-out jobs, up to $0.20 of "cloud"' in output
    assert "Ctrl-C" not in output


def test_an_unseeded_loader_is_named_before_the_opening(lab):
    projects.write_project(lab).edit("data.py", "default_rng(draw)", "default_rng()")
    lab.ok("run", "p.toml")
    announcement = lab.ok("run", "p", "--open").partition("About to open")[2].partition("Opened:")[0]
    assert ("Since the last freeze (v1)" in announcement, 'split "test" changed' in announcement) == (
        True,
        True,
    )
    assert "lacks a seed" in announcement


@pytest.mark.slow
def test_on_a_terminal_ctrl_c_during_the_countdown_opens_nothing(lab):
    projects.write_project(lab).ok("run", "p.toml")
    parent_fd, child_fd = pty.openpty()
    process = lab.spawn("run", "p", "--open", stdin=child_fd, stdout=child_fd, stderr=child_fd)
    os.close(child_fd)
    output = bytearray()
    wait_until(lambda: output.extend(os.read(parent_fd, 4096)) or b"Press Ctrl-C to stop" in output)
    process.send_signal(signal.SIGINT)
    assert (process.wait(), count_openings(lab)) == (128 + signal.SIGINT, 0)
    os.close(parent_fd)


def test_a_file_edited_during_the_countdown_was_edited_before_the_opening(lab, monkeypatch):
    lab.write("cut.txt", "1")
    monkeypatch.setattr(
        "registry.terminal.progress.RunProgressDisplay.count_down", lambda _: bool(lab.write("cut.txt", "2"))
    )
    projects.write_project(lab, evaluate='job.split("test"), Path("cut.txt").read_text()').ok(
        "run", "p.toml", "--open"
    )
    assert projects.get_audited_standing(lab)[0] == "confirmatory"


def test_frozen_opens_only_that_manifest_and_otherwise_runs_nothing(lab):
    projects.write_project(lab)
    assert lab.call("run", "p.toml", "--open", "--frozen", "0" * 16).code == 3
    lab.ok("run", "p.toml")
    (freeze,) = lab.column("SELECT freeze_sha256 FROM studies")
    assert lab.call("run", "p", "--open", "--frozen", "0" * 16).code == 3
    assert lab.call("run", "p", "--open", "--frozen", freeze[:4]).code == 2
    lab.edit("train.py", "value = 0", "value = 1")
    result = lab.call("run", "p", "--open", "--frozen", freeze)
    assert (result.code, "source train.py changed" in result.err) == (3, True)
    assert (count_openings(lab), projects.count_attempts(lab)) == (0, 1)

    lab.edit("train.py", "value = 1", "value = 0")
    lab.ok("run", "p", "--open", "--frozen", freeze[:12].upper())
    assert lab.column("SELECT freeze_sha256 FROM openings") == [freeze]


def test_examples_are_compared_outside_the_lock_and_again_if_a_split_is_registered_meanwhile(
    any_lab, monkeypatch
):
    lab = projects.write_project(any_lab)
    lab.ok("run", "p.toml")
    other = toy.write_one_stage(lab, "pass", data=True)
    lab.edit(other, 'held_out = ["test"]', "")

    def build_context_then_register(*args):
        monkeypatch.setattr(at_opening, "build_opening_context", original)
        context = original(*args)
        lab.ok("run", other)  # this needs the lock
        return context

    original = at_opening.build_opening_context
    monkeypatch.setattr(
        "registry.terminal.progress.RunProgressDisplay.count_down",
        lambda _: monkeypatch.setattr(at_opening, "build_opening_context", build_context_then_register),
    )
    lab.ok("run", "p", "--open")
    assert projects.get_audited_standing(lab)[:2] == (
        "exploratory",
        "60 examples also in a development split",
    )
