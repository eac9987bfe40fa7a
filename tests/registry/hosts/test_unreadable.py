"""An unreadable path is reported as "permission denied", and never treated as absent."""

import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import astuple
from unittest import mock

import pytest

from tests.lab import CliResult, Lab
from tests.registry import toy
from tests.registry.hosts import confined
from tests.registry.inline import run_jobs_inline
from tests.registry.maintenance.gc.scenarios import OUTPUT_DIGEST, list_stored_digests
from tests.registry.maintenance.gc.test_gc import RESUMING_STAGE

CREATE = ["budget", "set", "cloud", "--cap", 1, "--hourly", 1]
LOADER = "def load(path):\n    return {'train': {'x': [int(open(path).read())]}}\n"
STUDY = """
    name = "s"
    data = { load = "loader.py:load" }
    stage = [{ name = "work", run = "code.work:work" }]
    """


@pytest.fixture(scope="module")
def call_unprivileged():
    """Run a command, with the default registry, in a process that is subject to file permissions."""
    command = [*confined.get_prefix("permissions"), sys.executable, "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=confined.ROOT, text=True, **pipes) as process:
        yield lambda directory, *args: confined.send_command(process, directory, *args)


@pytest.fixture
def project(lab, inline_jobs):
    """A finished study whose protocol, source and data are in separate directories."""
    lab.write("study/loader.py", LOADER)
    lab.write("study/code/work.py", "import helpers.rate\ndef work(job):\n    job.file('a', b'b')\n")
    lab.write("study/helpers/rate.py", "")
    lab.ok("run", lab.write("study/s.toml", STUDY), "--data", lab.write("data/x.txt", "1"))
    return lab


@contextmanager
def deny_access(path):
    mode = path.stat().st_mode
    path.chmod(0)
    try:
        yield
    finally:
        path.chmod(mode)


def assert_permission_denied(result):
    assert result.code in (1, 2) and "permission denied" in " ".join(result.err.lower().split()), result.text


@pytest.mark.parametrize("denied", [".sealbook", ".sealbook/registry.db"])
def test_an_unreadable_registry_is_not_reported_as_absent(lab, call_unprivileged, denied):
    lab.ok(*CREATE)
    with deny_access(lab.directory / denied):
        for command in (["studies"], ["upgrade"], ["--db", ".sealbook", "audit"], CREATE):
            assert_permission_denied(call_unprivileged(lab.directory, *command))


def test_no_second_registry_is_created_below_an_inaccessible_one(lab, call_unprivileged):
    Lab(lab.directory / "private").ok(*CREATE)
    (lab.directory / ".sealbook").symlink_to("private/.sealbook")
    with deny_access(lab.directory / "private"):
        assert_permission_denied(call_unprivileged(lab.directory / "below", *CREATE))
    assert not (lab.directory / "below/.sealbook").exists()


def test_no_second_registry_is_created_for_a_study_whose_registry_is_unreadable(tmp_path, call_unprivileged):
    owner = Lab(tmp_path / "owner")
    owner.ok(*CREATE)
    protocol = owner.directory / toy.write_one_stage(owner, "pass")
    with deny_access(owner.directory / ".sealbook"):
        assert_permission_denied(call_unprivileged(tmp_path / "elsewhere", "run", protocol))
    assert not (tmp_path / "elsewhere/.sealbook").exists()


@pytest.mark.parametrize(
    ("denied", "commands"),
    [
        ("data", [["s"], ["s", "--data", "data/x.txt"]]),
        ("study", [["s"], ["study"], ["./study"], ["study/s.toml"]]),
        ("study/code", [["s"]]),
        ("study/helpers", [["s"]]),
        ("study/loader.py", [["s"]]),
    ],
    ids=["data", "protocol", "stage", "imported module", "loader"],
)
def test_a_study_with_an_unreadable_input_does_not_run(project, call_unprivileged, denied, commands):
    assert call_unprivileged(project.directory, "run", "s").code == 0
    with deny_access(project.directory / denied):
        for command in commands:
            assert_permission_denied(call_unprivileged(project.directory, "run", *command))
    assert project.column("SELECT version FROM studies") == [1]


def test_a_copied_project_does_not_fall_back_to_the_original_data(
    project, call_unprivileged, tmp_path_factory
):
    copy = shutil.copytree(project.directory, tmp_path_factory.mktemp("copied") / "project")
    with deny_access(copy / "data"):
        assert_permission_denied(call_unprivileged(copy, "run", "s"))


def test_an_unreadable_file_in_a_files_column_is_not_reported_as_absent(project, call_unprivileged):
    project.write(
        "study/loader.py",
        "import sealbook\ndef load(path):\n    return {'train': {'x': sealbook.Files(['images/a.png'])}}",
    )
    with deny_access(project.write("study/images/a.png", "").parent):
        result = call_unprivileged(project.directory, "plan", "s")
    assert result.code == 2 and "a file that cannot be read" in result.err


def test_an_unreadable_stored_file_is_not_reported_as_lost(project, call_unprivileged):
    (digest,) = project.column("SELECT sha256 FROM files")
    for denied in (project.store, project.store / digest[:2], project.store / digest[:2] / digest):
        with deny_access(denied):
            for command in (["audit"], ["repair"], ["get", 1, "a", "-o", "a"], ["export", "-o", "a.zip"]):
                assert_permission_denied(call_unprivileged(project.directory, *command))


def test_gc_keeps_the_files_of_an_unreadable_snapshot(lab, inline_jobs, call_unprivileged):
    lab.write("fail", "")
    assert lab.call("run", toy.write_one_stage(lab, RESUMING_STAGE)).code == 1
    (snapshot,) = lab.store.rglob("snapshot.zip")
    for denied in (snapshot, *snapshot.parents[:3]):
        with deny_access(denied):
            assert_permission_denied(call_unprivileged(lab.directory, "gc"))
        assert OUTPUT_DIGEST in list_stored_digests(lab) and snapshot.exists()


@pytest.mark.parametrize("denied", ["data", "data/MNIST", "data/MNIST/raw"])
def test_an_unreadable_idx_directory_is_not_reported_as_empty(lab, call_unprivileged, denied):
    lab.write("data/MNIST/raw/train-images-idx3-ubyte", "")
    with deny_access(lab.directory / denied):
        assert_permission_denied(
            call_unprivileged(lab.directory, "plan", "layerdrop-small", "--data", "data")
        )


@pytest.mark.parametrize("denied", ["models", "models/tiny"])
def test_an_unreadable_model_directory_is_not_reported_as_absent(lab, call_unprivileged, denied):
    model = lab.write("models/tiny/config.json", "{}").parent
    options = ["--data", lab.write("a.csv", ""), "--set", f"data.model={model}"]
    with deny_access(lab.directory / denied):
        assert_permission_denied(call_unprivileged(lab.directory, "plan", "earlyexit-small", *options))


def test_an_unhandled_permission_error_is_reported_without_a_traceback(lab):
    error = PermissionError(errno.EACCES, os.strerror(errno.EACCES), "private/file")
    with mock.patch("registry.handle.Registry.find", side_effect=error):
        result = lab.call("studies")
    assert result.code == 1 and "private/file: permission denied" in result.err


def serve_commands():
    """Run the commands that `confined.send_command` sends, and print each result as JSON."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    for line in sys.stdin:
        directory, *args = json.loads(line)
        lab = Lab(directory)
        lab.env = {}
        try:
            with run_jobs_inline():
                result = lab.call(*args)
        except Exception as error:
            result = CliResult(-1, "", repr(error))
        print(json.dumps(astuple(result)), file=responses, flush=True)


if __name__ == "__main__":
    serve_commands()
