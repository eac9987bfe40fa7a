"""`sealbook examples`."""

import csv

import pyarrow.parquet
import pytest

from registry.export import examples
from tests.registry import toy

OUTCOMES_BODY = """
    job.split("train"), job.split("validation")
    shared = {"labels": [0, 1, 1], "reference": registry.Reference("@full", [0, 0, 1]), "arm": "=1+1"}
    scores = {"cost": [0, 0.5, 1], "ce": [9, 0.25, 0.125]}
    job.policy_outcome('a "b",\\nc', "train", predictions=[-1, 1, 1], **scores, **shared)
    job.mask_outcomes("validation", masks=[15, 3], labels=[0, 1], predictions=[[0, 1], [1, 1]])
    """


@pytest.fixture
def outcomes_lab(lab, inline_jobs):
    lab.ok("run", toy.write_one_stage(lab, OUTCOMES_BODY, data=True))
    return lab


def export_examples(lab, *arguments):
    lab.ok("examples", *arguments, "-o", "out.parquet")
    return pyarrow.parquet.read_table(lab.directory / "out.parquet").to_pydict()


def test_the_rows_add_up_to_the_views(populated_registry, tmp_path):
    populated_registry.ok("examples", "toy", "-o", tmp_path / "out.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    totals = [
        ("example", "count"),
        ("correct", "mean"),
        ("ce", "mean"),
        ("harmed", "sum"),
        ("repaired", "sum"),
    ]
    # With a text column as the first key, pyarrow 16 splits equal keys into several groups.
    aggregates = table.group_by(["seed", "mask", "arm", "policy"]).aggregate(totals).to_pylist()
    scores = "n, accuracy, ce, harmed, repaired"
    expected = populated_registry.sql(f"SELECT seed, mask, arm, NULL AS policy, {scores} FROM mask_outcomes")
    expected += populated_registry.sql(f"SELECT seed, NULL AS mask, arm, name, {scores} FROM policy_outcomes")
    actual_rows, expected_rows = (
        sorted((list(row.values()) for row in rows), key=str) for rows in (aggregates, expected)
    )
    assert len(actual_rows) == 10
    assert actual_rows == [pytest.approx(row) for row in expected_rows]


def test_an_abstention_is_null_and_counts_as_harm(outcomes_lab):
    columns = export_examples(outcomes_lab, "one", "--split", "train")
    assert columns["arm"] == ["=1+1"] * 3
    assert columns["prediction"] == [None, 1, 1]
    assert columns["correct"] == [None, True, True]
    assert columns["ce"] == [None, 0.25, 0.125]
    assert columns["cost"] == [0, 0.5, 1]
    assert (columns["harmed"], columns["repaired"]) == ([True, False, False], [False, True, False])


def test_masks_stored_out_of_order_keep_their_predictions(outcomes_lab):
    columns = export_examples(outcomes_lab, "one", "--split", "validation")
    assert (columns["mask"], columns["prediction"]) == ([3, 3, 15, 15], [1, 1, 0, 1])
    assert columns["harmed"] == columns["ce"] == [None] * 4


def test_a_spreadsheet_gets_text_and_no_formula(outcomes_lab):
    outcomes_lab.ok("examples", "one", "-o", "out.CSV", "--split", "train")
    with (outcomes_lab.directory / "out.CSV").open(newline="") as file:
        first, *_ = csv.DictReader(file)
    assert [first[name] for name in ("arm", "reference", "policy", "ce")] == [
        "'=1+1",
        "'@full",
        'a "b",\nc',
        "",
    ]


def test_rows_are_written_a_group_at_a_time(populated_registry, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "ROW_GROUP_SIZE", 200)
    populated_registry.ok("examples", "toy", "-o", tmp_path / "out.parquet")
    metadata = pyarrow.parquet.read_metadata(tmp_path / "out.parquet")
    assert [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)] == [240, 240, 120]


def test_a_sealed_study_exports_no_outcomes_of_its_opened_twin(lab, inline_jobs):
    toy.write_study(lab).ok("run", "toy.toml", "--open")
    lab.ok("run", "toy", "--as", "twin")
    result = lab.call("examples", "twin", "-o", "out.csv")
    assert (result.code, "follow the opening" in result.err) == (2, True)
    assert not (lab.directory / "out.csv").exists()


def test_invalid_options_are_reported(outcomes_lab):
    for arguments, cause in [
        (["-o", "out.xlsx"], ".parquet or .csv"),
        (["-o", "out.csv", "--split", "valdation"], 'Did you mean "validation"?'),
        (["-o", "out.csv", "--stage", "other"], "Choose from: work."),
    ]:
        result = outcomes_lab.call("examples", "one", *arguments)
        assert (result.code, cause in result.err) == (2, True), result.text


def test_a_failure_half_way_leaves_the_earlier_file(outcomes_lab):
    outcomes_lab.write("out.csv", "earlier")
    (digest,) = outcomes_lab.column("SELECT arrays_sha256 FROM policy_outcomes")
    next(outcomes_lab.store.rglob(f"*{digest[-20:]}*")).unlink()
    assert outcomes_lab.call("examples", "one", "-o", "out.csv").code == 1
    assert (outcomes_lab.directory / "out.csv").read_text() == "earlier"
    assert not list(outcomes_lab.directory.glob(".partial-*"))
