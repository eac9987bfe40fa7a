"""Outputs that a job's child processes record are stored with the job."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.lab import wait_until
from tests.registry import projects, toy

RANK_SCRIPT = """
import multiprocessing, os, subprocess, sys
import sealbook

def rank(job, number):
    job = job or sealbook.current_job()
    {child}

def work(job):
    {parent}

def start(method, job, numbers=(0, 1)):
    for number in numbers:
        child = multiprocessing.get_context(method).Process(target=rank, args=(job, number))
        child.start()
        child.join()
        if child.exitcode:
            raise RuntimeError("a rank failed")

if __name__ == "__main__":
    rank(None, int(os.environ["RANK"]))
"""
RECORDING_BODY = """
job.log({"loss": number / 2, "bad": float("nan")}, step=number)
job.checkpoint(f"rank{number}", {"w": job.split("train")["x"]})
"""


def run_with_children(lab, parent, child=RECORDING_BODY, *options, settings=""):
    protocol = toy.write_one_stage(lab, "pass", settings, data=True)
    parts = {"parent": parent, "child": child}
    lab.write(
        "one.py", RANK_SCRIPT.format(**{k: textwrap.indent(v, "    ").strip() for k, v in parts.items()})
    )
    return lab.call("run", protocol, *options)


@pytest.mark.parametrize(
    "parent",
    [
        'start("fork", job)',
        'start("spawn", job)',
        'start("forkserver", None)',
        "with multiprocessing.Pool(2) as pool:\n    pool.starmap(rank, [(job, 0), (job, 1)])",
        pytest.param(
            'launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 0"\n'
            "subprocess.run([sys.executable, *launch.split(), __file__], check=True)",
            marks=pytest.mark.extended,
        ),
    ],
    ids=["fork", "spawn", "current_job", "pool", "torchrun"],
)
def test_the_rows_of_children_are_kept(lab, parent):
    result = run_with_children(lab, f'job.log({{"own": 1}})\n{parent}')
    assert result.code == 0, result.text
    metric_rows = lab.sql("SELECT name, step, value FROM metrics ORDER BY name, step")
    expected = [("bad", 0, None), ("bad", 1, None), ("loss", 0, 0), ("loss", 1, 0.5), ("own", None, 1)]
    assert [tuple(row.values()) for row in metric_rows] == expected
    assert sorted(lab.column("SELECT endpoint FROM checkpoints")) == ["rank0", "rank1"]
    lab.ok("audit")


def test_a_job_that_has_read_its_inputs_can_be_sent_to_a_child(lab):
    lab.write("first.py", 'def first(job):\n    job.policy("cut", 3)')
    settings = 'needs = ["first"]\n[[stage]]\nname = "first"\nrun = "first.py:first"'
    parent = 'job.input("first").policies["cut"]\nstart("spawn", job, [job.input("first")])'
    run_with_children(lab, parent, 'job.log({"cut": number.policies["cut"]})', settings=settings)
    assert lab.column("SELECT value FROM metrics") == [3]


@pytest.mark.usefixtures("inline_jobs")
def test_an_identical_row_from_every_rank_is_stored_once(lab):
    child = 'job.checkpoint("last", {"w": [1.0]})\njob.engine("ranks")'
    assert run_with_children(lab, 'start("fork", job)', child).code == 0
    assert lab.column("SELECT endpoint FROM checkpoints") == ["last"]
    assert lab.column("SELECT engine FROM jobs") == ["ranks"]


@pytest.mark.usefixtures("inline_jobs")
def test_ranks_that_disagree_fail_the_job(lab):
    result = run_with_children(lab, 'start("fork", job)', 'job.checkpoint("last", {"w": [number]})')
    assert (result.code, "already recorded the checkpoint" in result.err) == (2, True)
    assert lab.sql("SELECT * FROM checkpoints") == []


@pytest.mark.usefixtures("inline_jobs")
def test_a_child_can_mark_the_job_as_diverged(lab):
    run_with_children(lab, 'start("fork", job)', 'job.log({"loss": 9})\njob.diverged("too large")')
    assert lab.column("SELECT status FROM jobs") == ["diverged"]
    assert lab.column("SELECT value FROM metrics") == [9]


def test_a_child_cannot_read_a_sealed_split(lab):
    result = run_with_children(lab, 'start("spawn", None)', 'job.split("test")')
    assert (result.code, "is sealed" in result.text) == (1, True)


@pytest.mark.usefixtures("inline_jobs")
def test_a_childs_read_of_the_held_out_split_counts_for_the_job(lab):
    body = 'subprocess.run([sys.executable, "score.py"], check=True)'
    lab.write("score.py", 'import sealbook\nsealbook.current_job().split("test")')
    projects.write_project(lab, evaluate=body).ok("run", "p.toml", "--open")
    assert projects.get_audited_standing(lab) == ("confirmatory", None, None)


def test_a_childs_metrics_show_while_the_job_runs(lab):
    parent = """
start("fork", job, [7])
import sqlite3, time
while not sqlite3.connect(".sealbook/registry.db").execute("SELECT 1 FROM live_metric").fetchall():
    time.sleep(0.1)
"""
    assert run_with_children(lab, parent, 'job.log({"loss": number})', settings="timeout = 60").code == 0
    assert lab.column("SELECT value FROM metrics") == [7]


@pytest.mark.usefixtures("inline_jobs")
def test_a_child_that_outlives_its_job_gets_an_error(lab):
    child = """
while os.path.exists("running"):
    __import__("time").sleep(0.01)
try:
    job.log({"loss": 1})
except sealbook.RefusedError as error:
    print(error, file=open("error.txt", "w"), flush=True)
"""
    lab.write("running", "")
    error_file = lab.write("error.txt", "")
    parent = 'multiprocessing.get_context("fork").Process(target=rank, args=(job, 0)).start()'
    assert run_with_children(lab, parent, child).code == 0
    (lab.directory / "running").unlink()
    assert "outlived its job" in wait_until(error_file.read_text)


def test_current_job_outside_a_run_is_none_and_does_not_import_sqlalchemy():
    code = "import sealbook, sys; print(sealbook.current_job(), 'sqlalchemy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ, text=True) == "None False\n"
