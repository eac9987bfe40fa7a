from dataclasses import replace
from types import SimpleNamespace

import pytest

from registry import progress
from registry.db.seal.recovered_openings import get_opening_records
from registry.seal.rollback_recovery import recover_openings
from registry.store.opening_markers import OpeningMarkers
from tests.registry import projects, toy, two_risks
from tests.registry.inline import run_jobs_inline
from tests.registry.views import sweep
from tests.shared import shared_study


@pytest.fixture
def study(any_lab, inline_jobs):
    """The toy study, not yet run, on each database."""
    return toy.write_study(any_lab)


def populate_registry(lab):
    """Run the toy study with its certificate, a budget, a rehearsal and the opening."""
    toy.write_study(lab, certified=True)
    lab.ok("budget", "set", "cloud", "--cap", "30", "--hourly", "2")
    lab.ok("budget", "meter", "cloud", "1.5")
    with run_jobs_inline():
        lab.ok("run", "toy.toml", "--budget", "cloud", "--rehearse", "test=validation")
        lab.ok("run", "toy", "--open")
    return lab


@pytest.fixture
def active_tasks():
    """The progress tasks that have started and not ended."""
    tasks = []
    with progress.attach_listener(SimpleNamespace(on_task_start=tasks.append, on_task_end=tasks.remove)):
        yield tasks


def populate_every_table(lab):
    """Write a row to every table: run five studies, recover an unrecorded opening, then run the toy study.

    The study "p", on other examples than the toy's, uses files, has a claim, fails and is looked at. It opens
    again as "again", which gets a note. "crash" fails after logging a metric, "spent" has its weights
    deleted, and "risks" certifies two risks.
    """
    lab.write("cut.txt", "1")
    body = projects.READ_TEST + 'open("cut.txt"), open("mended"), open("log.txt", "w")'
    body += '\njob.scores("test", {"y": test["y"]})'
    body += '\njob.trial({"cut": 1}, {"loss": 0.5})\njob.file("note", b"A note.")'
    claim = '[[claim]]\nname = "high_score"\nscore = "y"\nexpect = "higher"'
    projects.write_project(lab, evaluate=body, evaluate_keys=f'files = ["cut.txt"]\n{claim}')
    other_examples = ["p.toml", "--set", "data.draw=1", "--open"]
    with run_jobs_inline():
        assert lab.call("run", *other_examples).code == 1
        lab.ok("logs", 2, "--reveal")
        lab.write("mended", "")
        lab.ok("run", *other_examples, "--retry", "--as", "again")
        lab.ok("note", "again", "The second try.")
        crash = toy.write_one_stage(lab, 'job.log({"loss": 0.5}, step=1)\nraise ValueError', name="crash")
        assert lab.call("run", crash).code == 1
        lab.ok("run", toy.write_one_stage(lab, 'job.checkpoint("last", {"w": np.arange(3)})', name="spent"))
        lab.ok("gc", "--weights", "spent")
        lab.ok("run", two_risks.write_risk_study(lab))
    with lab.open_registry() as registry:
        (first, *_), *_ = registry.db.read_with_retry(get_opening_records).values()
        # It is dated after the real openings, whose standing it would otherwise lower.
        unrecorded = replace(
            first, event_sha256="f" * 64, study="forgotten", opened_at="2999-01-01T00:00:00Z"
        )
        OpeningMarkers(registry.store.volume, registry.id).write(unrecorded.event_sha256, [vars(unrecorded)])
        assert recover_openings(registry)
    return populate_registry(lab)


@shared_study
def get_populated_lab(lab):
    populate_registry(lab)


@pytest.fixture(scope="session")
def populated_registry(new_lab, tmp_path_factory):
    """A lab with the finished toy study, on each database. Tests must not change it."""
    return get_populated_lab(tmp_path_factory, new_lab)


@shared_study
def run_shared_sweep(lab):
    sweep.run_sweep(lab)


@pytest.fixture(scope="session")
def any_sweep(new_lab, tmp_path_factory):
    """The finished sweep on each database backend. Tests must not modify it."""
    return run_shared_sweep(tmp_path_factory, new_lab)


@pytest.fixture(scope="session")
def sqlite_sweep(tmp_path_factory):
    """The finished sweep on SQLite only. Tests must not modify it."""
    return run_shared_sweep(tmp_path_factory)
