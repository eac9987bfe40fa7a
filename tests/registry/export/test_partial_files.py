"""Repeating a killed command removes its partial files, but never those of a live process."""

import contextlib
import os
import subprocess
import sys
import tempfile

import pytest

from tests.registry import toy

# Runs a command that blocks in its first rename of a partial file, until its standard input is closed.
BLOCKING_COMMAND = """
import os, sys
from registry.cli.app import run_cli

def block_before_rename(event, arguments):
    if event == "os.rename" and ".partial-" in os.fspath(arguments[0]):
        os.write(1, b"blocked\\n")
        sys.stdin.read()

sys.addaudithook(block_before_rename)
sys.exit(run_cli(sys.argv[1:]))
"""
STAGE = """
pathlib.Path("model").mkdir(); pathlib.Path("model/weights").write_text("1")
job.file("model", "model")
job.scores("train", {"y": job.split("train")["y"]})
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def finished_lab(lab, inline_jobs, monkeypatch):
    lab.ok("run", toy.write_one_stage(lab, STAGE, data=True))
    (temporary_directory := lab.directory / "tmp").mkdir()
    lab.env["TMPDIR"] = str(temporary_directory)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    return lab


@contextlib.contextmanager
def start_blocked_command(lab, *arguments):
    command, pipe = [sys.executable, "-P", "-c", BLOCKING_COMMAND, *arguments], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=lab.directory, env=os.environ | lab.env, stdin=pipe, stdout=pipe
    ) as child:
        assert child.stdout.readline() == b"blocked\n"
        yield child


def list_partial_files(lab):
    return sorted(lab.directory.rglob("*partial*"))


@pytest.mark.parametrize(
    "command", ["export -o out/backup.zip", "get 1 model -o out/model", "report one -o out/page.html"]
)
def test_repeating_a_killed_command_removes_its_partial_output(finished_lab, command):
    with start_blocked_command(finished_lab, *command.split()) as child:
        child.kill()
    assert list_partial_files(finished_lab)
    finished_lab.ok(*command.split())
    assert list_partial_files(finished_lab) == []


def test_repeating_a_killed_import_removes_its_partial_files_and_its_copy_of_the_rows(finished_lab):
    finished_lab.ok("export", "-o", "backup.zip")
    command = ["--db", "new/registry.db", "import", "backup.zip"]
    with start_blocked_command(finished_lab, *command) as child:
        child.kill()
    directories = {
        path.relative_to(finished_lab.directory).parts[0] for path in list_partial_files(finished_lab)
    }
    assert directories == {"new", "tmp"}
    finished_lab.ok(*command)
    assert list_partial_files(finished_lab) == []
    finished_lab.ok("--db", "new/registry.db", "audit")


def test_the_partial_file_of_a_live_export_is_kept(finished_lab):
    with start_blocked_command(finished_lab, "export", "-o", "first.zip") as child:
        finished_lab.ok("export", "-o", "second.zip")
        child.communicate()
    assert child.returncode == 0 and list_partial_files(finished_lab) == []
    assert (finished_lab.directory / "first.zip").read_bytes() == (
        finished_lab.directory / "second.zip"
    ).read_bytes()
