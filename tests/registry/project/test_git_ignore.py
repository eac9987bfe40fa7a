"""`git add -A` stages all of the user's files, and none of the registry's."""

import os
import subprocess

import pytest

from tests.registry import toy

pytestmark = pytest.mark.usefixtures("inline_jobs")
PROJECT_FILES = {"data.py", "one.py", "one.toml"}
STAGE = "job.file('note', b'text'); print('output')"


def run_git(lab, *arguments):
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", f"core.excludesFile={os.devnull}", *arguments]
    return subprocess.check_output(command, cwd=lab.directory, env=environment, text=True)


def stage_all(lab):
    run_git(lab, "add", "-A")
    return set(run_git(lab, "ls-files", "-z").split("\0")[:-1])


def set_locations(lab, database, store):
    lab.db = str(lab.directory / database)
    lab.env = {"SEALBOOK_DB": lab.db} | ({"SEALBOOK_STORE": str(lab.directory / store)} if store else {})


@pytest.mark.parametrize(
    ("database", "store"),
    [(".sealbook/registry.db", None), ("results/lab.db", None), (".sealbook/registry.db", "files/store")],
)
def test_new_directories_are_ignored_even_if_git_init_comes_later(lab, database, store):
    set_locations(lab, database, store)
    lab.ok("run", toy.write_one_stage(lab, STAGE, data=True))
    lab.write("results/table.csv", "")
    lab.write("files/store/README", "")
    run_git(lab, "init", "-q")
    assert stage_all(lab) == PROJECT_FILES | {"results/table.csv", "files/store/README"}


@pytest.mark.parametrize("directory", ["", "my [runs]/"])
@pytest.mark.parametrize("store", [None, "."])
def test_a_directory_with_the_users_files_gets_no_gitignore(lab, directory, store):
    user_files = {directory + name for name in ("db/schema.sql", "logs/train.txt", "artifacts/plot.png")}
    for name in user_files:
        lab.write(name, "")
    run_git(lab, "init", "-q")
    set_locations(lab, f"{directory}lab.db", store and directory + store)
    lab.ok("run", toy.write_one_stage(lab, STAGE, data=True))
    exclude_text = (lab.directory / ".git/info/exclude").read_text()
    lab.ok("note", "one", "A second write.")
    assert (lab.directory / ".git/info/exclude").read_text() == exclude_text
    with lab.open_registry():  # -wal and -shm exist while it is open
        assert stage_all(lab) == PROJECT_FILES | user_files
    assert list(lab.directory.rglob(".gitignore")) == []


@pytest.mark.parametrize("database", [".sealbook/registry.db", "results/lab.db"])
def test_an_existing_registry_is_ignored_from_its_next_write(lab, database):
    set_locations(lab, database, None)
    lab.ok("run", toy.write_one_stage(lab, STAGE))
    for path in list(lab.directory.rglob(".gitignore")):
        path.unlink()
    run_git(lab, "init", "-q")
    lab.ok("status")
    assert database in run_git(lab, "status", "--porcelain", "-uall")
    lab.ok("note", "one", "A write.")
    assert stage_all(lab) == PROJECT_FILES


def test_an_emptied_gitignore_lets_the_registry_be_committed(lab):
    run_git(lab, "init", "-q")
    lab.ok("run", toy.write_one_stage(lab, STAGE))
    lab.write(".sealbook/.gitignore", "")
    lab.ok("note", "one", "A write.")
    assert ".sealbook/registry.db" in stage_all(lab)
