"""`job.workdir` keeps its path from one attempt to the next, and is never shared."""

import os
import shutil
from pathlib import Path

import pytest

from registry.job import workdirs
from registry.model.project import Project
from tests.lab import Lab
from tests.registry import toy

pytestmark = pytest.mark.usefixtures("inline_jobs")

STAGE = """
    with open("workdirs.log", "a") as log:
        print(job.workdir.resolve(), *sorted(os.listdir(job.workdir)), sep=",", file=log)
    (job.workdir / "saved").write_text("1")
    job.snapshot()
    (job.workdir / "saved").read_text()
    (job.workdir / "unsaved").touch()
    assert not os.path.exists("fail")
    """


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SEALBOOK_CACHE", str(directory := tmp_path_factory.mktemp("cache")))
    return directory


def read_workdirs(lab):
    """Return, for each attempt, the path of its workdir and the files with which it started."""
    return [line.split(",") for line in (lab.directory / "workdirs.log").read_text().splitlines()]


def claim_workdir(attempt_path):
    workdirs.get_state_directory(attempt_path, 1).mkdir(parents=True)
    project = Project(root="/project", folder="/project")
    workdirs.reserve_stable_workdir(attempt_path, 1, "registry", project)
    (workdir := workdirs.get_workdir(attempt_path, 1)).mkdir()
    return workdir


def test_a_resumed_attempt_has_the_same_path_and_only_the_snapshots_files(lab, cache):
    protocol, flag = toy.write_one_stage(lab, STAGE), lab.write("fail", "")
    assert lab.call("run", protocol).code == 1
    flag.unlink()
    lab.ok("run", protocol, "--retry")
    (path,), resumed = read_workdirs(lab)
    assert resumed == [path, "saved"]
    assert [path.name for path in (cache / "workdirs").iterdir()] == ["lock"]
    assert (cache / "workdirs").stat().st_mode & 0o077 == 0


def test_other_jobs_registries_debug_and_reproduce_get_other_paths(lab, tmp_path_factory):
    lab.ok("run", toy.write_one_stage(lab, STAGE, "grid.seed = [1, 2]"))
    lab.ok("debug", "one.toml", "work")
    lab.ok("reproduce", 1)
    other = Lab(tmp_path_factory.mktemp("other"))
    other.ok("run", toy.write_one_stage(other, STAGE))
    paths = [path for (path,) in read_workdirs(lab) + read_workdirs(other)]
    assert len(set(paths)) == len(paths) >= 4
    assert not any(Path(path).exists() for path in paths)


def test_a_workdir_is_not_traced_where_the_cache_is_the_project_root(lab):
    lab.env["SEALBOOK_CACHE"] = str(lab.directory)
    lab.ok("run", toy.write_one_stage(lab, STAGE))
    assert "/workdirs/" not in read_workdirs(lab)[0][0]
    assert not lab.sql("SELECT * FROM reads")


def test_an_order_neither_uses_nor_deletes_the_workdir_that_another_holds(tmp_path):
    (weights_file := claim_workdir(tmp_path / "first") / "weights").touch()
    assert claim_workdir(tmp_path / "second").is_relative_to(tmp_path / "second")
    workdirs.release_stable_workdirs(tmp_path / "second")
    assert weights_file.exists()


def test_the_files_of_an_order_whose_directory_is_gone_are_cleared(tmp_path):
    (leftover := claim_workdir(tmp_path / "first") / "weights").touch()
    shutil.rmtree(tmp_path / "first")
    assert claim_workdir(tmp_path / "second") == leftover.parent
    assert not leftover.exists()


def test_another_users_directory_is_not_used(tmp_path, monkeypatch):
    other_uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_uid)
    assert claim_workdir(tmp_path / "order").is_relative_to(tmp_path / "order")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/cache/workdirs/abc-resume-7/workdir/a/b.ckpt", Path("a/b.ckpt")),
        ("/cache/orders/sealbook-abc/resume-7/workdir", Path()),
        ("/cache/workdirs/abc-resume-17/workdir/a", None),
        ("/project/resume-7/workdir2/a", None),
    ],
)
def test_a_path_is_recognized_in_any_workdir_of_its_job(path, expected):
    assert workdirs.parse_workdir_path(path, 7) == expected
