"""Runs, metrics, results, claims and any query as DataFrames, under the same seal as SQL."""

import math
import subprocess
import sys

import pandas as pd
import pytest

from registry import InputError, RefusedError, SealedError
from registry.views.reader import DevelopmentReader, Reader
from tests.registry import toy


@pytest.fixture
def reader(sweep):
    return Reader(sweep.registry)


def test_runs_have_the_varying_parameters_and_the_last_values(reader):
    runs = reader.runs("sweep", stage="train", sort="loss", descending=True)
    assert list(runs.columns) == ["job_id", "stage", "status", "seconds", "arm", "seed", "loss", "odd"]
    assert list(runs["loss"]) == [0.2 + seed * 1e-7 for seed in (2, 2, 1, 1)]
    full_frame = reader.runs("sweep")
    assert full_frame["seed"].dtype == "Int64"
    assert full_frame["seed"].tolist() == [1, 2, 1, 2, pd.NA, pd.NA]
    assert full_frame["trial"].tolist() == [pd.NA] * 5 + [0]


def test_metrics_come_in_long_form_with_the_parameters_beside_them(reader):
    losses = reader.metrics("sweep@1", "loss")
    assert list(losses.columns) == ["job_id", "stage", "arm", "seed", "name", "step", "value", "kind"]
    assert list(losses[["arm", "seed", "step", "value"]].itertuples(index=False)) == [
        (arm, seed, step, 0.1 * (3 - step) + seed * 1e-7)
        for arm in ("low", "high")
        for seed in (1, 2)
        for step in range(3)
    ]
    full_frame = reader.metrics("sweep")
    assert len(full_frame) == len(reader.sql("SELECT 1 FROM metrics WHERE study = 'sweep'"))
    assert [full_frame[name].dtype for name in ("seed", "step", "value")] == ["Int64", "Int64", "float64"]
    assert set(reader.metrics("sweep", stage="evaluate")["name"]) == {"seen_60"}


def test_values_that_are_not_finite_are_restored(reader):
    odd = reader.metrics("sweep", "odd")
    assert repr(odd["value"].tolist()) == repr([math.nan, math.inf, -math.inf, math.nan])
    assert odd["kind"].tolist() == ["nan", "inf", "-inf", "undefined"]


def test_results_have_their_labels_and_claims_their_verdicts(reader):
    results = reader.results("sweep")
    assert results["name"].tolist() == ["cut"] * 4 + ["accuracy"]
    cuts = results[results["labels.name"] == "threshold"].set_index(["arm", "seed"])["estimate"]
    assert cuts.to_dict() == {("low", 1): 41, ("low", 2): 42, ("high", 1): 91, ("high", 2): 92}
    (claim,) = reader.claims("sweep").to_dict("records")
    (row,) = reader.sql("SELECT name, estimate, seeds, verdict FROM claims WHERE study = 'sweep'")
    assert row.items() <= claim.items()


def test_a_frame_without_rows_or_values_keeps_its_columns_and_their_types(reader):
    query = "SELECT * FROM checkpoints WHERE study = :study"
    assert reader.frame(query, study="none").dtypes.equals(reader.frame(query, study="sweep").dtypes)
    assert reader.claims("sweep@1").dtypes.equals(reader.claims("sweep").dtypes)
    sealed, opened = (reader.metrics(study, stage="evaluate") for study in ("sweep@1", "sweep"))
    assert sealed.empty
    assert sealed.dtypes.equals(opened.dtypes)


def test_a_query_frame_keeps_integers_exact(reader):
    frame = reader.frame(f"SELECT {2**62 + 1} AS big, 0.5 AS half UNION ALL SELECT NULL, 2")
    assert frame.to_dict("list") == {"big": [2**62 + 1, None], "half": [0.5, 2.0]}
    with pytest.raises(RefusedError, match="read-only"):
        reader.frame("DELETE FROM metric")


def test_parameters_of_any_type_or_name_become_columns(lab, inline_jobs):
    grid = 'grid = { step = [1, 2], amp = [true, false], width = [[8, 4], "auto"] }'
    lab.ok("run", toy.write_one_stage(lab, 'job.log({"loss": 1}, step=7)', grid))
    with lab.open_registry() as registry:
        frame = Reader(registry).metrics("one")
    assert set(frame["step"]) == {7}
    assert frame["amp"].dtype == "boolean"
    assert (set(frame["params.step"]), set(frame["width"])) == ({1, 2}, {"[8, 4]", "auto"})


@pytest.mark.parametrize(
    ("method", "arguments", "suggestion"),
    [
        *((method, {"study": "swep"}, "sweep") for method in ("runs", "metrics", "results", "claims")),
        ("metrics", {"name": "los"}, "loss"),
        ("metrics", {"stage": "trian"}, "train"),
        ("runs", {"stage": "trian"}, "train"),
        ("runs", {"sort": "los"}, "loss"),
    ],
)
def test_an_unknown_name_gets_a_hint(reader, method, arguments, suggestion):
    with pytest.raises(InputError, match=f'Did you mean "{suggestion}"'):
        getattr(reader, method)(**{"study": "sweep"} | arguments)


def test_a_stored_file_is_read_by_its_hash(reader):
    (digest,) = reader.frame("SELECT DISTINCT sha256 FROM files WHERE path = '3.txt'")["sha256"]
    assert reader.file(digest) == b"page 3\n"
    (split,) = reader.frame("SELECT DISTINCT sha256 FROM splits WHERE split = 'test'")["sha256"]
    with pytest.raises(InputError, match="no stored file"):
        reader.file(split)


def test_a_sealed_studys_section_finds_no_held_out_row_even_of_an_opened_study(sweep, reader):
    sealed, held_out = DevelopmentReader(sweep.registry), sweep.find_sweep_job_id("sweep", "evaluate")
    for run_query in (
        lambda query_reader: query_reader.runs("sweep"),
        lambda query_reader: query_reader.runs("sweep", stage="evaluate"),
        lambda query_reader: query_reader.metrics("sweep"),
        lambda query_reader: query_reader.metrics("sweep", stage="evaluate"),
        lambda query_reader: query_reader.results("sweep"),
        lambda query_reader: query_reader.frame("SELECT job_id, mean FROM scores"),
    ):
        full_frame, frame = run_query(reader), run_query(sealed)
        assert held_out in set(full_frame["job_id"])
        assert frame["job_id"].tolist() == [job for job in full_frame["job_id"] if job != held_out]
        assert not {"seen_60", "examples", "found", "trial"} & set(frame.columns)
    assert sealed.claims("sweep").empty
    assert sealed.claims("twin")["standing"].tolist() == ["development"]
    assert sealed.runs("twin", stage="evaluate")["stage"].unique().tolist() == ["evaluate (rehearsal)"]


def test_a_development_reader_hides_held_out_metric_names_and_files(sweep, reader):
    sealed = DevelopmentReader(sweep.registry)
    for run_query in (lambda: sealed.metrics("sweep", "seen_6"), lambda: sealed.runs("sweep", sort="seen_6")):
        with pytest.raises(InputError) as raised:
            run_query()
        assert "seen_60" not in str(raised.value)
    reports = {
        row["study"]: row["sha256"] for row in reader.sql("SELECT * FROM files WHERE name = 'report.txt'")
    }
    assert (reader.file(reports["sweep"]), sealed.file(reports["twin"])) == (b"60 examples", b"40 examples")
    with pytest.raises(SealedError, match="that file is held out"):
        sealed.file(reports["sweep"])


def test_the_reader_loads_without_pandas():
    script = "import sys; from sealbook import connect; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "registry.views.reader" in loaded
    assert "pandas" not in loaded
