"""Training that resumes from a snapshot matches the weights and metrics of an uninterrupted run exactly."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from runners.depth.engines import explicit
from runners.depth.engines.explicit import ExplicitEngine
from runners.depth.engines.graph import GraphEngine
from runners.depth.engines.reference import ReferenceEngine
from runners.depth.training import snapshots
from runners.depth.training.trainer import Trainer
from sealbook import Job
from tests.lab import Lab
from tests.registry.inline import run_jobs_inline
from tests.runners.depth.engines.cases import assert_same_bits, copy_run_state
from tests.runners.depth.training.cohorts import make_trainer


def make_fake_jobs(directory, runs, **params):
    jobs = {
        run: SimpleNamespace(workdir=directory / str(run), params=params, snapshot=list)
        for run in range(runs)
    }
    for job in jobs.values():
        job.workdir.mkdir()
    return jobs


def assert_resumes_exactly(factory, device, directory, runs=3, epochs=3, steps=3):
    uninterrupted, jobs = (
        make_trainer(factory, device, runs, epochs, steps=steps),
        make_fake_jobs(directory, runs),
    )
    uninterrupted.train_epoch()
    snapshots.SnapshotScheduler(jobs[0]).take_snapshots(uninterrupted, jobs)
    saved = list(map(snapshots.read_snapshot, jobs.values()))
    resumed = Trainer(
        uninterrupted.settings,
        uninterrupted.trials,
        uninterrupted.training,
        uninterrupted.validation,
        factory,
        saved,
    )
    while not uninterrupted.is_finished:
        expected, actual = (
            [(r.loss, r.validation) for r in t.train_epoch().values()] for t in (uninterrupted, resumed)
        )
        assert actual == expected
    for run in jobs:
        assert_same_bits(copy_run_state(resumed.engine, run), copy_run_state(uninterrupted.engine, run))
        assert resumed.selected[run].epoch == uninterrupted.selected[run].epoch


@pytest.mark.parametrize("factory", [ExplicitEngine, ReferenceEngine])
def test_an_engine_resumes_exactly(factory, tmp_path, monkeypatch):
    # Zero small momentum often and with a high threshold, so that doing it at another step changes the
    # result.
    monkeypatch.setattr(explicit, "SWEEP_EVERY", 2)
    monkeypatch.setattr(explicit, "NEGLIGIBLE", 1e-3)
    assert_resumes_exactly(factory, "cpu", tmp_path)


@pytest.mark.usefixtures("fake_gpu")
def test_the_graph_engine_resumes_exactly(tmp_path):
    assert_resumes_exactly(GraphEngine, "cuda", tmp_path)


def test_a_run_can_resume_with_another_engine_and_device_type():
    first = make_trainer(ExplicitEngine, "cpu", 1)
    first.train_epoch()
    saved = replace(first.create_snapshot(0), dropout={"cuda": None})
    second = Trainer(first.settings, first.trials, first.training, first.validation, ReferenceEngine, [saved])
    assert not second.train_epoch()[0].divergence and second.list_engines(0) == ["explicit", "reference"]


def test_snapshots_come_a_minute_apart_or_further_if_they_are_slow(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(snapshots, "time", SimpleNamespace(monotonic=lambda: clock.now))
    jobs = make_fake_jobs(tmp_path, 1)
    jobs[0].snapshot = lambda: setattr(clock, "now", clock.now + 10)
    scheduler, due = snapshots.SnapshotScheduler(jobs[0]), []
    for clock.now in (59, 60, 269, 270):
        due.append(scheduler.is_due)
        if scheduler.is_due:
            scheduler.take_snapshots(make_trainer(ExplicitEngine, "cpu", 1), jobs)
    assert due == [False, True, False, True]


STUDIES = {
    "layerdrop-digits": [
        'train.arm=["unit_dropout", "sd_decreasing", "plain"]',
        "train.rates={ unit_dropout = 0.05, sd_decreasing = 0.05, plain = 1e20 }",
        'tune.arm=["unit_dropout", "sd_decreasing", "plain"]',
        'rates.arm=["unit_dropout", "sd_decreasing", "plain"]',
        "tune.rate=[0.05]",
        "tune.epochs=1",
    ],
    "halfdrop-digits": ['train.arm=["subset0", "subset15"]', "train.telemetry_every=4"],
}


def read_stored_outputs(lab):
    """Return the stored rows, without the values of timing metrics and of `runs_on_clock`."""
    queries = [
        "SELECT job_id, name, step, value FROM metrics "
        "WHERE name NOT LIKE '%seconds' AND name != 'runs_on_clock'",
        "SELECT job_id, name, step FROM metrics",
        "SELECT job_id, endpoint, epoch, sha256 FROM checkpoints",
        "SELECT job_id, name, sha256 FROM artifacts",
        "SELECT job_id, status FROM jobs",
    ]
    return [sorted(lab.sql(query), key=repr) for query in queries]


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES)
def test_an_interrupted_built_in_study_stores_the_same_outputs(study, tmp_path, monkeypatch):
    settings = [*STUDIES[study], "train.seed=[1]", "train.epochs=10", "train.snapshot_seconds=0"]
    arguments = [
        "run",
        study,
        "--until",
        "train",
        "--retry",
        *(word for s in settings for word in ("--set", s)),
    ]
    uninterrupted, interrupted = Lab(tmp_path / "unbroken"), Lab(tmp_path / "broken")
    calls, snapshot = count(1), Job.snapshot

    def snapshot_or_fail(job):
        if next(calls) in (6, 13):  # the first comes between the snapshots of two jobs of a cohort
            raise RuntimeError("pre-empted")
        snapshot(job)

    with run_jobs_inline():
        uninterrupted.ok(*arguments)
        monkeypatch.setattr(Job, "snapshot", snapshot_or_fail)
        results = [interrupted.call(*arguments) for _ in range(3)]
    assert results[0].code == 1 and results[-1].code == 0
    assert "is restoring the snapshot" in results[1].text
    assert read_stored_outputs(interrupted) == read_stored_outputs(uninterrupted)
    interrupted.ok("audit")
