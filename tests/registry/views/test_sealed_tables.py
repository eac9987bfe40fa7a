"""A sealed study's tables and section see no held-out row, though another study has opened the same data."""

import pytest
from sqlalchemy import inspect

from registry import InputError, RefusedError, SealedError
from registry.db import schema
from registry.views.reader import DevelopmentReader, Reader
from tests.registry import toy
from tests.registry.inline import run_jobs_inline

TABLE = """
[[table]]
title = "Everything"
sql = "SELECT study || ' found ' || name || ' as ' || standing AS found FROM results ORDER BY result_id;"
"""
SECTION = """
    from registry import Section

    def section(reader, study):
        rows = reader.sql("SELECT DISTINCT split FROM mask_outcomes ORDER BY split")
        return Section("Mine", ["Scored on " + " and ".join(row["split"] for row in rows) + "."])
    """


def run_opened_study_and_sealed_twin(lab):
    """The toy study is opened. Its twin is sealed, and has been rehearsed."""
    toy.write_study(lab, certified=True).write("page.py", SECTION)
    lab.edit("toy.toml", 'name = "toy"', 'name = "toy"\nreport = "page.py:section"')
    lab.write("toy.toml", (lab.directory / "toy.toml").read_text() + TABLE)
    with run_jobs_inline():
        lab.ok("run", "toy.toml", "--open")
        lab.ok("run", "toy.toml", "--as", "twin", "--rehearse", "test=validation")
    return lab


@pytest.fixture(scope="module")
def twin_lab(new_lab, tmp_path_factory):
    return run_opened_study_and_sealed_twin(new_lab(tmp_path_factory.mktemp("both")))


@pytest.fixture
def reader(twin_lab):
    with twin_lab.open_registry() as registry:
        yield DevelopmentReader(registry)


def test_a_table_without_a_filter_shows_held_out_results_only_in_the_opened_study(twin_lab):
    assert "toy found gain as confirmatory" in twin_lab.ok("results", "toy")
    output = twin_lab.ok("results", "twin")
    assert "confirmatory" not in output
    assert "twin found gain as development" in output
    assert "toy found validation_accuracy as development" in output


def test_the_page_of_the_sealed_study_holds_only_the_rehearsal(twin_lab, tmp_path):
    pages = {}
    for study in ("toy", "twin"):
        twin_lab.ok("report", "toy.toml", "--as", study, "-o", tmp_path / "page.html")
        pages[study] = (tmp_path / "page.html").read_text()
    assert "Scored on test and validation." in pages["toy"]
    assert "toy found gain" in pages["toy"]
    assert "Scored on validation." in pages["twin"]
    assert "toy found gain" not in pages["twin"]


def test_every_view_and_output_table_loses_its_held_out_rows_and_no_others(twin_lab, reader):
    held_out = set(twin_lab.column("SELECT id FROM job WHERE sealed = 1"))
    attempts = {row["id"] for row in twin_lab.sql("SELECT * FROM attempt") if row["job_id"] in held_out}
    with twin_lab.open_registry() as registry, registry.db.read() as connection:
        views = inspect(connection).get_view_names()
    filtered = set()
    for name in {*views, *(table.name for table in schema.OUTPUT_TABLES), "ending"} - {"clock"}:
        rows = twin_lab.sql(f"SELECT * FROM {name}")
        expected_rows = [
            r for r in rows if r.get("job_id") not in held_out and r.get("attempt_id") not in attempts
        ]
        assert sorted(reader.sql(f"SELECT * FROM {name}"), key=repr) == sorted(expected_rows, key=repr), name
        if expected_rows != rows:
            filtered.add(name)
    assert filtered >= {"results", "result", "jobs", "attempts", "class_outcomes", "policy_outcome", "ending"}


@pytest.mark.parametrize(
    "query",
    [
        "SELECT name FROM {} r ORDER BY name DESC",
        "SELECT name FROM {} r ORDER BY result_id DESC LIMIT 3;",
        "-- it's a comment; so is the next\nSELECT name /* ; */ FROM {} r ORDER BY 1 ; -- that's all",
        "SELECT name, '; -- 100%' AS words FROM {} r ORDER BY name -- no semicolon",
        "WITH mine AS (SELECT * FROM {} r) SELECT count(*) AS n FROM mine",
        "WITH job AS (SELECT name FROM {} r) SELECT * FROM job ORDER BY name",
        "WITH RECURSIVE up(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM up WHERE i < 2) "
        "SELECT i, name FROM up, {} r ORDER BY i DESC, name",
        "SELECT a.name, b.name FROM {0} a JOIN {0} b ON a.result_id < b.result_id ORDER BY 1, 2",
        "SELECT name FROM {0} r UNION SELECT standing FROM {0} r ORDER BY 1 DESC",
        "SELECT labels ->> 'arm' AS arm, (SELECT count(*) FROM {0} r) AS n FROM {0} r ORDER BY result_id",
    ],
)
def test_a_query_means_what_it_would_on_the_development_rows(twin_lab, reader, query):
    expected = twin_lab.sql(query.format("(SELECT * FROM results WHERE standing = 'development')"))
    assert expected != twin_lab.sql(query.format("results"))
    schema_name = "public" if twin_lab.is_postgres else "main"
    for spelling in (
        "results",
        "RESULTS",
        '"results"',
        f"{schema_name}.results",
        f'"{schema_name}" . results',
    ):
        assert reader.sql(query.format(spelling)) == expected, spelling


def test_a_bad_query_is_explained_as_it_is_elsewhere(reader):
    with pytest.raises(InputError, match="nmae"):
        reader.sql("SELECT nmae FROM results WHERE study = :study", study="twin")
    with pytest.raises(InputError, match="empty"):
        reader.sql(" ")
    with pytest.raises(RefusedError, match="read-only"):
        reader.sql("DELETE FROM result")


def test_arrays_are_refused_for_held_out_splits_and_outputs(twin_lab, reader):
    files = (
        "SELECT sha256 FROM splits WHERE split = :split UNION "
        "SELECT arrays_sha256 FROM mask_outcomes WHERE split = :split"
    )
    held_out = twin_lab.column(files, split="test")
    assert len(held_out) > 1
    with twin_lab.open_registry() as registry:
        assert all(Reader(registry).arrays(digest) for digest in held_out)
    for digest in held_out:
        with pytest.raises(SealedError, match="held out"):
            reader.arrays(digest)
    development = twin_lab.column(files + " UNION SELECT sha256 FROM checkpoints", split="validation")
    assert all(reader.arrays(digest) for digest in development)
    with pytest.raises(InputError, match="no arrays"):
        reader.arrays("0" * 64)


def test_views_that_are_added_later_are_covered(study):
    study.ok("run", "toy.toml", "--open")
    with study.client() as client:
        client.execute("CREATE VIEW by_job AS SELECT job_id, name FROM results")
        client.execute("CREATE VIEW by_result AS SELECT result_id, name FROM results")
        client.execute("CREATE VIEW best AS SELECT max(estimate) AS estimate FROM results")
    with study.open_registry() as registry:
        reader = DevelopmentReader(registry)
        for view in ("by_job", "by_result"):
            assert reader.sql(f"SELECT name FROM {view}") == [{"name": "validation_accuracy"}]
        assert reader.sql("SELECT * FROM best") == []


def test_only_a_version_from_before_the_first_opening_is_filtered(study):
    study.write("toy.toml", toy.PROTOCOL + TABLE)
    study.ok("run", "toy.toml")
    study.ok("run", "toy", "--set", "train.epochs=4", "--open")
    study.ok("run", "toy", "--set", "train.epochs=5", "--amend", "trained longer")
    is_visible = ["toy@2 found gain" in study.ok("results", f"toy@{version}") for version in (1, 2, 3)]
    assert is_visible == [False, True, True]
