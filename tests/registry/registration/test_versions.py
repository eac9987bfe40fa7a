"""Which changes create a version, which jobs are reused or rerun, and which overrides persist."""

import shutil

import pytest

from tests.lab import Lab
from tests.registry import toy


def run_and_list_stages(lab, *args):
    """Call `sealbook run` with `args`, and return the stage of each job that it attempted."""
    (last_attempt_id,) = lab.column("SELECT coalesce(max(attempt_id), 0) FROM attempts")
    lab.ok("run", *args)
    return lab.column(
        "SELECT stage FROM attempts WHERE attempt_id > :n ORDER BY attempt_id", n=last_attempt_id
    )


def test_a_run_stops_at_the_freeze_and_a_second_one_repeats_nothing(study):
    assert "sealbook run toy --open" in study.ok("run", "toy.toml")
    assert study.sql("SELECT * FROM mask_outcomes") == []
    assert study.column("SELECT freeze_sha256 FROM policies") == study.column(
        "SELECT freeze_sha256 FROM studies"
    )
    assert run_and_list_stages(study, "toy", "--open") == ["evaluate", "summary"]
    events = study.sql("SELECT * FROM events")
    assert run_and_list_stages(study, "toy", "--open") == run_and_list_stages(study, "toy") == []
    assert study.sql("SELECT * FROM events") == events


def test_both_databases_give_the_same_findings(populated_registry, tmp_path):
    from tests.registry.conftest import populate_registry

    assert toy.read_deterministic_rows(populated_registry) == toy.read_deterministic_rows(
        populate_registry(Lab(tmp_path))
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "rerun_stages"),
    [
        ("choose.py", "max(", "min(", ["choose"]),
        ("summary.py", "a fraction", "a share", []),
        ("model.py", ">", ">=", ["train"] * 4 + ["choose"]),
        ("toy.toml", "seed = [1, 2]", "seed = [1, 2, 3]", ["train"] * 2 + ["choose"]),
        ("toy.toml", "timeout = 180", "timeout = 99", []),
        ("data.py", "slice(100, 160)", "slice(100, 150)", []),
        ("data.py", "slice(60, 100)", "slice(61, 100)", ["train"] * 4 + ["choose"]),
        ("data.py", "def load", "# tidied\ndef load", []),
    ],
)
def test_a_change_makes_a_version_and_reruns_only_what_it_touches(study, file, old, new, rerun_stages):
    study.ok("run", "toy.toml")
    study.edit(file, old, new)
    assert run_and_list_stages(study, "toy") == rerun_stages
    assert study.column("SELECT study FROM studies ORDER BY version") == ["toy@1", "toy"]
    assert study.column("SELECT count(*) FROM policies WHERE study = 'toy'") == [1]


def test_overrides_are_remembered_until_they_are_unset(study):
    study.ok("run", "toy.toml", "--set", "train.epochs=5", "--set", "train.arm=wide")
    assert (
        run_and_list_stages(study, "toy")
        == run_and_list_stages(study, "toy.toml")
        == run_and_list_stages(study, "toy", "--as", "copy")
        == []
    )
    assert study.column("SELECT DISTINCT params ->> 'arm' FROM jobs WHERE stage = 'train'") == ["wide"]
    assert run_and_list_stages(study, "toy", "--unset", "train.arm") == ["train", "train", "choose"]
    assert study.column("SELECT DISTINCT epoch FROM checkpoints") == [5]


def test_until_runs_a_stage_and_what_it_needs(study):
    study.ok("run", "toy.toml", "--until", "train", "--open")
    assert study.sql("SELECT frozen_at, opened_at FROM studies") == [{"frozen_at": None, "opened_at": None}]
    assert run_and_list_stages(study, "toy", "--until", "evaluate", "--open") == ["choose", "evaluate"]
    assert run_and_list_stages(study, "toy") == ["summary"]
    assert len(study.sql("SELECT * FROM openings")) == 1


def test_another_name_reuses_every_job_but_the_timed_ones(study):
    toy.write_study(study, certified=True).ok("run", "toy.toml", "--open")
    assert run_and_list_stages(study, "toy", "--as", "elsewhere", "--open") == ["measure", "certify"]


def test_a_host_without_the_files_runs_the_study_as_it_is_stored(study):
    project_directory = toy.write_study(Lab(study.directory / "home")).directory
    study.ok("run", project_directory / "toy.toml", "--until", "train")
    shutil.rmtree(project_directory)
    assert run_and_list_stages(study, "toy", "--open") == ["choose", "evaluate", "summary"]
    assert toy.get_standings(study)["gain"] == ("confirmatory", None)


def test_moving_the_data_is_no_change_and_editing_it_is(study):
    study.edit("data.py", "def load(draw=0):", "def load(path):\n    draw = int(open(path).read())")
    study.ok("run", "toy.toml", "--data", study.write("here.txt", "1"), "--open")
    (study.directory / "here.txt").unlink()
    assert "stored splits are used" in study.ok("run", "toy")
    assert run_and_list_stages(study, "toy", "--data", study.write("there.txt", "1").name) == []
    study.write("there.txt", "2")
    result = study.call("run", "toy")
    assert (result.code, 'split "test" changed' in result.err) == (3, True)


def test_plan_shows_the_work_and_the_changes_and_writes_nothing(study):
    assert [row["to_do"] for row in study.json("plan", "toy.toml")] == [4, 1, 1, 1]
    assert study.call("status").code == 2
    study.ok("run", "toy.toml", "--open")
    before = study.sql("SELECT * FROM events"), sorted(study.store.rglob("*"))
    study.edit("choose.py", "max(", "min(")
    assert [(row["done"], row["to_do"]) for row in study.json("plan", "toy")] == [
        (4, 0),
        (0, 1),
        (0, 1),
        (0, 1),
    ]
    output = study.ok("plan", "toy", "--set", "train.epochs=4")
    assert all(fragment in output for fragment in ("source choose.py changed", "epochs: 3 -> 4", "--amend"))
    assert (study.sql("SELECT * FROM events"), sorted(study.store.rglob("*"))) == before


@pytest.mark.parametrize(
    ("return_expression", "expected"),
    [
        ("[1, 2]", "must return {split: {column: array}}"),
        ('{"test": {"x": [1, 2], "y": [1]}}', "x has 2, y has 1"),
        ('{"test": {"x": []}}', "has no examples"),
        ('{"test": {"x": [object()]}}', 'column "x"'),
        ('open("missing.csv")', "missing.csv"),
    ],
)
def test_a_bad_loader_is_explained_and_nothing_is_written(lab, return_expression, expected):
    toy.write_study(lab).edit("data.py", "return splits", f"return {return_expression}")
    result = lab.call("run", "toy.toml")
    assert (result.code, expected in result.err) == (2, True), result.text
    assert not (lab.directory / ".sealbook").exists()
