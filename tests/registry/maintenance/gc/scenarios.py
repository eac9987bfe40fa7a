"""Scenarios and helpers for the tests of `gc`."""

import itertools
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from unittest import mock

from registry.formats.hashing import hash_bytes
from tests.registry import toy

OTHER_HOST_HOLDER = f"process-{'e' * 16}-1"
# Stores one file. Then blocks while the file "wait" exists, and fails if the file "fail" exists.
STORING_STAGE = """
job.file("out", b"the output")
pathlib.Path("stored").touch()
while os.path.exists("wait"):
    time.sleep(0.02)
if os.path.exists("fail"):
    raise RuntimeError
"""
OUTPUT_DIGEST = hash_bytes(b"the output")
# Runs a command that exits, as under SIGKILL, just before its nth change to the store.
_KILL_SCRIPT = """
import os, sys
from registry.cli.app import run_cli
left, store = int(sys.argv[1]), sys.argv[2]
def count(event, arguments):
    global left
    if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and str(arguments[0]).startswith(store):
        if not (left := left - 1):
            os._exit(137)
sys.addaudithook(count)
sys.exit(run_cli(sys.argv[3:]))
"""


def get_stored_path(lab, digest):
    return lab.store / digest[:2] / digest


def list_stored_digests(lab):
    return {path.name for path in lab.store.glob("??/*") if re.fullmatch("[0-9a-f]{64}", path.name)}


def capture_store_and_events(lab):
    files = {path: path.is_file() and path.read_bytes() for path in lab.store.rglob("*")}
    return files, lab.sql("SELECT * FROM events")


def write_store_file(lab, name, content=b"", *, days_old=0):
    path = lab.store / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, (time.time() - days_old * 24 * 3600,) * 2)
    return path


def create_orphan(lab, content):
    digest = hash_bytes(content)
    write_store_file(lab, f"{digest[:2]}/{digest}", content)
    return digest


def create_failed_study(lab):
    """Run a study that stores `OUTPUT_DIGEST` and then fails. Return its protocol; a retry succeeds."""
    protocol = toy.write_one_stage(lab, STORING_STAGE)
    flag = lab.write("fail", "")
    assert lab.call("run", protocol).code == 1
    flag.unlink()
    (lab.directory / "stored").unlink()
    return protocol


def expect_refusal(lab, *arguments):
    result = lab.call(*arguments)
    assert result.code == 3, result.text
    return " ".join(result.text.split())


def back_up_database(lab, name="backup.db"):
    with lab.client() as source, closing(sqlite3.connect(lab.directory / name)) as target:
        source.backup(target)
    return lab.directory / name


def copy_lab(lab, directory):
    shutil.copytree(lab.directory, directory)
    return type(lab)(directory)


def run_and_kill_at_step(lab, step, *arguments):
    """Kill a command before its `step`th change to the store. Return False if it finished first."""
    command = [sys.executable, "-P", "-c", _KILL_SCRIPT, str(step), str(lab.store), *arguments]
    completed_process = subprocess.run(
        command, cwd=lab.directory, env=os.environ | lab.env, capture_output=True, check=False
    )
    assert completed_process.returncode in (0, 137), completed_process.stderr
    return bool(completed_process.returncode)


def patch_first_call(owner, name, *, before=None, after=None):
    """Return a patch of `owner.name` that runs `before` and `after` around its first call only."""
    original, calls = getattr(owner, name), itertools.count()

    def call_with_hooks(*arguments, **options):
        is_first = next(calls) == 0
        if is_first and before:
            before()
        return_value = original(*arguments, **options)
        if is_first and after:
            after()
        return return_value

    return mock.patch.object(owner, name, call_with_hooks)
