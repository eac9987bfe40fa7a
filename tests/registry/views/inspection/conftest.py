"""A small sweep in two versions, and a sealed twin of the second that has been rehearsed."""

import json

import pytest

from registry.studies import lookup
from tests.registry import toy
from tests.registry.inline import run_jobs_inline

PROTOCOL = """
name = "sweep"
question = "Is the higher cut better?"
primary = ["accuracy"]
data = { load = "data.py:load", held_out = ["test"] }

[[claim]]
name = "better"
score = "correct"
arm = "high"
versus = "low"
expect = "higher"

[[stage]]
name = "train"
run = "train.py:train"
grid = { arm = ["low", "high"], seed = [1, 2] }
params = { optim = { lr = 0.1, decay = 0 } }
files = ["conf.yaml"]

[[stage]]
name = "evaluate"
run = "evaluate.py:evaluate"
needs = ["train"]
opens = ["test"]
"""
TRAIN = """
    import tempfile
    from pathlib import Path

    import numpy as np

    def train(job):
        job.split("train")
        Path("conf.yaml").read_text(), Path("table.dat").read_bytes()
        arm, seed = job.params["arm"], job.params["seed"]
        cut = {"low": 40, "high": 90}[arm] + seed
        for step in range(3):
            job.log({"loss": job.params["optim"]["lr"] * (3 - step) + seed * 1e-7}, step=step)
        job.log({"odd": {41: np.nan, 42: np.inf, 91: -np.inf, 92: None}[cut]})
        job.checkpoint("final", {"cut": np.array(cut)}, epoch=3)
        job.save("cuts", {"cut": [cut]})
        job.policy("rule", {"cut": cut})
        with tempfile.TemporaryDirectory() as directory:
            for page in range(5):
                Path(directory, f"{page}.txt").write_text(f"page {page}\\n")
            job.file("pages", directory)
        job.file("summary.txt", f"A summary.\\ncut {cut}\\n".encode())
        job.file("weights.bin", bytes([0, cut]))
        job.result("cut", {seed: cut}, labels={"name": "threshold"})
    """
EVALUATE = """
    def evaluate(job):
        test, accuracy = job.split("test"), {}
        for run in job.inputs("train"):
            correct = (test["x"][:, 0] > run.weights("final")["cut"]) == test["y"]
            job.scores("test", {"correct": correct}, arm=run.params["arm"], seed=run.params["seed"])
            accuracy[run.params["seed"]] = correct.mean()
        job.result("accuracy", accuracy)
        job.log({f"seen_{len(correct)}": correct.mean()}, step=0)
        job.trial({"examples": len(correct)}, {"found": 1})
        job.file("report.txt", f"{len(correct)} examples".encode())
    """


class Sweep:
    """The harness and the open registry of the finished sweep."""

    def __init__(self, lab, registry):
        self.lab, self.registry = lab, registry

    def find_sweep_version(self, name):
        return self.registry.db.read_with_retry(lambda connection: lookup.resolve_version(connection, name))

    def find_sweep_job_id(self, study, stage, **point):
        rows = self.lab.sql("SELECT * FROM jobs WHERE study = :a AND stage = :b", a=study, b=stage)
        (job_id,) = (
            row["job_id"]
            for row in rows
            if not row["rehearsal"] and point.items() <= json.loads(row["params"]).items()
        )
        return job_id


@pytest.fixture(scope="session")
def sweep(new_lab, tmp_path_factory):
    lab = new_lab(tmp_path_factory.mktemp("sweep"))
    files = {
        "sweep.toml": PROTOCOL,
        "train.py": TRAIN,
        "evaluate.py": EVALUATE,
        "data.py": toy.FILES["data.py"],
    }
    for name, content in (files | {"conf.yaml": "depth: 1\nwidth: 8\n", "table.dat": "1"}).items():
        lab.write(name, content)
    with run_jobs_inline():
        lab.ok("run", "sweep.toml")
        lab.edit("sweep.toml", "lr = 0.1", "lr = 0.2")
        lab.edit("train.py", '"high": 90}[arm] + seed', '"high": 90}[arm] + seed  # [red]the cut[/]')
        lab.edit("conf.yaml", "depth: 1", "depth: 2")
        lab.write("table.dat", "2")
        lab.ok("run", "sweep.toml", "--open")
        lab.ok("run", "sweep.toml", "--as", "twin", "--rehearse", "test=validation")
    with lab.open_registry() as registry:
        yield Sweep(lab, registry)
