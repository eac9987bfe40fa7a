"""`sealbook runs`."""

import csv
import io

import pytest

from tests.registry import toy
from tests.registry.views import sweep


def test_the_best_run_comes_first_and_a_failed_one_never_does(any_sweep):
    rows, expected = (
        any_sweep.json("runs", "sweep", "--sort", "val/loss"),
        sweep.query_last_values(any_sweep, "val/loss"),
    )
    assert [(row["job_id"], row["val/loss"]) for row in rows[:-1]] == list(expected.items())
    assert rows[0]["job_id"] == sweep.BEST
    assert (rows[-1]["job_id"], rows[-1]["status"], rows[-1]["val/loss"]) == (sweep.FAILED, "failed", 16)
    assert rows[-1]["train/loss"] == "nan"

    highest = any_sweep.json("runs", "sweep", "--sort", "VAL/LOSS", "--descending", "--limit", 2)
    assert [row["job_id"] for row in highest] == list(expected)[:-3:-1]


def test_only_the_parameters_that_vary_are_columns(sqlite_sweep):
    (header, *rows) = csv.reader(io.StringIO(sqlite_sweep.ok("runs", "sweep", "--format", "csv")))
    assert header == [
        "job_id",
        "stage",
        "status",
        "seconds",
        "kind",
        "lr",
        "val/loss",
        "val/acc",
        "train/loss",
    ]
    assert [row[1] for row in rows] == ["train"] * 14 + ["evaluate"]
    assert [row["job_id"] for row in sqlite_sweep.json("runs", "sweep", "--stage", "evaluate")] == [15]


def test_the_table_fits_80_columns_and_names_what_it_leaves_out(lab, inline_jobs, monkeypatch):
    body = "job.log({f'a_long_name_of_a_metric/{i}': i + job.params['n'] / 7 for i in range(30)})"
    grid = f'grid = {{ n = [1, 2], path = ["{"x" * 99}/a", "{"x" * 99}/b", "[red]\\u001b[2J"] }}'
    lab.ok("run", toy.write_one_stage(lab, body, grid))
    monkeypatch.setenv("COLUMNS", "80")
    output = lab.ok("runs", "one", "--sort", "a_long_name_of_a_metric/29", "--descending")
    assert max(map(len, output.splitlines())) <= 80
    assert "29.286" in output and "x/a" in output and "x/b" in output and r"[red]\x1b[2J" in output
    assert "No room for a_long_name_of_a_metric/0," in output
    filtered_row = lab.json("runs", "one", "--metric", "*/2*", "--metric", "*/3")[0]
    assert sum(name.startswith("a_long") for name in filtered_row) == 12


def test_a_table_shows_the_first_50_and_says_so(lab, inline_jobs):
    lab.ok("run", toy.write_one_stage(lab, "for i in range(60): job.trial({'i': i}, {'loss': -i})"))
    output = lab.ok("runs", "one", "--sort", "loss")
    assert "50 of 60 runs, lowest loss first" in output and "-59" in output and "-9\n" not in output
    assert "60 runs" in lab.ok("runs", "one", "--limit", 100)


def test_each_trial_is_a_row_with_its_trial_and_job_parameters(any_lab, inline_jobs):
    body = """
        for depth in (1, 2):
            job.trial({"tree": {"depth": depth}, "same": 0}, {"loss": job.params["seed"] + depth / 10})
        job.trial({"tree": {"depth": 9}, "same": 0}, {})
        """
    any_lab.ok("run", toy.write_one_stage(any_lab, body, "grid.seed = [2, 1]"))
    rows = any_lab.json("runs", "one", "--sort", "loss")
    assert [(row["job_id"], row["trial"], row["seed"], row["tree.depth"], row["loss"]) for row in rows] == [
        (2, 0, 1, 1, 1.1),
        (2, 1, 1, 2, 1.2),
        (1, 0, 2, 1, 2.1),
        (1, 1, 2, 2, 2.2),
        (1, 2, 2, 9, None),
        (2, 2, 1, 9, None),
    ]
    assert "same" not in rows[0]


def test_conflicting_names_get_separate_columns(lab, inline_jobs):
    body = "job.log({'lr': job.params['lr'] / 2, 'seconds': 7.0})"
    lab.ok("run", toy.write_one_stage(lab, body, 'grid = { lr = [4, 2], status = ["a", "b"] }'))
    row = lab.json("runs", "one", "--sort", "params.lr")[0]
    assert (row["params.lr"], row["lr"], row["params.status"], row["status"]) == (2, 1, "a", "done")
    assert row["metrics.seconds"] == 7 != row["seconds"]


def test_values_that_are_not_numbers_are_never_the_best(lab, inline_jobs):
    body = "job.log({'loss': [float('nan'), None, 2.0, float('inf'), 1.0][job.params['i']]})"
    lab.ok("run", toy.write_one_stage(lab, body, "grid.i = [0, 1, 2, 3, 4]"))
    assert [row["loss"] for row in lab.json("runs", "one", "--sort", "loss")] == [1, 2, "inf", "nan", None]
    assert [row["i"] for row in lab.json("runs", "one", "--sort", "loss", "--descending")] == [3, 2, 4, 0, 1]


def test_mean_scores_can_be_sorted_by(lab, inline_jobs):
    body = "job.scores('validation', {'right': job.split('validation')['x'][:, 0] > job.params['cut']})"
    lab.ok("run", toy.write_one_stage(lab, body, "grid.cut = [150, 50]", data=True))
    rows = lab.json("runs", "one", "--sort", "validation/right", "--descending")
    assert [row["validation/right"] for row in rows] == lab.column("SELECT mean FROM scores ORDER BY 1 DESC")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sort", "val/los"], 'Did you mean "val/loss"?'),
        (["--stage", "trian"], 'Did you mean "train"?'),
        (["--metric", "nothing"], 'no metric "nothing"'),
        (["--descending"], "needs --sort"),
    ],
)
def test_an_invalid_option_is_reported(sqlite_sweep, options, message):
    result = sqlite_sweep.call("runs", "sweep", *options)
    assert result.code == 2 and message in result.err


def test_a_diverged_job_is_never_the_best_and_brackets_in_a_name_are_no_pattern(lab, inline_jobs):
    body = """
        job.log({"acc[top1]": job.params["k"], "acct": 0})
        if job.params["k"] == 2:
            job.diverged("the loss is NaN")
        """
    lab.ok("run", toy.write_one_stage(lab, body, "grid.k = [1, 2]"))
    rows = lab.json("runs", "one", "--sort", "acc[top1]", "--descending", "--metric", "acc[top1]*")
    assert [(row["acc[top1]"], row["status"]) for row in rows] == [(1, "done"), (2, "diverged")]
    assert "acct" not in rows[0]


def test_diff_has_the_values_that_a_failed_job_reached(sqlite_sweep):
    rows = sqlite_sweep.json("diff", sweep.BEST, sweep.FAILED)
    assert [row[f"#{sweep.FAILED}"] for row in rows if row["name"] == "val/loss"] == [16]
