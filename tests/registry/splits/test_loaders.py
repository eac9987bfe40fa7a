import sys

import pytest

from tests.registry import projects
from tests.registry.claims import duel

VISITS_LOADER = """
    from datetime import UTC, datetime

    def visits(days, zone=None):
        return {
            "at": [day and datetime(2024, 3, day, 12, tzinfo=zone) for day in days],
            "note": [f"he came in on a wet day with complaint {day}" if day != 2 else None for day in days],
        }

    def load():
        return {"train": visits([1, 2, 3]), "test": TEST}
    """


@pytest.fixture
def lab(lab, inline_jobs):
    return projects.write_project(lab)


def write_visits(lab, test, keys):
    lab.write("data.py", VISITS_LOADER.replace("TEST", test))
    lab.edit("p.toml", 'held_out = ["test"]', f'held_out = ["test"], {keys}')


def test_a_loader_does_not_see_the_command_line_arguments(lab, monkeypatch):
    monkeypatch.setattr(sys, "argv", original_argv := ["sealbook", "run", "p.toml"])
    lab.edit(
        "data.py", "import numpy", "import argparse\nargparse.ArgumentParser().parse_args()\nimport numpy"
    )
    lab.ok("run", "p.toml")
    assert sys.argv is original_argv


@pytest.mark.parametrize("exit_statement", ["sys.exit()", "sys.exit(0)", "sys.exit('no licence')"])
@pytest.mark.parametrize(
    "template", ["import sys\ndef load():\n    {}\n", "import sys\n{}\ndef load(): ...\n"]
)
def test_a_loader_that_exits_is_an_error_that_names_it(lab, exit_statement, template):
    lab.write("data.py", template.format(exit_statement))
    result = lab.call("run", "p.toml")
    assert result.code == 1
    assert "loader data.py:load exited" in result.err
    assert exit_statement in result.err


def test_a_stage_gets_datetimes_and_missing_text(lab):
    body = 'train = job.split("train")\njob.save("copy", train)\n'
    projects.write_project(
        lab, body + 'assert train["note"][1] is None and str(train["at"][0]).startswith("2024-03-01T12")'
    )
    write_visits(lab, "visits([4, 5])", 'time = "at", group = "at"')
    lab.ok("run", "p.toml", "--open")
    assert projects.get_audited_standing(lab)[0] == "confirmatory"


@pytest.mark.parametrize(
    ("keys", "test", "expected"),
    [
        ('identity = ["at"]', "visits([9, 3])", ("same example", 1, 2)),
        (
            'identity = ["at"]',
            '{"at": ["2024-03-09T12:00:00", "2024-03-03T12:00:00"]}',
            ("same example", 1, 2),
        ),
        ("identity = []", "visits([9, 2])", ("same example", 1, 1)),
        ('group = "at"', 'visits([9, 1]) | {"note": ["a", "b"]}', ("same group", 1, 0)),
        ('time = "at"', 'visits([9, 3]) | {"note": ["a", None]}', ("too early", 1, 2)),
    ],
)
def test_overlap_is_detected_with_datetimes_and_missing_text(lab, keys, test, expected):
    write_visits(lab, test, keys)
    lab.ok("run", "p.toml", "--open")
    assert expected in [
        (row["why"], row["position"], row["other_position"]) for row in lab.json("overlap", "p")
    ]
    assert projects.get_audited_standing(lab)[0] == "exploratory"


@pytest.mark.parametrize(
    ("keys", "test", "expected"),
    [
        ('time = "at"', "visits([4, None])", "has no time at position 1"),
        ('time = "note"', "visits([4])", "has no time at position 1"),
        ('time = "at"', "visits([4], UTC)", 'datetimes with a zone (split "test") and datetimes without'),
        ('group = "at"', "visits([4, None])", "has no group at position 1"),
        ('group = "note"', "visits([4])", "has no group at position 1"),
    ],
)
def test_a_time_or_group_must_be_present_and_comparable(lab, keys, test, expected):
    write_visits(lab, test, keys)
    result = lab.call("run", "p.toml")
    assert (result.code, expected in result.err) == (2, True), result.text


@pytest.mark.parametrize(("label", "expected"), [("note", "missing for some"), ("at", "holds datetimes")])
def test_a_claim_with_missing_labels_or_datetimes_says_why_it_has_no_verdict(lab, label, expected):
    duel.write_study(lab, duel.format_claim(statistic="macro_f1", label=label))
    lab.write("data.py", VISITS_LOADER.replace("TEST", 'visits([2, 5, 6]) | {"y": [0, 1, 0]}'))
    lab.call("run", "duel.toml", "--open")
    assert expected in duel.read_verdicts(lab)["wins"]["note"]
