"""`sealbook.Study` and `sealbook.run`, from files and from notebooks."""

import runpy
import subprocess
import sys
import textwrap

import pytest

import sealbook
from tests.registry import projects, toy
from tests.registry.notebook import Notebook

pytestmark = pytest.mark.usefixtures("inline_jobs")

STUDY = """
import numpy as np
import sealbook

GAIN = 0.5
study = sealbook.Study("p", question="Why?", held_out=["test"])
study.claim("wins", score="mark", expect="higher")

@study.data(args={"n": 40})
def load(n):
    return {name: {"x": np.arange(n) + n * at} for at, name in enumerate(["validation", "test"])}

@study.stage(grid={"seed": range(2)}, params={"scale": 1})
def train(job):
    job.log({"value": GAIN * job.params["scale"]})

@study.stage(needs=[train], opens=("test",), grid={"seed": np.arange(2)})
def evaluate(job):
    job.scores("test", {"mark": job.split("test")["x"] % 7})
"""
MAIN = '\nif __name__ == "__main__":\n    outcome = study.run(open=True)\n'
AS_TOML = """
name = "p"
question = "Why?"
data = { load = "p.py:load", held_out = ["test"], args = { n = 40 } }
claim = [{ name = "wins", score = "mark", expect = "higher" }]
stage = [
    { name = "train", run = "p.py:train", grid = { seed = [0, 1] }, params = { scale = 1 } },
    { name = "evaluate", run = "p.py:evaluate", grid.seed = [0, 1], needs = ["train"], opens = ["test"] },
]
"""


@pytest.fixture
def project_lab(lab, monkeypatch):
    monkeypatch.chdir(lab.directory)
    lab.write("p.py", STUDY + MAIN)
    return lab


def test_the_command_and_the_file_itself_run_the_same_study(project_lab):
    project_lab.ok("run", "p.py")
    assert project_lab.sql("SELECT * FROM openings") == []
    outcome = runpy.run_path(str(project_lab.directory / "p.py"), run_name="__main__")["outcome"]
    assert (outcome.version, outcome.awaits_opening, projects.count_attempts(project_lab)) == (1, False, 4)
    assert [outcome.frozen] == project_lab.column("SELECT freeze_sha256 FROM studies")
    assert (outcome.claims["wins"]["verdict"], outcome.claims["wins"]["standing"]) == (
        "supported",
        "confirmatory",
    )
    assert "wins" in project_lab.ok("results", "p.py")
    project_lab.ok("report", "p.py")
    project_lab.ok("audit")


def test_a_python_study_and_its_toml_equivalent_have_the_same_protocol_hash(project_lab):
    project_lab.write("p.toml", AS_TOML)
    for file in ("p.py", "p.toml"):
        project_lab.ok("run", file, "--until", "train")
    first, second = project_lab.column("SELECT protocol_sha256 FROM studies")
    assert first == second


@pytest.mark.parametrize(
    ("old", "new", "rerun_count"), [("% 7", "% 5", 0), ("0.5", "0.25", 2), ("range(2)}", "range(3)}", 1)]
)
def test_an_edit_reruns_only_what_depends_on_it(project_lab, old, new, rerun_count):
    project_lab.ok("run", "p.py")
    project_lab.edit("p.py", old, new)
    project_lab.ok("run", "p")
    assert projects.count_attempts(project_lab) == 2 + rerun_count


def test_after_the_opening_only_an_edit_that_matters_needs_an_amendment(project_lab):
    project_lab.ok("run", "p.py", "--open")
    project_lab.write("p.py", f"{STUDY}\ndef plot(): ...\n")
    project_lab.ok("run", "p")
    project_lab.edit("p.py", "0.5", "0.25")
    with pytest.raises(sealbook.RefusedError, match="amend"):
        sealbook.run("p")


def test_run_takes_the_options_of_the_command(project_lab):
    outcome = sealbook.run(
        project_lab.directory / "p.py", set={"train.scale": 4}, rehearse={"test": "validation"}, as_name="q"
    )
    assert (outcome.study, outcome.claims["wins"]["standing"]) == ("q", "development")
    assert projects.list_logged_values(project_lab, "q") == [2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opne": True}, 'Did you mean "open"'),
        ({"open": "False"}, "True or False"),
        ({"max_jobs": 0}, "from 1"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(project_lab, options, message):
    with pytest.raises(sealbook.InputError, match=message):
        sealbook.run("p.py", **options)
    assert not (project_lab.directory / ".sealbook").exists()


def test_a_failed_job_raises_and_does_not_exit(project_lab):
    with pytest.raises(sealbook.SealbookError, match=r"(?s)1 of its jobs did not finish.*ZeroDivisionError"):
        sealbook.run(toy.write_one_stage(project_lab, "1 / 0"))


def test_a_traceback_shows_the_line_and_says_that_it_is_of_an_excerpt(project_lab):
    project_lab.edit("p.py", "GAIN *", "GAIN / 0 *")
    output = project_lab.call("run", "p.py").err
    assert 'p.py (excerpt)", line' in output and "GAIN / 0" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY + "study.run(open=True)", 'under `if __name__ == "__main__":`'),
        ('open("trained", "w")', "declares no sealbook.Study"),
        (STUDY + "other = sealbook.Study('q')", "has 2 studies"),
        (STUDY + "study.stage(train)", 'two stages called "train"'),
        (STUDY + "1 / 0", "could not be loaded"),
        (STUDY + "study.stage(lambda job: 1, name='a')", "no function at the top level"),
        (STUDY.replace("needs=", "need="), 'Did you mean "needs"?'),
        (STUDY.replace("@study.data", "dict"), "has no loader"),
    ],
    ids=["unguarded", "a script", "two", "twice", "raises", "lambda", "key", "no loader"],
)
def test_a_bad_file_is_explained_and_nothing_is_written(project_lab, text, message):
    project_lab.write("p.py", text)
    result = project_lab.call("run", "p.py")
    assert (result.code, message in result.err) == (2, True), result.text
    assert not any((project_lab.directory / name).exists() for name in (".sealbook", "trained"))


def test_stages_can_be_scripts_and_functions_of_other_files(project_lab):
    project_lab.write(
        "fit.py", 'import sealbook, sys\nsealbook.current_job().log({"value": int(sys.argv[1])})'
    )
    project_lab.write(
        "steps.py", 'def twice(job):\n    job.log({"value": 2 * job.input("fit").history("value")[0].value})'
    )
    body = 'study.stage(steps.twice, needs=study.script("fit.py", args=["3"]))'
    project_lab.write("p.py", f'import sealbook, steps\nstudy = sealbook.Study("p")\n{body}')
    project_lab.ok("run", "p.py")
    assert projects.list_logged_values(project_lab) == [3, 6]


@pytest.mark.slow
def test_a_class_of_the_file_can_be_pickled_to_a_spawned_child(project_lab):
    body = """
        import multiprocessing, sealbook
        study = sealbook.Study("p")

        class Rank:
            def __call__(self):
                sealbook.current_job().log({"value": 3})

        @study.stage
        def train(job):
            (child := multiprocessing.get_context("spawn").Process(target=Rank())).start()
            child.join()
        """
    project_lab.write("p.py", textwrap.dedent(body) + MAIN.replace("open=True", ""))
    subprocess.run([sys.executable, "p.py"], check=True)
    assert projects.list_logged_values(project_lab) == [3]


def test_a_notebook_runs_with_the_values_that_its_names_have_now(project_lab):
    notebook = Notebook().run(STUDY).run("GAIN = 2.0").run("study.run()")
    assert projects.list_logged_values(project_lab) == [2, 2]
    notebook.run("unrelated = np.zeros(3)").run(STUDY[STUDY.index("@study.stage(needs") :]).run("study.run()")
    assert (projects.count_attempts(project_lab), project_lab.column("SELECT version FROM studies")) == (
        2,
        [1],
    )
    assert "runs as it is stored" in project_lab.ok("run", "p", "--open")
    assert project_lab.column("SELECT standing FROM claims") == ["confirmatory"]


def test_a_stage_captures_the_notebooks_helpers_classes_and_imports(project_lab):
    cells = """
        import sealbook, xml.dom.minidom
        from dataclasses import dataclass
        from math import sqrt as root
        from pathlib import Path

        @dataclass
        class Settings:
            size: int = 16

        def helper():
            return root(Settings().size) + len(xml.dom.minidom.parseString("<ab/>").firstChild.tagName)

        TABLE = {"helper": helper, "rest": (Path("a/b"), {1, 2}, float("inf"), None)}
        study = sealbook.Study("p")

        @study.stage
        def train(job):
            job.log({"value": TABLE["helper"]() + len(TABLE["rest"][0].parts)})
        """
    Notebook().run(cells).run("study.run()")
    assert projects.list_logged_values(project_lab) == [8]


@pytest.mark.parametrize(
    ("value", "kind"), [("np.ones(3)", "ndarray"), ("[0] * 99_999", "list"), ("lambda: 1", "function")]
)
def test_notebook_state_that_cannot_be_captured_is_refused_by_name(project_lab, value, kind):
    with pytest.raises(sealbook.InputError, match=rf'"train" uses the notebook\'s "GAIN" \({kind}\)'):
        Notebook().run(STUDY).run(f"GAIN = {value}").run("study.run()")
    assert not (project_lab.directory / ".sealbook").exists()


@pytest.mark.parametrize(
    ("cells", "value"),
    [
        (["class Config:\n    lr = 1", "Config.lr = 2"], "Config.lr"),
        (["K = 2\ndef rate(k=K): return k", "K = 3"], "rate()"),
        (["H = 2\nclass Net:\n    h = H", "H = 3"], "Net.h"),
        (
            ["import dataclasses\n@dataclasses.dataclass\nclass C:\n    lr: int = 1", "c = C()", "c.lr = 2"],
            "c.lr",
        ),
        (["two = np.float32(2)"], "two"),
    ],
)
def test_a_job_sees_what_the_notebook_holds(project_lab, cells, value):
    notebook = Notebook().run(STUDY.replace("GAIN *", f"{value} *"))
    for cell in cells:
        notebook.run(cell)
    notebook.run("study.run()")
    assert projects.list_logged_values(project_lab) == [2, 2]


def test_a_stage_that_depends_on_the_command_line_is_refused_when_there_is_one(project_lab, monkeypatch):
    project_lab.edit("p.py", "GAIN = 0.5", "import sys\nGAIN = len(sys.argv)")
    monkeypatch.setattr(sys, "argv", ["p.py", "--gain=2"])
    with pytest.raises(sealbook.InputError, match="depends on the command line"):
        runpy.run_path("p.py", run_name="__main__")
