"""An earlier release's registries and archives read the same after an upgrade."""

import pytest

from tests.releases.fixtures import diff_views, transpose_table
from tests.releases.labs import list_origins


@pytest.fixture
def restored_lab(labs, release, origin):
    """A lab that these tests only read, and what its release recorded."""
    return labs.get_read_only(release, origin)


@pytest.mark.parametrize("origin", list_origins("sqlite", "postgres", "archive"))
def test_the_audit_is_clean_and_ends_at_the_old_head(restored_lab):
    lab, recorded = restored_lab
    checks = lab.json("audit", "--head", recorded["head"])
    assert [check for check in checks if not check["ok"] or check["skipped"]] == []
    assert {check["head"] for check in checks} == {recorded["head"]}


@pytest.mark.parametrize("origin", list_origins("sqlite", "postgres", "archive"))
def test_every_view_has_the_recorded_rows(restored_lab):
    lab, recorded = restored_lab
    assert diff_views(lab, recorded["views"]) == {}


@pytest.mark.parametrize("origin", list_origins("sqlite"))
def test_a_new_archive_carries_the_same_head_and_rows(restored_lab, labs, origin, tmp_path):
    lab, recorded = restored_lab
    lab.ok("export", "-o", tmp_path / "again.zip", "--with-data")
    copy = labs.create_empty(origin)
    copy.ok("import", tmp_path / "again.zip")
    assert copy.column("SELECT sha256 FROM events ORDER BY event_id")[-1] == recorded["head"]
    # An attempt's progress is kept with its lease, which no archive holds.
    attempts = {name: cells for name, cells in recorded["views"]["attempts"].items() if name != "progress"}
    assert diff_views(copy, recorded["views"] | {"attempts": attempts}) == {}


@pytest.mark.parametrize("origin", list_origins("sqlite"))
@pytest.mark.parametrize(("state", "source"), [("opened", "own"), ("frozen", "installed")])
def test_a_page_shows_the_question_the_results_and_the_head(restored_lab, release, state, source, tmp_path):
    lab, recorded = restored_lab
    study = next(iter(release.get_run_arguments(state, source)))
    lab.ok("report", study, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    (question,) = (
        row["question"] for row in transpose_table(recorded["views"]["studies"]) if row["study"] == study
    )
    results = transpose_table(recorded["views"]["results"])
    primary = [row["name"] for row in results if row["study"] == study and row["primary_rank"]]
    assert primary
    assert [text for text in (question, recorded["head"], *primary) if text not in page] == []
