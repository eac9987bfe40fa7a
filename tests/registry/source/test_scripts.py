"""Scripts as stages."""

import json
import os
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.execution.worker import job_process
from registry.execution.worker.stage_runner import Assignment
from registry.model import script
from registry.model.order import DeviceSlot
from tests.registry import projects, toy

ARGPARSE_SCRIPT = """
import argparse
import sealbook

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=7)
    parser.add_argument("--amp", action="store_true")
    options = parser.parse_args()
    if job := sealbook.current_job():
        job.log({"value": options.lr + 100 * options.amp})

if __name__ == "__main__":
    main()
"""
CLICK_SCRIPT = """
import click, sealbook

@click.command()
@click.option("--lr", type=float)
def main(lr):
    sealbook.current_job().log({"value": lr})

main()
"""
HYDRA_SCRIPT = """
import hydra, sealbook

@hydra.main(config_path="conf", config_name="train", version_base=None)
def main(config):
    sealbook.current_job().log({"value": config.lr * config.scale})

main()
"""


def write_script_study(lab, source, keys="grid.lr = [1, 2]", file="train.py"):
    lab.write("data.py", toy.FILES["data.py"])
    lab.write(file, source)
    data = 'data = { load = "data.py:load", held_out = ["test"] }'
    lab.write("p.toml", f'name = "p"\n{data}\n[[stage]]\nname = "train"\nrun = "{file}"\n{keys}')
    return lab


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    ("source", "keys", "expected"),
    [
        (ARGPARSE_SCRIPT, "grid.lr = [1, 2]", [1, 2]),
        (ARGPARSE_SCRIPT, 'grid.rate = [1]\nargs = ["--lr", "{rate}"]', [1]),
        (ARGPARSE_SCRIPT, "params.unused = 1\nargs = []", [7]),
        (ARGPARSE_SCRIPT, 'grid.flags = [[], ["--amp"]]\nargs = ["{flags}"]', [7, 107]),
        (CLICK_SCRIPT, "grid.lr = [1, 2]", [1, 2]),
    ],
    ids=["default", "template", "none", "flags", "click"],
)
def test_parameters_become_arguments(lab, source, keys, expected):
    write_script_study(lab, source, keys).ok("run", "p.toml")
    assert projects.list_logged_values(lab) == expected


def test_the_script_still_runs_outside_a_job(lab):
    assert (
        subprocess.run(
            [sys.executable, "train.py"], cwd=write_script_study(lab, ARGPARSE_SCRIPT).directory
        ).returncode
        == 0
    )


@pytest.mark.slow
def test_a_hydra_script_runs_and_its_config_is_tracked(lab):
    lab.write("conf/train.yaml", "lr: 0\nscale: 10")
    write_script_study(lab, HYDRA_SCRIPT, 'grid.lr = [1, 2]\nargs = ["lr={lr}"]').ok("run", "p.toml")
    assert "2 already done" in lab.ok("run", "p")
    lab.write("conf/train.yaml", "lr: 0\nscale: 20")
    assert "file conf/train.yaml changed" in lab.ok("run", "p")
    assert projects.list_logged_values(lab) == [20, 40]


@pytest.mark.usefixtures("inline_jobs")
def test_other_arguments_make_another_job(lab):
    write_script_study(lab, ARGPARSE_SCRIPT, 'args = ["--lr=1"]').ok("run", "p.toml")
    lab.edit("p.toml", "lr=1", "lr=2")
    lab.ok("run", "p")
    assert (projects.count_attempts(lab), projects.list_logged_values(lab)) == (2, [2])


@pytest.mark.slow
def test_a_script_in_a_subdirectory_imports_sibling_modules_and_spawns_workers(lab):
    source = """
        import importlib, multiprocessing, sealbook

        def work():
            sealbook.current_job().log({"value": importlib.import_module("si" + "zes").SIZE})

        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=work)).start()
            child.join()
        """
    lab.write("scripts/sizes.py", "SIZE = 5")
    write_script_study(lab, source, "", "scripts/train-model.py").ok("run", "p.toml")
    assert projects.list_logged_values(lab) == [5]


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    ("last_statement", "message"),
    [
        ("raise SystemExit(3)", "the script train.py exited with code 3"),
        ('raise SystemExit("no data")', "the script train.py exited: no data"),
        ("__import__('argparse').ArgumentParser().parse_args()", "Its arguments were: --lr=1"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_script_that_fails_commits_nothing(lab, last_statement, message):
    source = f'import sealbook\nsealbook.current_job().log({{"value": 1}})\n{last_statement}'
    result = write_script_study(lab, source, "params.lr = 1").call("run", "p.toml")
    assert (result.code, message in result.err, projects.list_logged_values(lab)) == (1, True, [])


@pytest.mark.usefixtures("inline_jobs")
def test_after_the_opening_an_exit_shows_nothing_and_a_caught_assertion_is_still_a_look(lab):
    source = """
        import os, sealbook
        job = sealbook.current_job()
        job.split("test")
        try:
            assert os.path.exists("mended")
        except AssertionError:
            raise SystemExit(f"accuracy {6 * 7}")
        job.result("score", {1: 1})
        """
    assert (
        "accuracy 42"
        not in write_script_study(lab, source, 'opens = ["test"]').call("run", "p.toml", "--open").text
    )
    lab.write("mended", "")
    lab.ok("run", "p", "--retry")
    assert "failed a check" in projects.get_audited_standing(lab)[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grid", 'args = ["{rl}", "{lrr}"]\ngrid', '"args" has {rl}, which is not a parameter'),
        ("grid", "together = 2\ngrid", 'cannot have "together"'),
        ('train.py"', 'train.py:main"\nargs = []', '"args" is for a script'),
        ("train.py", "trian.py", 'Did you mean "train.py"?'),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(lab, old, new, message):
    write_script_study(lab, ARGPARSE_SCRIPT).edit("p.toml", old, new)
    result = lab.call("run", "p.toml")
    assert (result.code, message in result.err, (lab.directory / ".sealbook").exists()) == (2, True, False)


def test_values_are_written_as_json_and_hydra_interpolations_are_unchanged():
    params = {"on": True, "sizes": [1, 2], "name": "{on} é", "none": None}
    assert script.build_script_arguments(None, params) == [
        "--on=true",
        "--sizes=[1,2]",
        "--name={on} é",
        "--none=null",
    ]
    assert script.build_script_arguments(["a=${on}/{name}", "{sizes}"], params) == [
        "a=${on}/{on} é",
        "1",
        "2",
    ]


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_a_number_survives_as_an_argument(value):
    assert json.loads(*shlex.split(*script.build_script_arguments(["{x}"], {"x": value}))) == value


@pytest.mark.parametrize(
    ("function", "expected"), [("a.py:__main__", ("GPU-b", "cuda:0")), ("a.py:f", ("", "cuda:1"))]
)
def test_a_script_sees_only_its_assigned_gpu(monkeypatch, function, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    device_slot, source = DeviceSlot("cuda:1", "a card", 1, "GPU-b"), SimpleNamespace(function=function)
    assignment = job_process._restrict_visible_gpus(
        Assignment(None, device_slot, {}, None, source, frozenset())
    )
    assert (os.environ["CUDA_VISIBLE_DEVICES"], assignment.device_slot.device) == expected


@pytest.mark.parametrize("source", ["from registry import MODELS", "import registry\nregistry.MODELS"])
def test_a_user_module_named_registry_is_reported_as_a_name_conflict(lab, source):
    lab.write("registry.py", "MODELS = {}")
    result = write_script_study(lab, source).call("plan", "p.toml")
    assert (result.code, 'takes "MODELS" from your registry.py' in result.err) == (2, True)
    assert write_script_study(lab, "from registry import Job").call("plan", "p.toml").code == 0


def test_a_dot_names_the_study_in_the_working_directory(lab):
    assert "p v1" in write_script_study(lab, ARGPARSE_SCRIPT).ok("plan", ".")
