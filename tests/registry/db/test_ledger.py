"""Digests of many rows, which are hashed as bytes."""

import hashlib
import json
import math

import pytest

from registry.db import ledger, schema
from tests.registry import toy
from tests.registry.audit.test_tampering import disable_triggers, list_failed_checks, tamper_with_table
from tests.registry.inline import run_jobs_inline

ROWS = [(7, i, 3, f"m{i}", None, 0.5, "finite") for i in range(20)]
CURVES_STAGE = """
    for step in range(1200):
        job.log({"loss": 1 / (step + 1), "count": step, "zero": -0.0}, step)
    """


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def digest_modified_rows(*cells):
    rows = [list(row) for row in ROWS]
    for row, column, value in cells:
        rows[row][schema.metric.columns.keys().index(column)] = value
    return ledger.compute_rows_digest(schema.metric, rows)


def test_the_format_of_a_digest():
    def hash_columns(columns):
        return compute_sha256(json.dumps(columns, sort_keys=True, separators=(",", ":")).encode())

    single_row_columns = {
        "event": [7],
        "seq": [0],
        "job_id": [3],
        "name": ["m0"],
        "value": [0.5],
        "kind": ["finite"],
    }
    assert ledger.compute_rows_digest(schema.metric, ROWS[:1]) == [1, hash_columns(single_row_columns)]
    packed_columns = {
        "event": (7).to_bytes(8, "little") * 20,
        "seq": b"".join(i.to_bytes(8, "little") for i in range(20)),
        "job_id": (3).to_bytes(8, "little") * 20,
        "name": b"\0".join(b"m%d" % i for i in range(20)),
        "value": bytes.fromhex("000000000000e03f") * 20,
        "kind": b"\0".join([b"finite"] * 20),
    }
    assert ledger.compute_rows_digest(schema.metric, ROWS) == [
        20,
        hash_columns({name: compute_sha256(b) for name, b in packed_columns.items()}),
    ]


def test_different_columns_have_different_digests():
    digests = [
        digest_modified_rows(),
        digest_modified_rows((0, "name", "m0m"), (1, "name", "1")),
        digest_modified_rows((0, "name", "a\0b"), (1, "name", "c")),
        digest_modified_rows((0, "name", "a"), (1, "name", "b\0c")),
        digest_modified_rows((5, "value", math.nextafter(0.5, 1))),
        digest_modified_rows((5, "value", None)),
        digest_modified_rows((5, "value", 0.0)),
        digest_modified_rows((5, "value", "0.5")),
        digest_modified_rows((5, "job_id", 3.0)),
        digest_modified_rows((5, "step", 0)),
    ]
    assert len({digest for _, digest in digests}) == len(digests)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_number_that_is_not_finite_has_no_digest(value):
    with pytest.raises(ValueError, match="JSON"):
        digest_modified_rows((5, "value", value))


@pytest.fixture(scope="module")
def curves_lab(new_lab, tmp_path_factory):
    lab = new_lab(tmp_path_factory.mktemp("curves"))
    with run_jobs_inline():
        lab.ok("run", toy.write_one_stage(lab, CURVES_STAGE))
    return lab


@pytest.mark.parametrize("change", ["value = value + 1e-15", "value = NULL", "name = 'x'", "step = step + 1"])
def test_one_changed_cell_in_thousands_is_caught(curves_lab, change):
    assert curves_lab.column("SELECT sum(value) FROM metrics WHERE name = 'count'") == [1199 * 600]
    with tamper_with_table(curves_lab, "metric", f"UPDATE metric SET {change} WHERE seq = 3000"):
        assert "a row changed in table metric" in list_failed_checks(curves_lab)[0]["problem"]


@pytest.mark.parametrize("body", ["job.log({'x': 1})", "1 / 0"], ids=["finished", "failed"])
def test_the_closing_audit_finds_a_row_of_its_job_under_any_event(lab, inline_jobs, body):
    name = toy.write_one_stage(lab, body)
    lab.call("run", name)
    with disable_triggers(lab, "metric") as client:
        client.execute("INSERT INTO metric VALUES (1, 0, 1, 'x', NULL, 2, 'finite')")
    assert "1 row added to table metric" in lab.call("run", name).out


def test_each_reservation_stores_the_running_total_of_its_budget(any_lab, inline_jobs):
    for budget, hourly in (("a", 1), ("b", 10)):
        any_lab.ok("budget", "set", budget, "--cap", 100, "--hourly", hourly)
    for i, budget in enumerate("aba"):
        name = toy.write_one_stage(any_lab, "pass", "grid.seed = [1, 2]\ntimeout = 3600", name=f"study{i}")
        any_lab.ok("run", name, "--budget", budget)
    totals = any_lab.column("SELECT total / 1000000 FROM reservation ORDER BY event")
    assert totals == [1, 2, 10, 20, 3, 4]
