"""Tests that run the manual's examples and check its references.

The README and the tutorial are run in a shell, block by block. The other pages' `sh` blocks are run in the
registry that the README creates. Their `console` blocks need a GPU, a server or a download, and are only
parsed.
"""

import contextlib
import inspect
import os
import re
import shlex
import shutil
import sysconfig
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import typer

from registry.cli.app import app
from registry.db.reporting.user_sql import fetch_user_query
from registry.model.study_state import TRANSITIONS, StudyAction
from registry.protocol import toml_files
from tests import api_reference, cli_reference, test_installation
from tests.lab import Lab
from tests.runners.halfdrop import test_study as halfdrop
from tests.shared import copy_lab
from tests.walkthrough import Shell, run_manual_page

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = [README, CHANGELOG, *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))
UNRUNNABLE_MODULES = ("runners.earlyexit", "dask_jobqueue")  # these need a model download or Slurm

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [body for language, body in matches if language in languages]


def parse_sealbook_commands(text):
    lines = (line.removeprefix("$ ") for line in text.replace(" && ", "\n").splitlines())
    return [
        shlex.split(re.sub(r" > [\w.]+( +#.*)?$", "", line), comments=True)[1:]
        for line in lines
        if line.startswith("sealbook ")
    ]


def read_sql_queries(page):
    return [body for body in read_code_blocks(page, "sql") if body.startswith(("SELECT", "WITH"))]


def create_shell(directory, **variables):
    """Return a shell in `directory` without the environment variables of the enclosing `make` and pytest."""
    assert not any((ancestor / ".sealbook").exists() for ancestor in directory.parents), (
        "the pages would use it"
    )
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))
    }
    # One worker with one thread needs a third less processor time than two.
    return Shell(directory, environment | {"OMP_NUM_THREADS": "1"} | variables)


def create_stub_checkout(lab):
    """Set up the directory of `lab` so that the real Makefile works there, with a stub pip and test suite.

    The stub pip installs nothing, since the programs link to the installed ones, and the suite is a single
    test. `.ci/run` covers both steps: it runs `make test` in a new clone, which installs first.
    """
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, lab.directory)
    lab.write(".venv/bin/pip", "#!/bin/sh\n").chmod(0o755)
    for name in ("activate", "python", "pytest", "sealbook"):
        (lab.directory / ".venv" / "bin" / name).symlink_to(SCRIPTS_DIRECTORY / name)
    lab.write("tests/test_one.py", "def test_one():\n    import sealbook\n")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A `Lab` in which the README's commands have been run."""
    lab = Lab(tmp_path_factory.mktemp("manual"))
    lab.env["OMP_NUM_THREADS"] = "1"
    create_stub_checkout(lab)
    lab.shell = create_shell(lab.directory, PYTEST_XDIST_AUTO_NUM_WORKERS="1")
    lab.not_run = run_manual_page(README.read_text(), lab.shell)
    return lab


def test_the_readme_runs_the_demo_and_the_tests(demo):
    assert "Audit of layerdrop-digits: clean" in demo.shell.stdout_by_command["make demo"]
    assert demo.column("SELECT study FROM openings") == ["layerdrop-digits"]
    assert "1 passed" in demo.shell.stdout_by_command["make test"]


def test_the_readme_install_command_has_a_separate_test_and_lists_every_extra(demo):
    assert demo.not_run == {"pip install ."}
    # That test builds the same wheel as pip and runs a study from it. This assertion fails if it is removed.
    assert (
        test_installation.test_the_wheel_holds_every_file_and_runs_a_study_and_the_app_away_from_the_checkout
    )
    documented_extras = re.findall(r"`(\w+)`", re.search(r"the extras(.*?)\.", README.read_text(), re.S)[1])
    declared_extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(documented_extras) == set(declared_extras) - {"dev"}


def test_the_tutorial_prints_what_it_shows(tmp_path):
    shell = create_shell(
        tmp_path, HOME=str(tmp_path), PATH=f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    )
    assert run_manual_page(TUTORIAL.read_text(), shell) == set()
    assert "forest_wins" in (shell.directory / "wine.html").read_text()
    assert "\\toprule" in (shell.directory / "claims.tex").read_text()
    assert "Try a larger forest" in Lab(shell.directory).ok("results", "wine", "--format", "markdown")


def test_the_demo_sweeps_every_mask_and_repeats_no_job(demo):
    assert len(demo.sql(read_sql_queries(ROOT / "docs" / "sql.md")[0])) == 5 * 16
    held_out_query = (
        "SELECT DISTINCT held_out FROM mask_outcomes JOIN jobs USING (study, job_id) WHERE split = 'test'"
    )
    assert demo.column(held_out_query) == [1]
    assert "Jobs: 0 run" in demo.ok("run", "layerdrop-digits", "--open")


@pytest.mark.parametrize("page", [p for p in PAGES if p not in (README, TUTORIAL)], ids=lambda p: p.name)
def test_commands_queries_and_python_run(demo, page, tmp_path_factory):
    if page.name == "halfdrop.md":  # its command resumes the shortened study, whose overrides are remembered
        demo = copy_lab(halfdrop.get_finished_study(tmp_path_factory), tmp_path_factory.mktemp("halfdrop"))
    for name, body in re.findall(r"this as `(.+?)`:\n\n```\w+\n(.*?)^```", page.read_text(), re.S | re.M):
        demo.write(name, body)
    for command in parse_sealbook_commands("".join(read_code_blocks(page, "sh"))):
        demo.ok(*command)
    for query in read_sql_queries(page):
        assert demo.sql(query), query
    for code in read_code_blocks(page, "python"):
        compiled = compile(code, page.name, "exec")
        if not any(module in code for module in UNRUNNABLE_MODULES):
            with mock.patch.dict(os.environ, demo.env), contextlib.chdir(demo.directory):
                exec(compiled, {})


@pytest.mark.extended
def test_halfdrop_digits_runs_at_its_declared_size(lab, one_core):
    assert "Audit of halfdrop-digits: clean" in lab.ok("run", "halfdrop-digits", "--open")


def test_the_torch_stage_trains(lab):
    lab.ok("new", "demo")
    lab.write("demo/train.py", read_code_blocks(ROOT / "docs" / "own-study.md", "python")[0])
    lab.ok("run", "demo", "--until", "train", "--set", "train.seed=1", "--max-jobs", 1)
    losses = lab.column("SELECT value FROM metrics WHERE arm = 'deep' ORDER BY step")
    assert losses[-1] < losses[0] / 2


@parametrize_pages
def test_every_command_and_protocol_parses(page):
    root = typer.main.get_command(app)
    for _, command in cli_reference.iter_commands(root):
        command.callback = lambda **_: None
    examples = re.findall(r"^Example: `(.*)`$", page.read_text(), re.M)
    for command in parse_sealbook_commands("\n".join([*read_code_blocks(page, "sh", "console"), *examples])):
        root.main(command, standalone_mode=False)
    for text in read_code_blocks(page, "toml"):
        tomllib.loads(text)


def test_the_views_are_as_listed_and_every_query_is_valid_on_both_databases(any_lab):
    documented_views = re.findall(r"^\| `(\w+)` \| (.*) \|$", (ROOT / "docs" / "sql.md").read_text(), re.M)
    with any_lab.open_registry() as registry:
        for view, columns in documented_views:
            actual_columns = fetch_user_query(registry.db, f"SELECT * FROM {view}").columns
            assert [
                c for c in actual_columns if c not in ("study", "version", "stage", "job_id")
            ] == columns.split(", ")
        for page in PAGES:
            for query in read_sql_queries(page):
                fetch_user_query(registry.db, query)
        for path in toml_files.find_built_in_protocols().values():
            for table in toml_files.read_protocol(path)["table"]:
                fetch_user_query(registry.db, table["sql"], study="any")
    assert len(documented_views) == 26


@parametrize_pages
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    linked_pages = set(re.findall(r"\]\(([^)#]*\.md)\)", README.read_text().partition("## The manual")[2]))
    assert linked_pages == {str(page.relative_to(ROOT)) for page in PAGES if page != README}


def test_the_command_reference_is_current():
    assert cli_reference.PAGE.read_text() == cli_reference.render_cli_reference(), "run `make reference`"


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.render_page(), "run `make reference`"


def test_the_api_reference_shows_no_private_module():
    assert re.findall(r"\bregistry\.\w+\.\w+", api_reference.PAGE.read_text()) == []


def test_every_public_name_has_a_docstring_that_describes_each_parameter():
    entries = list(api_reference.iter_entries())
    assert {"Job.log", "Job.workdir", "Study.claim", "sealbook.compare"} <= {entry.name for entry in entries}
    assert [entry.name for entry in entries if not entry.docstring] == []
    undocumented = {entry.name: api_reference.list_undocumented_parameters(entry) for entry in entries}
    assert {name: parameters for name, parameters in undocumented.items() if parameters} == {}


def test_a_parameter_outside_the_args_section_counts_as_undocumented():
    def scale_values(values, factor, offset, **options):
        """Multiply `values` by `factor`.

        Args:
            values: The numbers to scale. This continues
                factor: on a second line.
            **options: Ignored.

        Raises:
            offset: Not an argument in this section.
        """

    entry = api_reference.Entry("scale", 2, inspect.getdoc(scale_values), inspect.signature(scale_values))
    assert api_reference.list_undocumented_parameters(entry) == ["factor", "offset"]


def test_the_documented_study_state_transitions_match_the_code():
    page = (ROOT / "docs" / "concepts.md").read_text()
    assert f"| State | {' | '.join(StudyAction)} |" in page
    for state, steps in TRANSITIONS.items():
        assert (
            f"| {state} | {' | '.join(' or '.join(steps.get(step, '-')) for step in StudyAction)} |" in page
        )
