"""The projects in `examples/` run as they are, to a confirmatory claim and a clean audit."""

import json
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_core")]

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(lab, example):
    """Run and open `example`, and return its claim, which may have any verdict but no reasons or remarks."""
    ignore_outputs = shutil.ignore_patterns(".sealbook", "__pycache__", "lightning_logs")
    shutil.copytree(EXAMPLES / example, lab.directory / example, ignore=ignore_outputs)
    lab.ok("run", example, "--open")
    assert "Advice" not in lab.call("plan", example).text
    assert ": clean" in lab.ok("audit")
    (claim,) = lab.sql("SELECT * FROM claims")
    assert claim["verdict"] in ("supported", "opposite", "unresolved")
    assert (claim["standing"], claim["reasons"], claim["remarks"]) == ("confirmatory", None, None)
    return claim


def test_optuna_groups(lab):
    claim = run_example(lab, "optuna_groups")
    assert (claim["seeds"], claim["n_groups"]) == (3, 200)
    policies = lab.sql("SELECT job_id, spec FROM policies")
    assert len(policies) == 6
    for row in policies:
        trials = lab.column("SELECT params FROM trials WHERE job_id = :j", j=row["job_id"])
        assert len(trials) == 8
        assert json.loads(row["spec"]) in map(json.loads, trials)
    assert lab.column("SELECT name FROM files") == ["model.pickle"] * 6


def test_lightning_digits(lab):
    claim = run_example(lab, "lightning_digits")
    assert (claim["seeds"], claim["examples"]) == (3, 497)
    epochs = lab.column("SELECT count(*) FROM metrics WHERE name = 'validation_loss' GROUP BY job_id")
    assert epochs == [8] * 6


def test_prompts_notebook(lab):
    notebook = nbformat.read(EXAMPLES / "prompts_notebook" / "prompts.ipynb", as_version=4)
    # The rehearsal would double the time.
    notebook.cells = [cell for cell in notebook.cells if "rehearse=" not in cell.source]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": lab.directory}}).execute()
    html = "".join(output.get("data", {}).get("text/html", "") for output in notebook.cells[-1].outputs)
    assert "evaluate: " in html and "examples_help" in html
    assert ": clean" in lab.ok("audit")
    (claim,) = lab.sql("SELECT * FROM claims")
    assert (claim["standing"], claim["examples"]) == ("confirmatory", 80)
