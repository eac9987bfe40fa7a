"""No state leaks from one job to the next, and a stage behaves as it would under plain Python."""

import json

import psutil
import pytest

from tests.registry import toy

pytestmark = pytest.mark.usefixtures("one_core")

GRID = "grid.seed = [1, 2, 3]"


def list_metric_values(lab, name):
    return lab.column("SELECT value FROM metrics WHERE name = :name ORDER BY job_id", name=name)


def test_no_state_passes_between_jobs(lab):
    lab.write("shared.py", "SETTINGS = {}\n")
    (lab.directory / "below").mkdir()
    body = """
        import shared, sys
        traces = [shared.SETTINGS, os.environ.get("LEFT"), hasattr(np, "left"), "left" in sys.path]
        job.log({"traces": sum(map(bool, traces)), "moved": not os.path.exists("shared.py")})
        shared.SETTINGS["left"] = os.environ["LEFT"] = np.left = "yes"
        sys.path.append("left")
        os.chdir("below")
        """
    lab.ok("run", toy.write_one_stage(lab, body, GRID), "--max-jobs", 1)
    assert list_metric_values(lab, "traces") == list_metric_values(lab, "moved") == [0, 0, 0]


def test_a_seed_set_at_import_applies_to_each_job_and_unseeded_jobs_differ(lab):
    source = """
        import random
        import numpy as np
        import torch

        def seed(n):
            random.seed(n), np.random.seed(n), torch.manual_seed(n)

        AT_IMPORT

        def draw(job):
            job.log({"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(1)})
            seed(1)
        """
    protocol = 'name = "draw"\n'
    for stage, at_import in {"seeded": "seed(0)", "unseeded": ""}.items():
        lab.write(f"{stage}.py", source.replace("AT_IMPORT", at_import))
        protocol += f'[[stage]]\nname = "{stage}"\nrun = "{stage}.py:draw"\n{GRID}\n'
    lab.ok("run", lab.write("draw.toml", protocol), "--max-jobs", 1)
    distinct_counts = lab.column(
        "SELECT count(DISTINCT value) FROM metrics GROUP BY stage, name ORDER BY stage"
    )
    assert distinct_counts == [1, 1, 1, 3, 3, 3]


def test_a_library_is_not_preloaded_before_code_that_sets_an_environment_variable(lab):
    lab.write(
        "late.py",
        """
        import os, sys
        os.environ["WAS_LOADED"] = str(int("scipy" in sys.modules))
        import scipy

        def late(job):
            job.log({"was_loaded": int(os.environ["WAS_LOADED"])})
        """,
    )
    lab.write("late.toml", f'name = "late"\n[[stage]]\nname = "late"\nrun = "late.py:late"\n{GRID}')
    lab.ok("run", "late.toml", "--max-jobs", 1)
    assert list_metric_values(lab, "was_loaded") == [0, 0, 0]


def test_a_job_ends_as_python_would_and_leaves_no_process(lab):
    body = """
        import atexit, subprocess
        np.left_open = open("unclosed.txt", "w")
        np.left_open.write("flushed")
        atexit.register(pathlib.Path("at_exit").touch)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        job.log({"child": child.pid})
        """
    lab.ok("run", toy.write_one_stage(lab, body))
    assert (lab.directory / "unclosed.txt").read_text() == "flushed" and (lab.directory / "at_exit").exists()
    assert not psutil.pid_exists(int(list_metric_values(lab, "child")[0]))


def test_each_attempt_records_the_packages_that_it_imported_and_no_others(lab):
    lab.ok("run", toy.write_one_stage(lab, 'if job.params["seed"] == 2: import scipy', GRID), "--max-jobs", 1)
    package_versions = [
        json.loads(text) for text in lab.column("SELECT packages FROM attempts ORDER BY job_id")
    ]
    assert ["scipy" in packages for packages in package_versions] == [False, True, False]


def test_the_jobs_of_a_run_share_a_directory_that_the_next_run_does_not_see(lab):
    body = """
        shared = pathlib.Path(os.environ["SEALBOOK_RUN_FOLDER"], "note")
        job.log({"found": shared.exists()})
        shared.touch()
        """
    for name in ("one", "two"):
        lab.ok("run", toy.write_one_stage(lab, body, GRID, name=name), "--max-jobs", 1)
    assert list_metric_values(lab, "found") == [0, 1, 1] * 2
