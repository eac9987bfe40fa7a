"""The trials of a search inside a job."""

import json
import math
import random

import pytest

from tests.registry import toy

READER_STAGE = """
[[stage]]
name = "pick"
run = "pick.py:pick"
needs = ["work"]
"""
PICK_SCRIPT = """
def pick(job):
    job.policy("seen", [row for run in job.inputs("work") for row in run.rows("trials")])
"""
COLUMNS = ("job_id", "number", "params", "name", "value", "kind")


def read_trial_rows(lab):
    rows = lab.sql(f"SELECT {', '.join(COLUMNS)} FROM trials WHERE study = 'one'")
    return sorted(((row | {"params": json.loads(row["params"])}) for row in rows), key=get_sort_key)


def get_sort_key(row):
    return row["job_id"], row["number"], row["name"]


def test_trials_are_numbered_and_readable_in_the_view_and_in_a_later_stage(any_lab, inline_jobs):
    rng = random.Random(5)
    special = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "undefined": None}
    searches, expected = [[], [], []], []
    for job_id, search in enumerate(searches, 1):
        for number in range(30):
            params = {"depth": rng.randrange(2), "kernel": rng.choice(["é", None])}
            kinds = {name: rng.choice(["finite", *special]) for name in rng.sample("abc", rng.randrange(4))}
            values = {name: special.get(kind, rng.random()) for name, kind in kinds.items()}
            search.append([params, values])
            for name, kind in (kinds or {None: "undefined"}).items():
                cells = job_id, number, params, name, values[name] if kind == "finite" else None, kind
                expected.append(dict(zip(COLUMNS, cells, strict=True)))
    any_lab.write("searches.json", json.dumps(searches))
    any_lab.write("pick.py", PICK_SCRIPT)
    body = """
        import json
        for own in job:
            for params, values in json.loads(pathlib.Path("searches.json").read_text())[own.params["i"]]:
                own.trial(params, values)
        """
    any_lab.ok(
        "run", toy.write_one_stage(any_lab, body, "grid = { i = [0, 1, 2] }\ntogether = 2", more=READER_STAGE)
    )
    assert read_trial_rows(any_lab) == sorted(expected, key=get_sort_key)
    input_rows = json.loads(any_lab.column("SELECT spec FROM policies")[0])
    assert [{name: row[name] for name in COLUMNS} for row in input_rows] == expected


def test_trials_from_several_threads_are_not_interleaved(lab):
    body = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda i: job.trial({"i": i}, {str(k): i for k in range(50)}), range(200)))
        """
    lab.ok("run", toy.write_one_stage(lab, body))
    rows = lab.sql("SELECT count(*) AS n, max(value) - min(value) AS spread FROM trials GROUP BY number")
    assert rows == [{"n": 50, "spread": 0}] * 200


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        ('{"a": 1}, 0.5', "takes two dicts"),
        ('{"a": object()}, {}', "must be plain JSON"),
        ('{"a": "x" * 10_000}, {}', "over the limit of 10,000"),
        ('{}, {"loss": "low"}', 'value "loss" must be one number or None'),
        ("{}, {1: 0.5}", "must be text"),
    ],
)
def test_a_malformed_trial_is_refused(lab, inline_jobs, call, expected_message):
    result = lab.call("run", toy.write_one_stage(lab, f"job.trial({call})"))
    assert (result.code, expected_message in result.err) == (2, True), result.err
