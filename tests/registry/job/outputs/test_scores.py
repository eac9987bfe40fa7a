"""`job.scores`."""

import csv

import pytest

from tests.registry import toy

pytestmark = pytest.mark.usefixtures("inline_jobs")

COLUMNS = '{"right": np.arange(40) < 10, "error": np.arange(40.0), "answer": ["=1+1"] * 40}'


def run_stage(lab, body, **settings):
    return lab.call("run", toy.write_one_stage(lab, body, data=True, **settings))


def test_the_view_summarises_each_column(any_lab):
    run_stage(any_lab, f'job.scores("validation", {COLUMNS}, arm="a", seed=3)')
    rows = any_lab.sql("SELECT split, name, arm, seed, endpoint, n, mean FROM scores ORDER BY name")
    means = {"answer": None, "error": 19.5, "right": 0.25}
    assert [list(row.values()) for row in rows] == [
        ["validation", k, "a", 3, None, 40, v] for k, v in means.items()
    ]


def test_a_masked_score_is_missing(lab):
    run_stage(lab, 'job.scores("validation", {"a": np.ma.masked_less(np.arange(40), 1)})')
    assert lab.sql("SELECT n, mean FROM scores") == [{"n": 40, "mean": None}]


def test_a_later_stage_reads_the_scores(lab):
    lab.write(
        "later.py",
        'def later(job):\n    job.log({"sum": job.input("work").scores("validation", "error").sum()})',
    )
    later_stage = '[[stage]]\nname = "later"\nrun = "later.py:later"\nneeds = ["work"]'
    run_stage(lab, f'job.scores("validation", {COLUMNS})', more=later_stage)
    assert lab.column("SELECT value FROM metrics") == [780]


def test_examples_exports_numbers_and_text(lab):
    run_stage(lab, f'job.scores("validation", {COLUMNS})')
    lab.ok("examples", "one", "-o", "out.csv")
    with (lab.directory / "out.csv").open(newline="") as file:
        second_example = {
            row["score"]: row["value"] or row["text"] for row in csv.DictReader(file) if row["example"] == "1"
        }
    assert second_example == {"right": "1", "error": "1", "answer": "'=1+1"}


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        ('"validation", {"a": np.ones(39)}', 'one entry for each of the 40 examples of split "validation"'),
        ('"validation", {"a": np.ones((40, 2))}', "has the shape (40, 2)"),
        ('"validation", {"a": 0.5}', "one entry for each"),
        ('"validation", np.ones(40)', "takes a split and a dict"),
        ('"valdation", {"a": np.ones(40)}', 'Did you mean "validation"?'),
        ('"test", {"a": np.ones(60)}', "sealed"),
    ],
)
def test_bad_scores_get_a_clear_error(lab, call, expected_message):
    result = run_stage(lab, f"job.scores({call})")
    assert (result.code in (2, 3), expected_message in result.err) == (True, True), result.err
    assert lab.sql("SELECT * FROM scores") == []
