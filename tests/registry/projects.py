"""A project with two stages of a few lines each, for tests of what jobs read."""

import subprocess
import textwrap

from tests.registry import toy

PROTOCOL = """
name = "p"
primary = ["score"]
data = {{ load = "data.py:load", held_out = ["test"] }}

[[stage]]
name = "train"
run = "train.py:train"
{train}

[[stage]]
name = "evaluate"
run = "evaluate.py:evaluate"
needs = ["train"]
opens = ["test"]
{evaluate}
"""
HEADER = "import importlib, json, os, subprocess, sys\nfrom pathlib import Path\nimport numpy as np\n\n"
READ_TEST = 'test = job.split("test")\n'


def write_project(lab, train="pass", evaluate=READ_TEST, *, train_keys="", evaluate_keys=""):
    """Either body may set `value`, which `train` logs and `evaluate` reports as the result "score"."""
    lab.write("data.py", toy.FILES["data.py"])
    lab.write("p.toml", PROTOCOL.format(train=train_keys, evaluate=evaluate_keys))
    last_lines = {"train": 'job.log({"value": value})', "evaluate": 'job.result("score", {1: value})'}
    for name, body in {"train": train, "evaluate": evaluate}.items():
        lines = "\n".join(["value = 0", textwrap.dedent(body).strip(), last_lines[name]])
        lab.write(f"{name}.py", f"{HEADER}def {name}(job):\n{textwrap.indent(lines, '    ')}\n")
    return lab


def list_logged_values(lab, study="p"):
    return lab.column("SELECT value FROM metrics WHERE study = :s ORDER BY job_id", s=study)


def get_read_kinds(lab, stage="train"):
    rows = lab.sql("SELECT path, how FROM reads WHERE study = 'p' AND stage = :s", s=stage)
    return {row["path"]: row["how"] for row in rows}


def count_attempts(lab):
    return len(lab.sql("SELECT 1 FROM attempts"))


def get_audited_standing(lab, study="p"):
    """Run the audit, and return the standing, reasons and remarks of the only result of `study`."""
    lab.ok("audit")
    (row,) = lab.sql("SELECT standing, reasons, remarks FROM results WHERE study = :s", s=study)
    return tuple(row.values())


def run_git(lab, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *args], cwd=lab.directory, text=True).strip()


def commit_all(lab):
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "A study"]):
        run_git(lab, *command)
