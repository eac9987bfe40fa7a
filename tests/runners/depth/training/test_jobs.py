"""Tuning and training through the registry."""

import itertools
import json

import pytest

from tests.lab import Lab

SETTINGS = [
    'tune.arm=["residual"]',
    'rates.arm=["residual"]',
    'train.arm=["residual"]',
    "tune.rate=[1e20, 0.0001, 0.05]",
    "tune.epochs=2",
    "train.epochs=6",
    "train.seed=[1]",
]
RUN_ARGUMENTS = ["run", "layerdrop-digits", "--until", "train", *(w for s in SETTINGS for w in ("--set", s))]


@pytest.fixture(scope="module")
def trained_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("training"))
    lab.ok(*RUN_ARGUMENTS, "--max-jobs", 1)
    return lab


def read_metric_curve(lab, name):
    query = "SELECT step, value FROM metrics WHERE stage = 'train' AND name = :name ORDER BY step"
    return {row["step"]: row["value"] for row in lab.sql(query, name=name)}


def test_one_rate_diverges_alone_and_training_takes_the_best_of_the_rest(trained_lab):
    jobs = trained_lab.sql("SELECT params, status FROM jobs WHERE stage = 'tune'")
    statuses = {json.loads(job["params"])["rate"]: job["status"] for job in jobs}
    assert statuses == {1e20: "diverged", 0.0001: "done", 0.05: "done"}
    assert read_metric_curve(trained_lab, "rate") == {None: 0.05}


def test_metrics_and_checkpoints_follow_the_validation_schedule(trained_lab):
    assert read_metric_curve(trained_lab, "steps") == {epoch: 16 * epoch for epoch in range(1, 7)}
    elapsed = itertools.accumulate(read_metric_curve(trained_lab, "epoch_seconds").values())
    assert list(read_metric_curve(trained_lab, "training_seconds").values()) == pytest.approx(list(elapsed))
    ce = read_metric_curve(trained_lab, "validation_ce")
    assert list(ce) == [1, 5, 6]
    epochs = {row["endpoint"]: row["epoch"] for row in trained_lab.sql("SELECT * FROM checkpoints")}
    assert epochs == {"selected": min(ce, key=ce.get), "final": 6}


def test_explicit_rates_that_omit_an_arm_are_rejected(trained_lab):
    result = trained_lab.call(*RUN_ARGUMENTS, "--as", "given", "--set", "train.rates={ plain = 0.03 }")
    assert result.code == 2
    assert "no rate for residual" in " ".join(result.text.split())
