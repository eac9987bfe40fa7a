"""What the database refuses of a plain SQL client, and of `sealbook sql`."""

import pytest

from registry.db import schema
from tests.lab import Lab
from tests.registry import toy
from tests.registry.conftest import populate_every_table
from tests.registry.inline import run_jobs_inline

TABLES = [schema.event, *schema.SCIENTIFIC_TABLES]


@pytest.fixture(scope="module")
def frozen_lab(new_lab, tmp_path_factory):
    lab = toy.write_study(new_lab(tmp_path_factory.mktemp("frozen")))
    with run_jobs_inline():
        lab.ok("run", "toy.toml")
    return lab


@pytest.fixture(scope="module")
def populated_registry(new_lab, tmp_path_factory):
    return populate_every_table(new_lab(tmp_path_factory.mktemp("full")))


def assert_statement_refused(client, statement, message):
    with pytest.raises(Exception, match=message):
        client.execute(statement)


def build_insert_statement(table, **values):
    """Return an INSERT of a plausible row into `table`, under an event ID that is not in the ledger."""
    defaults = {c.name: "x" if c.type.python_type is str else 1 for c in table.columns if not c.nullable}
    row = defaults | {key: 10_000 for key in ("event", "id") if key in defaults} | values
    return f"INSERT INTO {table.name} ({', '.join(row)}) VALUES ({', '.join(map(repr, row.values()))})"


def get_job_id(lab, stage):
    return lab.column("SELECT job_id FROM jobs WHERE study = 'toy' AND stage = :s", s=stage)[0]


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_no_scientific_row_can_be_changed_or_removed(populated_registry, table):
    name, columns = table.name, table.columns.keys()
    with populated_registry.client() as client:
        before = client.execute(f"SELECT * FROM {name} ORDER BY 1, 2").fetchall()
        assert before, "the fixture must fill every table"
        assert_statement_refused(client, f"UPDATE {name} SET {columns[-1]} = {columns[-1]}", "append-only")
        assert_statement_refused(client, f"DELETE FROM {name}", "append-only")
        if populated_registry.is_postgres:
            assert_statement_refused(client, f"TRUNCATE {name} CASCADE", "append-only")
            upsert = (
                f"ON CONFLICT ON CONSTRAINT {name}_pkey DO UPDATE SET {columns[-1]} = excluded.{columns[-1]}"
            )
            assert_statement_refused(
                client, f"INSERT INTO {name} SELECT * FROM {name} {upsert}", "append-only"
            )
        else:
            assert_statement_refused(client, f"REPLACE INTO {name} SELECT * FROM {name}", "sealbook: ")
            if len(table.constraints) > 1:  # under a new event, which clashes only on a unique key
                other_columns = ", ".join(columns[1:])
                assert_statement_refused(
                    client,
                    f"REPLACE INTO {name} SELECT event + 10000, {other_columns} FROM {name}",
                    "sealbook: ",
                )
        assert client.execute(f"SELECT * FROM {name} ORDER BY 1, 2").fetchall() == before


@pytest.mark.parametrize("table", schema.OUTPUT_TABLES, ids=lambda table: table.name)
def test_a_finished_job_takes_no_more_rows(populated_registry, table):
    with populated_registry.client() as client:
        assert_statement_refused(
            client,
            build_insert_statement(table, job_id=get_job_id(populated_registry, "evaluate")),
            "running attempt|after the freeze",
        )


@pytest.mark.parametrize("table", [schema.mask_outcome, schema.class_outcome, schema.policy_outcome], ids=str)
@pytest.mark.parametrize("stage", ["evaluate", "train"])
def test_no_held_out_outcome_without_an_opening(frozen_lab, table, stage):
    with frozen_lab.client() as client:
        assert_statement_refused(
            client,
            build_insert_statement(table, job_id=get_job_id(frozen_lab, stage), split="test"),
            "without an opening",
        )


@pytest.mark.parametrize("table", [schema.metric, schema.result, schema.saved, schema.attempt], ids=str)
def test_a_sealed_job_can_neither_start_nor_write(frozen_lab, table):
    with frozen_lab.client() as client:
        assert_statement_refused(
            client,
            build_insert_statement(table, job_id=get_job_id(frozen_lab, "summary")),
            "without an opening",
        )
        assert_statement_refused(
            client,
            build_insert_statement(schema.clearance, job_id=get_job_id(frozen_lab, "summary")),
            "without an opening",
        )


def test_a_frozen_version_takes_no_new_policy_job_or_claim(frozen_lab):
    with frozen_lab.client() as client:
        for stage in ("choose", "evaluate"):
            assert_statement_refused(
                client,
                build_insert_statement(schema.policy, job_id=get_job_id(frozen_lab, stage)),
                "after the freeze",
            )
        assert_statement_refused(client, build_insert_statement(schema.member, rehearsed=0), "frozen version")
        assert_statement_refused(client, build_insert_statement(schema.primary_name), "frozen version")
        assert_statement_refused(
            client, build_insert_statement(schema.opening, version_id=99), "without a freeze"
        )


def test_a_function_that_postgres_lets_write_in_a_read_only_transaction_leaves_nothing(postgres, tmp_path):
    lab = Lab(tmp_path, postgres.create())
    with lab.open_registry():
        lab.call("sql", "SELECT lo_create(0)")
    assert lab.sql("SELECT * FROM pg_largeobject_metadata") == []


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM lease",
        "/* a comment */ INSERT INTO setting VALUES ('a', 'b')",
        "WITH x AS (SELECT 1) INSERT INTO setting VALUES ('a', 'b')",
        "WITH x AS (INSERT INTO setting VALUES ('a', 'b') RETURNING 1) SELECT * FROM x",
        "SELECT 1; INSERT INTO setting VALUES ('a', 'b')",
        "SELECT 1; COMMIT; INSERT INTO setting VALUES ('a', 'b')",
        "SELECT * INTO copied FROM setting",
        "/**/ DROP VIEW results",
        "/**/ PRAGMA user_version = 7",
        "/**/ PRAGMA read_uncommitted = 1",
        "/**/ ATTACH 'other.db' AS other",
        "/**/ VACUUM INTO 'other.db'",
    ],
)
def test_the_sql_command_cannot_write(populated_registry, statement):
    result = populated_registry.call("sql", statement)
    assert result.code in (2, 3), result.text
    assert populated_registry.sql("SELECT * FROM setting WHERE name = 'a'") == []
    assert populated_registry.sql("SELECT * FROM results")
    assert not (populated_registry.directory / "other.db").exists()
