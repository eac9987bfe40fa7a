"""`sealbook debug`."""

import os
import subprocess
import sys

import pytest

from tests.registry import projects, toy

pytestmark = pytest.mark.usefixtures("inline_jobs")

PRINT_INPUTS = (
    'print("got", job.input("train").load("kept")["x"][0], len(job.split("test")["x"]), os.getpid())'
)
SAVE_ARTIFACT = 'job.save("kept", {"x": [7]})'


def snapshot_registry(lab):
    return lab.sql("SELECT * FROM events"), sorted(lab.store.rglob("*"))


def test_it_runs_edited_code_in_this_process_on_the_real_inputs_and_keeps_nothing(any_lab):
    lab = projects.write_project(any_lab, SAVE_ARTIFACT)
    lab.ok("run", "p.toml")
    before = snapshot_registry(lab)
    projects.write_project(
        lab,
        SAVE_ARTIFACT,
        f'{PRINT_INPUTS}\njob.scores("test", {{"a": np.ones(40)}})\njob.file("b", b"new")\njob.snapshot()',
    )
    output = lab.call("debug", "p", "evaluate", "--rehearse", "test=validation").text
    assert f"got 7 40 {os.getpid()}" in output and "Nothing was kept" in output
    assert snapshot_registry(lab) == before


def test_a_study_that_has_never_run_can_be_debugged_and_leaves_no_registry(lab):
    projects.write_project(lab, 'print("rows", len(job.split("validation")["x"]))')
    assert "rows 40" in lab.ok("debug", "p.toml", "train")
    assert not (lab.directory / ".sealbook").exists()


@pytest.mark.parametrize("options", [[], ["--open"]], ids=["sealed", "opened"])
def test_it_never_sees_held_out_data(lab, options):
    projects.write_project(lab).ok("run", "p.toml", *options)
    result = lab.call("debug", "p", "evaluate")
    assert (result.code, "--rehearse test=OTHER" in result.err) == (3, True)
    result = projects.write_project(lab, projects.READ_TEST).call("debug", "p", "train")
    assert (result.code, "is sealed" in result.err) == (3, True)


def test_it_takes_the_job_that_failed_unless_another_is_set(lab):
    protocol = toy.write_one_stage(lab, '1 / (job.params["seed"] - 2)', "grid.seed = [1, 2, 3]")
    lab.call("run", protocol)
    result = lab.call("debug", "one", "work")
    assert (result.code, "work seed=2" in result.err, "ZeroDivisionError" in result.err) == (1, True, True)
    assert "work seed=3" in lab.call("debug", "one", "work", "--set", "work.seed=3").err
    assert "Set:" not in lab.ok("plan", "one")


@pytest.mark.parametrize(
    ("stage", "message"), [("trian", 'Did you mean "train"?'), ("evaluate", "--until train")]
)
def test_an_unknown_stage_or_a_missing_input_is_reported(lab, stage, message):
    result = projects.write_project(lab).call("debug", "p.toml", stage, "--rehearse", "test=validation")
    assert (result.code, message in result.err) == (2, True)


@pytest.mark.slow
def test_a_breakpoint_stops_in_the_stage(lab):
    projects.write_project(lab, "value = 6 * 7\nbreakpoint()")
    command = [sys.executable, "-m", "registry", "debug", "p.toml", "train"]
    process = subprocess.run(command, cwd=lab.directory, input="p value\nc\n", capture_output=True, text=True)
    assert (process.returncode, "(Pdb) 42" in process.stdout) == (0, True), process.stderr
