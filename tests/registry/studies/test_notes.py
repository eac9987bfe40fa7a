"""Notes on studies and jobs."""

from unittest import mock

import pytest

from registry import limits
from registry.studies import lookup
from registry.views.notes import list_visible_notes
from tests.lab import Lab
from tests.registry import projects, toy
from tests.registry.projects import READ_TEST

pytestmark = pytest.mark.usefixtures("inline_jobs")

CLAIM = '[[claim]]\nname = "high"\nscore = "y"\nexpect = "higher"'


def list_note_texts(lab, study, job_id=None):
    with lab.open_registry() as registry, registry.db.read() as connection:
        return [
            note.text
            for note in list_visible_notes(connection, lookup.resolve_version(connection, study), job_id)
        ]


def test_notes_change_no_freeze_verdict_or_standing_and_are_exported_in_archives(
    any_lab, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOGNAME", "ada")
    lab = projects.write_project(
        any_lab, evaluate=READ_TEST + 'job.scores("test", {"y": test["y"]})', evaluate_keys=CLAIM
    )
    lab.ok("run", "p.toml")
    (freeze_hash,) = lab.column("SELECT freeze_sha256 FROM studies")
    assert lab.ok("note", "p", "Frozen.") == "Added note 1 to p v1.\n"
    assert lab.ok("note", "#1", "Trained.") == "Added note 2 to job 1 (train).\n"
    lab.ok("run", "p", "--open", "--frozen", freeze_hash)
    results = lab.sql("SELECT * FROM results")
    lab.ok("note", 2, "Opened.")
    lab.ok("run", "p", "--open")
    assert lab.column("SELECT kind FROM events ORDER BY event_id")[-1] == "note"
    assert lab.sql("SELECT * FROM results") == results and results[0]["standing"] != "exploratory"
    lab.ok("audit")

    rows = lab.sql(query := "SELECT * FROM notes ORDER BY note_id")
    times = lab.column("SELECT happened_at FROM events WHERE kind = 'note' ORDER BY event_id")
    assert [tuple(row.values()) for row in rows] == [
        ("p", 1, None, 1, "ada", "Frozen.", times[0], 1),
        ("p", 1, 1, 2, "ada", "Trained.", times[1], None),
        ("p", 1, 2, 3, "ada", "Opened.", times[2], None),
    ]
    lab.ok("export", "-o", tmp_path / "all.zip")
    (copy := Lab(tmp_path / "copy")).ok("import", tmp_path / "all.zip")
    assert copy.sql(query) == rows


def test_study_notes_survive_an_amendment_and_job_notes_appear_in_each_study_with_the_job(any_lab):
    lab = projects.write_project(any_lab)
    lab.ok("run", "p.toml", "--open")
    for target, text in [("p", "first"), (1, "trained"), (2, "held out")]:
        lab.ok("note", target, text)
    lab.ok("run", "p.toml", "--as", "twin")
    assert list_note_texts(lab, "twin") == ["trained"] and list_note_texts(lab, "twin", 2) == []

    lab.edit("evaluate.py", "value = 0", "value = 1")
    lab.ok("run", "p.toml", "--amend", "A mistake.")
    lab.ok("note", "p", "second")
    lab.ok("note", "p@1", "in hindsight")
    assert list_note_texts(lab, "p") == ["first", "trained", "second", "in hindsight"]
    assert list_note_texts(lab, "p@1") == ["first", "trained", "held out", "in hindsight"]
    assert list_note_texts(lab, "p", 1) == ["trained"] and list_note_texts(lab, "p", 10**30) == []
    assert "Note 5 on version 1, by " in lab.ok("note", "p")
    assert lab.ok("note", 2).splitlines()[1:] == ["  held out"]


def test_a_study_name_that_is_also_a_job_id_must_be_disambiguated(lab):
    for name in ("1", "2024"):
        lab.ok("run", toy.write_one_stage(lab, "pass"), "--as", name)
    result = lab.call("note", 1, "Which?")
    assert result.code == 2 and "1@1" in result.err and "'#1'" in result.err
    for target in ("1@1", "#1", "2024"):
        lab.ok("note", target, target)
    assert (list_note_texts(lab, "1"), list_note_texts(lab, "2024")) == (["1@1", "#1"], ["#1", "2024"])


def test_a_note_is_listed_as_text_and_a_user_without_a_name_can_write_one(lab):
    lab.ok("run", toy.write_one_stage(lab, "pass"))
    assert "no note on one v1" in lab.ok("note", "one")
    with mock.patch("getpass.getuser", side_effect=KeyError):
        lab.ok("note", "one", "[bold]a[/] \x1b[2J\n'; --é")
    heading, *lines = lab.ok("note", "one").splitlines()
    assert ", by uid " in heading and lines == ["  [bold]a[/] \\x1b[2J", "  '; --é"]


def test_a_bad_note_is_explained_and_nothing_is_written(lab):
    lab.ok("run", toy.write_one_stage(lab, "pass"))
    for target, text, cause in [
        ("one", "", "is empty"),
        ("one", " \n", "is empty"),
        ("one", "x" * (limits.MAX_TEXT_LENGTH + 1), "limit of 10,000"),
        ("one", "a\0b", "NUL"),
        ("one", "a\udcffb", "broken Unicode"),
        ("on", "a", 'No study named "on"'),
        ("one@2", "a", "No study named"),
        ("\udcff", "a", "No study named"),
        ("7", "a", "no job 7"),
        ("9" * 25, "a", "no job 9"),
    ]:
        result = lab.call("note", target, text)
        assert result.code == 2 and cause in result.err, (target, result.err)
    assert lab.sql("SELECT * FROM note") == []
