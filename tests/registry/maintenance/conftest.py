import shutil

import pytest

from tests.lab import Lab
from tests.registry import projects
from tests.registry.inline import InlinePool, run_jobs_inline

TRAIN = """
cut = int(Path("cut.txt").read_text())
value = float(job.split("train")["x"].mean()) + cut
job.checkpoint("final", {"cut": np.array([cut + job.params["seed"]])})
job.file("note", b"Seed %d." % job.params["seed"])
"""
EVALUATE = """
test = job.split("test")
print("the held-out mean is", test["y"].mean())
margin = importlib.import_module("mar" + "gin").MARGIN
for run in job.inputs("train"):
    correct = (test["x"][:, 0] > run.weights("final")["cut"] + margin) == test["y"]
    job.scores("test", {"correct": correct}, seed=run.params["seed"])
value = correct.mean()
"""


def write_study(lab):
    """Write a study that stores files of every kind. Jobs 1 and 2 train, and job 3 is held out."""
    lab.write("cut.txt", "60")
    lab.write("margin.py", "MARGIN = 0\n")
    keys = 'grid = { seed = [1, 2] }\nfiles = ["cut.txt"]'
    return projects.write_project(lab, TRAIN, EVALUATE, train_keys=keys)


def run_study(lab, *args):
    with run_jobs_inline():
        lab.ok("run", *args)
    return lab


def capture_recorded_state(lab):
    """Return the ledger head and the results, which neither `repair` nor `reproduce` may change."""
    results = lab.sql("SELECT name, estimate, standing, reasons, remarks FROM results")
    return lab.json("audit")[0]["head"], results


def read_stored_files(lab):
    return {path.name: path.read_bytes() for path in lab.store.glob("??/[0-9a-f]*")}


def find_stored_path(lab, table, column="sha256", where="1 = 1"):
    with lab.client() as client:
        (digest,) = client.execute(
            f"SELECT {column} FROM {table} WHERE {where} ORDER BY event, seq"
        ).fetchone()
    return lab.store / digest[:2] / digest


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    path.write_bytes(content)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path_factory):
    """Other tests' remote stores leave copies of the same files in the session's cache."""
    monkeypatch.setenv("SEALBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def inline_reruns(monkeypatch):
    """`repair` and `reproduce` run jobs in this process. Their output is not relayed."""

    def run_inline(launcher, order, device_slot, attempt_directory, *_):
        return InlinePool(launcher._host_context.registry)._run_inline_worker(order, attempt_directory)

    monkeypatch.setattr("registry.maintenance.rerun.rerun_process._supervise_rerun", run_inline)


@pytest.fixture(scope="session")
def pristine_lab(tmp_path_factory):
    lab = run_study(write_study(Lab(tmp_path_factory.mktemp("opened") / "project")), "p.toml", "--open")
    shutil.copytree(lab.directory, lab.directory.with_name("copy"))
    return lab


@pytest.fixture
def opened_lab(pristine_lab):
    """The opened study, which a test may damage."""
    yield pristine_lab
    shutil.rmtree(pristine_lab.directory)
    shutil.copytree(pristine_lab.directory.with_name("copy"), pristine_lab.directory)
