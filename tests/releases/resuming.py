"""Run an earlier release's study, and check that it resumed from its stored state."""

import json
import math
from dataclasses import dataclass

import pytest

from tests.lab import CliResult
from tests.releases.fixtures import transpose_table

RESUME_MESSAGE = "resumes from its stored protocol and source"
VERSIONS_QUERY = "SELECT study, version, protocol_sha256, freeze_sha256, amendment FROM studies ORDER BY 1, 2"
STANDINGS_QUERY = "SELECT study, result_id, standing, reasons FROM results WHERE standing <> 'development'"

# These results depend on the machine's speed, so their values are not compared.
TIMING_RESULTS = ("latency_seconds", "latency_ratio", "single_image_seconds", "single_image_ratio")


@dataclass(frozen=True)
class StudyRun:
    """One `run`, with the attempts that it made and all the study's results afterwards."""

    cli_result: CliResult
    attempts: list
    results: list
    versions_changed: bool
    standings_lost: list

    @property
    def normalized_output(self):
        return " ".join(self.cli_result.text.split())


def run_study(lab, study, *arguments):
    (last_attempt_id,) = lab.column("SELECT max(attempt_id) FROM attempts")
    versions, standings = lab.sql(VERSIONS_QUERY), {tuple(row.values()) for row in lab.sql(STANDINGS_QUERY)}
    result = lab.call("run", *arguments)
    query = """SELECT DISTINCT a.attempt_id, a.stage, a.status, j.held_out
        FROM attempts a JOIN jobs j ON j.job_id = a.job_id WHERE a.attempt_id > :last"""
    return StudyRun(
        result,
        attempts=lab.sql(query, last=last_attempt_id),
        results=lab.sql("SELECT * FROM results WHERE study = :study", study=study),
        versions_changed=lab.sql(VERSIONS_QUERY) != versions,
        standings_lost=list(standings - {tuple(row.values()) for row in lab.sql(STANDINGS_QUERY)}),
    )


def assert_resumed(study_run):
    assert study_run.cli_result.code == 0, study_run.cli_result.text
    assert not study_run.versions_changed, study_run.cli_result.text
    assert study_run.standings_lost == []
    assert [attempt for attempt in study_run.attempts if not attempt["held_out"]] == []


def assert_same_results(actual_rows, table, tolerance):
    def index_by_name(rows):
        rows_by_key = {(row["stage"], row["name"], row["labels"]): row for row in rows}
        assert len(rows_by_key) == len(rows)
        return rows_by_key

    def extract_numbers(row):
        return {column: row[column] for column in ("estimate", "low", "high")} | json.loads(row["by_seed"])

    def is_close(new, old_value):
        return (
            new is old_value
            if None in (new, old_value)
            else math.isclose(new, old_value, rel_tol=tolerance, abs_tol=tolerance)
        )

    actual, expected = index_by_name(actual_rows), index_by_name(transpose_table(table))
    assert actual.keys() == expected.keys()
    for key, old in expected.items():
        # Release 1 recorded neither column.
        caveats = [column for column in ("reasons", "remarks") if column in old]
        for column in ("standing", "n", "missing", "verdict", "primary_rank", *caveats):
            assert actual[key][column] == old[column], (key, column)
        if old["name"] not in TIMING_RESULTS:
            new, old_numbers = extract_numbers(actual[key]), extract_numbers(old)
            assert new.keys() == old_numbers.keys() and all(
                is_close(new[n], old_numbers[n]) for n in old_numbers
            ), (key, new, old_numbers)


def assert_same_claims(rows, table, tolerance):
    """Compare rows of the view `claims` with the recorded `table`, in every recorded column."""
    actual = {row["name"]: row for row in rows}
    assert actual.keys() == set(table["name"])
    for expected in transpose_table(table):
        row, name = actual[expected["name"]], expected["name"]
        del expected["result_id"]  # It depends on the order in which jobs commit.
        values = [(column, row[column], value) for column, value in expected.items() if column != "by_seed"]
        by_seed, expected_by_seed = json.loads(row["by_seed"]), json.loads(expected["by_seed"])
        assert by_seed.keys() == expected_by_seed.keys(), name
        values += [(seed, by_seed[seed], value) for seed, value in expected_by_seed.items()]
        for key, new, old in values:
            is_float = isinstance(old, float)
            assert new == (pytest.approx(old, rel=tolerance, abs=tolerance) if is_float else old), (name, key)


def count_remaining_jobs(lab, *arguments):
    return {row["stage"]: row["to_do"] for row in lab.json("plan", *arguments)}
