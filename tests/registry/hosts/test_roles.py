"""The roles exactly as docs/lab.md sets them up."""

import re
from pathlib import Path

import pytest

from tests.lab import Lab
from tests.registry import toy
from tests.registry.inline import run_jobs_inline

PAGE = (Path(__file__).parents[3] / "docs" / "lab.md").read_text()


@pytest.fixture(scope="module")
def role_labs(restartable_postgres, tmp_path_factory):
    roles, grants = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
    for statement in roles.splitlines():
        restartable_postgres.execute(statement)
    directory, address = tmp_path_factory.mktemp("roles"), restartable_postgres.url("lab")
    owner, runner, analyst = (
        Lab(directory, address.replace("sealbook@", f"{user}:change-me@"))
        for user in ("lab_owner", "runner1", "analyst1")
    )
    owner.ok("budget", "set", "gpus", "--cap", "500", "--hourly", "2.25")
    with owner.client() as client:
        client.execute(grants)
    with run_jobs_inline():
        toy.write_study(runner, certified=True).ok("run", "toy.toml", "--open", "--budget", "gpus")
    return runner, analyst


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE result SET estimate = 1",
        "DELETE FROM event",
        "TRUNCATE opening",
        "ALTER TABLE result DISABLE TRIGGER USER",
        "DROP VIEW results",
        "SET session_replication_role = replica",
        "CREATE TEMP TABLE event (id bigint)",
        "UPDATE setting SET value = 'elsewhere'",
    ],
)
def test_neither_role_can_change_the_record_or_its_guards(role_labs, statement):
    import psycopg

    for lab in role_labs:
        with lab.client() as client, pytest.raises(psycopg.errors.InsufficientPrivilege):
            client.execute(statement)


def test_an_analyst_can_read_audit_and_export_but_not_run(role_labs):
    _, analyst = role_labs
    assert "confirmatory" in analyst.ok("results", "toy")
    for command in (
        ["status"],
        ["audit"],
        ["why", "1"],
        ["export", "-o", "lab.zip"],
        ["sql", "SELECT * FROM jobs"],
    ):
        analyst.ok(*command)
    with run_jobs_inline():
        for command in (["run", "toy", "--as", "mine"], ["budget", "meter", "gpus", "1"]):
            result = analyst.call(*command)
            assert result.code == 3 and "permission denied" in result.err and "change-me" not in result.text
