import json
import shutil
from importlib import metadata
from unittest import mock

import pytest

from tests.lab import Lab
from tests.registry import projects, toy
from tests.registry.maintenance.conftest import capture_recorded_state, run_study, write_study

DRIFTING_STAGE = """
shift = float(pathlib.Path("shift.txt").read_text())
for step in range(3):
    job.log({"loss": 1 + shift * step, "same": float("nan"), "epoch_seconds": time.time()}, step=step)
job.checkpoint("final", {"w": np.array([1, 2 + 2 * shift], "float32"), "b": np.zeros(2)})
job.scores("train", {"error": np.arange(60) == 0 if shift else np.zeros(60, bool)})
job.result("gain", {1: 3 * shift})
job.policy("best", {"cuts": [1, 4 * shift]})
job.file("note", str(shift).encode())
job.timing("pass", [time.time()])
job.engine(f"engine {shift}")
if shift:
    job.save("extra", {"x": [1]})
"""
SCRIPT = """
import subprocess, sys
import sealbook

job = sealbook.current_job()
if sys.argv[1] == "child":
    job.save("total", {"x": job.split("train")["x"].sum(axis=0), "pid": [__import__("os").getpid()]})
else:
    job.log({"resumed": job.resumed})
    job.snapshot()
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""
STUDY = """
import sealbook

study = sealbook.Study("py")

@study.stage(grid={"seed": [1, 2, 3]}, together=2)
def fit(jobs):
    for job in jobs:
        job.save("company", {"seeds": [job.params["seed"], *(own.params["seed"] for own in jobs)]})
"""


def run_reproduce(lab, job_id, *args, expected_code=0):
    result = lab.call("reproduce", job_id, *args, "--format", "json")
    assert result.code == expected_code, result.text
    return json.loads(result.out)


def capture_state_and_store(lab):
    return capture_recorded_state(lab), {
        path: path.read_bytes() for path in lab.store.rglob("*") if path.is_file()
    }


def test_a_job_reproduces_from_its_stored_source_and_nothing_is_recorded(opened_lab):
    before = capture_state_and_store(opened_lab)
    opened_lab.write("train.py", "raise SystemExit")
    assert "Identical: job 2 (p: train seed=2)" in opened_lab.ok("reproduce", 2, "--device", "cpu")
    assert capture_state_and_store(opened_lab) == before


@pytest.mark.usefixtures("inline_reruns")
def test_reproduce_reports_output_differences_and_environment_changes(any_lab):
    lab = any_lab
    lab.write("shift.txt", "0")
    with mock.patch("registry.job.packages.resolve_package_versions", return_value={"numpy": "0.1"}):
        run_study(lab, toy.write_one_stage(lab, DRIFTING_STAGE, "timed = true", data=True))
    before = capture_state_and_store(lab)
    lab.write("shift.txt", "0.25")
    rows = {(row["about"], row["kind"], row["name"]): row for row in run_reproduce(lab, 1, expected_code=1)}
    outputs = {
        key[1:]: (r["differing"], r["values"], r["largest"]) for key, r in rows.items() if key[0] == "output"
    }
    assert outputs == {
        ("metric", "loss"): (2, 3, 0.5),
        ("checkpoint", "final: w"): (1, 2, 0.5),
        ("score", "error train: values"): (1, 60, 1),
        ("score", "error train: mean"): (1, 1, pytest.approx(1 / 60)),
        ("result", "gain: by_seed"): (1, 1, 0.75),
        ("result", "gain: estimate"): (1, 1, 0.75),
        ("policy", "best: spec"): (1, 2, 1),
        ("file", "note: size"): (1, 1, 1),
        ("file", "note: bytes"): (1, 1, None),
        ("artifact", "extra"): (1, 1, None),
    }
    assert {name for about, _, name in rows if about == "timing"} == {"epoch_seconds", "pass: seconds"}
    changes = {key[1:]: row["now"] for key, row in rows.items() if key[0] == "environment"}
    assert changes.pop(("hardware", ""))  # the tests' own pool calls it "a test"
    assert changes == {
        ("engine", ""): "engine 0.25",
        ("package", "numpy"): metadata.version("numpy"),
        ("project file", "shift.txt"): "changed",
    }
    assert capture_state_and_store(lab) == before


@pytest.mark.usefixtures("inline_reruns")
def test_timings_alone_are_no_difference_and_a_failure_is_shown(lab):
    lab.write("shift.txt", "0")
    run_study(lab, toy.write_one_stage(lab, DRIFTING_STAGE, "timed = true", data=True))
    assert "Timings differ, as expected: epoch_seconds, pass: seconds." in lab.ok("reproduce", 1)
    (lab.directory / "shift.txt").unlink()
    result = lab.call("reproduce", 1)
    assert (result.code, "FileNotFoundError" in result.out, "gone" in result.out) == (1, True, True)


def test_a_scripts_child_reads_the_real_store_and_neither_writes_to_it(lab):
    lab.write("data.py", toy.FILES["data.py"]), lab.write("fit.py", SCRIPT)
    stage = '[[stage]]\nname = "fit"\nrun = "fit.py"\nargs = ["parent"]'
    lab.write("s.toml", f'name = "s"\ndata = {{ load = "data.py:load" }}\n{stage}')
    before = capture_state_and_store(run_study(lab, "s.toml"))
    assert [row["name"] for row in run_reproduce(lab, 1, expected_code=1) if row["about"] == "output"] == [
        "total: pid"
    ]
    assert capture_state_and_store(lab) == before
    lab.ok("debug", "s", "fit")
    assert capture_state_and_store(lab) == before


@pytest.mark.usefixtures("inline_reruns")
def test_files_that_the_job_writes_in_the_project_are_restored(lab):
    train = """
    import safetensors.numpy
    safetensors.numpy.save_file({"w": np.random.default_rng().random(3)}, "model.safetensors")
    print("trained", file=open("log.txt", "a"))
    """
    run_study(
        projects.write_project(lab, train, projects.READ_TEST + 'open("model.safetensors")'),
        "p.toml",
        "--open",
    )
    paths = [lab.directory / name for name in ("model.safetensors", "log.txt")]
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    lab.ok("reproduce", 1)
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before


@pytest.mark.usefixtures("inline_reruns")
def test_a_grouped_job_of_a_python_study_reruns_with_its_group_and_its_source_is_repaired(lab):
    run_study(lab, lab.write("py.py", STUDY))
    (source,) = (path for path in lab.store.glob("??/*") if path.read_bytes().startswith(b"# An excerpt"))
    source.unlink()
    lab.ok("repair")
    lab.write("py.py", "")
    result = lab.call("reproduce", 2)
    assert (result.code, "together with the 1 other of its group" in result.err) == (0, True), result.text


@pytest.mark.usefixtures("inline_reruns")
def test_a_moved_project_with_a_column_of_files_is_located(lab, tmp_path_factory):
    loader = (
        'import glob, sealbook\ndef load():\n return {"train": {"file": sealbook.Files(glob.glob("*.png"))}}'
    )
    body = 'import importlib\nimportlib.import_module("he" + "lper")\n'
    lab.write("files.py", loader), lab.write("a.png", "a picture"), lab.write("helper.py", "")
    toy.write_one_stage(lab, body + 'job.log({"size": len(open(job.split("train")["file"][0]).read())})')
    lab.edit("one.toml", "[[stage]]", 'data = { load = "files.py:load" }\n[[stage]]')
    run_study(lab, "one.toml")
    moved = Lab(shutil.move(lab.directory, tmp_path_factory.mktemp("moved")))
    assert [row["kind"] for row in run_reproduce(moved, 1)] == ["job", "hardware"]
    moved.write("a.png", "another")
    assert "no longer finds the same ones" in moved.call("reproduce", 1).err


def test_a_finished_held_out_job_is_no_new_opening_and_prints_nothing(opened_lab):
    before = capture_state_and_store(opened_lab)
    result = opened_lab.call("reproduce", 3)
    assert (result.code, "held-out mean" in result.text) == (0, False)
    assert capture_state_and_store(opened_lab) == before


def test_a_held_out_job_whose_module_has_changed_is_refused(opened_lab):
    opened_lab.write("margin.py", "MARGIN = 30\nopen('ran', 'w')\n")
    result = opened_lab.call("reproduce", 3)
    assert (result.code, "margin.py (changed)" in result.err, result.out) == (3, True, "")
    assert not (opened_lab.directory / "ran").exists()


@pytest.mark.usefixtures("inline_reruns")
def test_a_held_out_job_shows_neither_new_values_nor_anything_once_it_reads_a_new_file(lab):
    body = """
    test = job.split("test")
    value = 0.125 + float(os.environ.get("NUDGE", 0))
    if Path("override.txt").exists():
        value = float(Path("override.txt").read_text())
    """
    run_study(projects.write_project(lab, evaluate=body), "p.toml", "--open")
    lab.env["NUDGE"] = "0.5"
    outputs = [row for row in run_reproduce(lab, 2, expected_code=1) if row["about"] == "output"]
    assert {(row["largest"], row["recorded"], row["now"]) for row in outputs} == {(0.5, None, None)}
    lab.write("override.txt", "0.125")
    result = lab.call("reproduce", 2)
    assert (result.code, "override.txt (read for the first time)" in result.err, result.out) == (3, True, "")


def test_a_job_that_has_not_finished_is_refused(lab, inline_jobs):
    write_study(lab).write("margin.py", "raise ValueError")
    lab.ok("run", "p.toml")
    assert lab.call("reproduce", 3).code == 3  # it is not cleared
    assert lab.call("run", "p", "--open").code == 1
    assert lab.call("reproduce", 3).code == 3  # it has failed
    assert lab.call("run", toy.write_one_stage(lab, "raise ValueError")).code == 1
    for job_id in (4, 5, "x", 2**70):
        assert lab.call("reproduce", job_id).code == 2
