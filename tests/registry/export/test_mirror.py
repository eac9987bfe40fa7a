"""`sealbook mirror`, in W&B's offline mode only."""

import importlib.util
import math
import select
import socket
import sys
from unittest import mock

import pytest

from registry.export.tracker_runs import build_tracker_runs
from registry.studies import lookup
from tests.conftest import skip_or_fail_in_ci
from tests.lab import Lab
from tests.registry import toy
from tests.registry.export import wandb_files
from tests.registry.inline import run_jobs_inline

BODY = """
    job.log({"runs_on_clock": job.params["group"], "rate": 0.5})
    for epoch, loss in enumerate([1.0, 0.25, float("nan"), None], start=1):
        job.log({"loss": loss, "training_seconds": 2.0 * epoch}, step=epoch)
    job.result("gain", {1: 1.0, 2: 3.0}, {"group": job.params["group"]})
    """


@pytest.fixture(scope="module")
def mirrored_runs(tmp_path_factory):
    """The offline runs by name. W&B's URLs point at a loopback listener, which must get no connection."""
    if not importlib.util.find_spec("wandb"):
        skip_or_fail_in_ci("wandb is not installed")
    lab = Lab(tmp_path_factory.mktemp("mirror"))
    with run_jobs_inline():
        lab.ok(
            "run", toy.write_one_stage(lab, BODY, "grid = { group = [1, 3] }\nparams = { hidden = [4, 2] }")
        )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        loopback_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        lab.env |= {
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": loopback_url,
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": loopback_url,
            **{f"WANDB_{kind}DIR": str(lab.directory) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
        }
        process = lab.spawn("mirror", "one", "--to", "wandb", "--project", "mine")
        output, _ = process.communicate()
        assert process.returncode == 0, output
        assert select.select([listener], [], [], 0)[0] == []
    assert "Mirrored 3 runs" in output
    run_logs = map(wandb_files.read_run_log, lab.directory.glob("wandb/offline-run-*/*.wandb"))
    return {run_log.run.display_name: run_log for run_log in run_logs}


def test_each_job_is_a_run_with_its_parameters(mirrored_runs):
    assert sorted(mirrored_runs) == ["results", "work group=1", "work group=3"]
    single_run = mirrored_runs["work group=1"]
    assert (single_run.run.project, single_run.run.run_group, single_run.run.job_type) == (
        "mine",
        "one v1",
        "work",
    )
    assert (
        single_run.config["group"],
        single_run.config["hidden"],
        single_run.config["sealbook"]["study"],
    ) == (
        1,
        [4, 2],
        "one",
    )
    assert single_run.summary["rate"] == 0.5


def test_curves_keep_their_values_with_epoch_and_seconds_as_axes(mirrored_runs):
    single_run = mirrored_runs["work group=1"]
    assert [(row["epoch"], row["training_seconds"]) for row in single_run.history] == [
        (1, 2),
        (2, 4),
        (3, 6),
        (4, 8),
    ]
    first, second, third, fourth = (row.get("loss") for row in single_run.history)
    assert (first, second, math.isnan(third), fourth) == (1, 0.25, True, None)
    assert single_run.axes["*"] == "epoch"
    assert "training_seconds" in single_run.axes


def test_a_shared_clock_is_labelled_as_the_groups(mirrored_runs):
    group_run = mirrored_runs["work group=3"]
    assert group_run.history[0] == {"epoch": 1, "loss": 1, "group_training_seconds": 2}
    assert "group_training_seconds" in group_run.axes


def test_results_carry_their_interval_and_standing(mirrored_runs):
    gain = mirrored_runs["results"].summary["gain group=3"]
    assert (gain["estimate"], gain["standing"]) == (2, "development")
    assert gain["high"] == pytest.approx(2 + 12.7062047)


def test_nothing_about_the_mirroring_machine_is_recorded(mirrored_runs):
    for run_log in mirrored_runs.values():
        assert not run_log.kinds & {"stats", "environment", "files", "output_raw"}
        assert not run_log.run.git.commit


def test_a_sealed_twin_mirrors_no_held_out_result_and_ids_repeat(any_lab, inline_jobs):
    toy.write_study(any_lab).ok("run", "toy.toml", "--open")
    any_lab.ok("run", "toy", "--as", "twin")
    with any_lab.open_registry() as registry, registry.db.read() as connection:
        opened, twin, again = (
            list(build_tracker_runs(registry, lookup.resolve_version(connection, name)))
            for name in ("toy", "twin", "twin")
        )
    assert opened[-1].summary.keys() - twin[-1].summary.keys() == {"gain", "accuracy arm=wide"}
    assert [run.id for run in twin] == [run.id for run in again]
    assert len({run.id for run in opened + twin}) == 10


def test_without_wandb_the_extra_is_named(populated_registry):
    with mock.patch.dict(sys.modules, {"wandb": None}):
        result = populated_registry.call("mirror", "toy", "--to", "wandb")
    assert (result.code, 'pip install ".[wandb]"' in result.err) == (2, True)


@pytest.fixture
def fake_wandb(monkeypatch):
    """A mock `wandb` that rejects the IDs in `deleted` with W&B's message, and records the others."""
    wandb = mock.MagicMock(Error=type("Error", (Exception,), {}), deleted=set(), accepted_ids=[])

    def init_run(*, id, **_):
        if id in wandb.deleted:
            raise wandb.Error(f"run {id} was previously created and deleted; try a new run id")
        wandb.accepted_ids.append(id)
        return mock.MagicMock()

    wandb.init = init_run
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb


def test_a_deleted_run_is_mirrored_under_its_next_id_each_time(populated_registry, fake_wandb):
    def run_mirror():
        fake_wandb.accepted_ids.clear()
        populated_registry.ok("mirror", "toy", "--to", "wandb")
        return list(fake_wandb.accepted_ids)

    first, *others = run_mirror()
    fake_wandb.deleted.add(first)
    assert run_mirror() == run_mirror() == [f"{first}-2", *others]
    fake_wandb.deleted.add(f"{first}-2")
    assert run_mirror() == [f"{first}-3", *others]


def test_a_timeout_is_not_repeated_and_says_what_to_do_about_deleted_runs(populated_registry, fake_wandb):
    fake_wandb.init = mock.Mock(side_effect=fake_wandb.Error("Run initialization has timed out"))
    result = populated_registry.call("mirror", "toy", "--to", "wandb")
    assert (result.code, fake_wandb.init.call_count) == (1, 1)
    assert "choose another --project" in " ".join(result.err.split())
