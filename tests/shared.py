"""Studies that run once for all the tests that read them, across pytest workers."""

import os
import pickle
import shutil

from filelock import FileLock

from tests.lab import Lab
from tests.registry.inline import run_jobs_inline


def shared_study(run):
    """Turn `run(lab)` into a function of `(tmp_path_factory, new_lab=Lab)` that returns the finished lab.

    Jobs run inline. `run` may return a dict, whose items become attributes of the `Lab`. Each process gets
    one copy, which its tests share, so a test that changes the registry must copy it again. On Postgres each
    process has a separate server, so each calls `run` once.
    """

    labs = {}

    def get_finished_lab(tmp_path_factory, new_lab=Lab):
        is_sqlite = new_lab is Lab
        if is_sqlite not in labs:
            labs[is_sqlite] = (
                copy_shared_lab(tmp_path_factory) if is_sqlite else run_in_new_lab(tmp_path_factory, new_lab)
            )
        return labs[is_sqlite]

    def run_inline(lab):
        with run_jobs_inline():
            return run(lab) or {}

    def run_in_new_lab(tmp_path_factory, new_lab):
        lab = new_lab(tmp_path_factory.mktemp("study"))
        vars(lab).update(run_inline(lab))
        return lab

    def copy_shared_lab(tmp_path_factory):
        worker_directory = tmp_path_factory.getbasetemp()
        shared_directory = (
            worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
        )
        directory = shared_directory / run.__module__ / run.__name__
        directory.parent.mkdir(exist_ok=True)
        result_path = directory.with_suffix(".noted")
        with FileLock(directory.with_suffix(".lock")):
            if not result_path.exists():
                shutil.rmtree(directory, ignore_errors=True)  # an earlier try may have failed
                result_path.write_bytes(pickle.dumps(run_inline(Lab(directory))))
            lab = copy_lab(Lab(directory), tmp_path_factory.mktemp("study"))
        vars(lab).update(pickle.loads(result_path.read_bytes()))
        return lab

    return get_finished_lab


def copy_lab(lab, directory):
    return Lab(shutil.copytree(lab.directory, directory / "copy"))
