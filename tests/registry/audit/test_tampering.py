"""The audit detects changes that were made while the database's triggers were disabled."""

import json
import shutil
from contextlib import contextmanager

import pytest

from registry.db import ledger, schema
from registry.formats.events import GENESIS_HASH, hash_event
from registry.integrity.hash_chain import find_ledger_problems
from tests.registry import toy
from tests.registry.conftest import populate_every_table
from tests.shared import shared_study

TABLES = schema.LEDGER_TABLES
# No result depends on these tables: they hold the settings that `run` reuses, and the spending.
NON_SCIENTIFIC_TABLES = {"origin", "registration", "budget", "meter", "rehearsal"}
TABLES_UNUSED_BY_TOY = {"prior_opening", "caveat", "read_file", "written_file"}
TABLES_UNUSED_BY_TOY |= {"score", "trial", "saved_file", "claim", "claim_result", "claim_input"}


@shared_study
def get_fully_populated_lab(lab):
    populate_every_table(lab)


@pytest.fixture(scope="module")
def lab(new_lab, tmp_path_factory):
    return get_fully_populated_lab(tmp_path_factory, new_lab)


@pytest.fixture(scope="module")
def sqlite_lab(tmp_path_factory):
    return get_fully_populated_lab(tmp_path_factory)


@pytest.fixture(scope="module")
def opened_registry(lab):
    with lab.open_registry() as opened:
        yield opened


@contextmanager
def disable_triggers(lab, *tables):
    with lab.client() as client:
        triggers = []
        if lab.is_postgres:
            client.execute("SET session_replication_role = replica")
        else:
            client.execute("PRAGMA synchronous = OFF")
            cursor = client.execute("SELECT name, sql, tbl_name FROM sqlite_master WHERE type = 'trigger'")
            triggers = [(name, sql) for name, sql, table in cursor.fetchall() if table in tables]
        for name, _ in triggers:
            client.execute(f"DROP TRIGGER {name}")
        yield client
        for _, sql in triggers:
            client.execute(sql)


@contextmanager
def tamper_with_table(lab, table_name, statement):
    """Run `statement` on the table with its triggers disabled, and restore the table's rows on exit."""
    with disable_triggers(lab, table_name) as client:
        saved_rows = client.execute(f"SELECT * FROM {table_name}").fetchall()
        assert client.execute(statement).rowcount
    try:
        yield
    finally:
        with disable_triggers(lab, table_name) as client:
            client.execute(f"DELETE FROM {table_name}")
            placeholders = ", ".join(["%s" if lab.is_postgres else "?"] * len(saved_rows[0]))
            client.cursor().executemany(f"INSERT INTO {table_name} VALUES ({placeholders})", saved_rows)


def list_failed_checks(lab, *args):
    result = lab.call("audit", *args, "--format", "json")
    failed_rows = [row for row in json.loads(result.out) if not row["ok"]]
    assert result.code == bool(failed_rows)
    return failed_rows


def build_last_row_condition(table):
    if table is schema.event:
        return "id = (SELECT max(id) FROM event)"
    return f"(event, seq) = (SELECT event, seq FROM {table.name} ORDER BY event DESC, seq DESC LIMIT 1)"


def format_table_mention(table):
    return "event " if table is schema.event else f"table {table.name},"


def assert_audit_names_table(lab, table):
    failed_rows = list_failed_checks(lab)
    matching_rows = [row for row in failed_rows if format_table_mention(table) in row["problem"]]
    assert matching_rows, failed_rows
    return " ".join(row["results"] for row in matching_rows)


def assert_ledger_check_names(registry, table):
    with registry.db.read() as connection:
        assert any(
            format_table_mention(table) in problem.message for problem in find_ledger_problems(connection)
        )


@pytest.mark.backend_specific
def test_the_untouched_registry_is_clean(lab):
    with tamper_with_table(lab, "result", "UPDATE result SET n = n"):
        assert list_failed_checks(lab) == []


def change_last_cell(lab, column):
    table, name = column.table, column.name
    new_value = (
        f"coalesce({name}, '') || 'x'" if column.type.python_type is str else f"coalesce({name}, 0) + 1000"
    )
    return tamper_with_table(
        lab,
        table.name,
        f"UPDATE {table.name} SET {name} = {new_value} WHERE {build_last_row_condition(table)}",
    )


def list_columns(*, last_marks=(), other_marks=()):
    """Every column as a parameter. The last column of each table gets `last_marks`."""
    return [
        pytest.param(column, id=str(column), marks=last_marks if column is columns[-1] else other_marks)
        for columns in (list(table.columns) for table in TABLES)
        for column in columns
    ]


@pytest.mark.parametrize("column", list_columns(last_marks=pytest.mark.backend_specific))
def test_the_ledger_check_finds_a_changed_cell(lab, opened_registry, column):
    with change_last_cell(lab, column):
        assert_ledger_check_names(opened_registry, column.table)


@pytest.mark.parametrize("column", list_columns(other_marks=pytest.mark.extended))
def test_the_whole_audit_survives_a_changed_cell_and_names_its_table(sqlite_lab, column):
    with change_last_cell(sqlite_lab, column):
        assert_audit_names_table(sqlite_lab, column.table)


@pytest.mark.parametrize("table", TABLES, ids=str)
def test_a_removed_row_is_caught(lab, table):
    with tamper_with_table(
        lab, table.name, f"DELETE FROM {table.name} WHERE {build_last_row_condition(table)}"
    ):
        affected_results = assert_audit_names_table(lab, table)
    # No result depends on the last rows of the certifying stages or of a failed attempt, nor on a verdict,
    # a note, or a deletion of checkpoints.
    tables_without_dependents = {"certificate", "timing", "policy", "look", "kept_file", "claim_result"}
    tables_without_dependents |= {"attempt_metric", "note", "recalled_opening", "given_up", "certified_risk"}
    if table.name not in NON_SCIENTIFIC_TABLES | tables_without_dependents:
        assert ("score (#" if table.name in TABLES_UNUSED_BY_TOY else "gain (#") in affected_results


@pytest.mark.parametrize("table", TABLES, ids=str)
def test_an_added_row_is_caught(lab, opened_registry, table):
    keys = {c.name for constraint in table.constraints for c in constraint.columns} - {"event"}
    cells = [
        c.name + ("" if c.name not in keys else " || 'x'" if c.type.python_type is str else " + 1000")
        for c in table.columns
    ]
    condition = build_last_row_condition(table)
    copy = f"INSERT INTO {table.name} SELECT {', '.join(cells)} FROM {table.name} WHERE {condition}"
    with tamper_with_table(lab, table.name, copy):
        assert_ledger_check_names(opened_registry, table)


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(part, marks=pytest.mark.extended) for part in range(1, 8))]
)
def test_every_changed_or_missing_stored_file_is_caught(lab, part):
    stored_paths = sorted(lab.store.glob("??/*"))
    assert len(stored_paths) > 20
    for path in stored_paths[part::8]:
        content = path.read_bytes()
        for damage in (lambda p=path, c=content: p.write_bytes(c[:-1] + bytes([c[-1] ^ 1])), path.unlink):
            damage()
            toy_failures = list_failed_checks(lab, "toy")
            failed_rows = toy_failures or list_failed_checks(lab)
            path.write_bytes(content)
            assert [path.name in row["problem"] for row in failed_rows] == [True]
            is_unrelated_to_gain = any(
                word in failed_rows[0]["problem"] for word in ("_outcome", "certified.py")
            )
            assert "gain (#" in failed_rows[0]["results"] or is_unrelated_to_gain or not toy_failures


def test_only_the_results_downstream_of_the_damage_are_named(lab):
    with tamper_with_table(
        lab,
        "policy_outcome",
        f"UPDATE policy_outcome SET cost = 0.1 WHERE {build_last_row_condition(schema.policy_outcome)}",
    ):
        result = lab.call("audit")
    assert result.code == 1
    assert "a row changed in table policy_outcome" in result.out
    assert "commit toy: evaluate" in result.out
    assert "gain (#" in result.out
    assert "validation_accuracy" not in result.out


def rewrite_ledger(lab):
    """Recompute every event's digests and hash from the current rows, so that the ledger is valid."""
    with disable_triggers(lab, "event") as client:
        previous, placeholder = GENESIS_HASH, "%s" if lab.is_postgres else "?"
        for values in client.execute("SELECT * FROM event ORDER BY id").fetchall():
            event = dict(zip(schema.event.columns.keys(), values, strict=True))
            digests = {}
            for table in schema.SCIENTIFIC_TABLES:
                query = f"SELECT * FROM {table.name} WHERE event = {event['id']} ORDER BY seq"
                if rows := client.execute(query).fetchall():
                    digests[table.name] = ledger.compute_rows_digest(table, rows)
            event |= {
                "digests": json.dumps(digests, sort_keys=True, separators=(",", ":")),
                "previous": previous,
            }
            previous = hash_event(event)
            update = (
                "UPDATE event SET (digests, previous, sha256)"
                f" = ({placeholder}, {placeholder}, {placeholder}) WHERE id = {placeholder}"
            )
            client.execute(update, (event["digests"], event["previous"], previous, event["id"]))


@pytest.mark.parametrize(
    ("table", "change", "check"),
    [
        ("mask_outcome", "accuracy = 1", "Outcomes"),
        ("class_outcome", "harmed = 7", "Outcomes"),
        ("policy_outcome", "cost = 0.1", "Outcomes"),
        ("result", "low = 0.001", "Intervals"),
        ("score", "mean = 1", "Scores"),
        ("score", "name = 'z'", "Claims"),
        ("claim", "says = 'More'", "Claims"),
        ("claim_result", "verdict = 'opposite'", "Claims"),
        ("claim_result", "p_adjusted = 0.04", "Claims"),
        ("claim_result", "low = low + 0.001", "Claims"),
        ("claim_result", "standing = 'confirmatory', reasons = NULL, caveats = '[]'", "Claims"),
        ("certificate", "passed = 4", "Certificates"),
        ("policy", "spec = replace(spec, '[0,3,30,0]', '[0,30,30,0]')", "Certificates"),
        ("metric", "value = 0", "Freezes"),
    ],
)
def test_stored_values_are_recomputed_even_under_a_rewritten_ledger(lab, table, change, check):
    head = lab.json("audit")[0]["head"]
    with tamper_with_table(lab, table, f"UPDATE {table} SET {change}"):
        rewrite_ledger(lab)
        failed_checks = {row["check"] for row in list_failed_checks(lab, "--head", head)}
    rewrite_ledger(lab)
    assert {check, "Kept head"} <= failed_checks
    assert not {"Ledger", "Rows"} & failed_checks
    assert list_failed_checks(lab, "--head", head[:12].upper()) == []


def test_only_the_store_and_a_kept_head_catch_a_cleanly_shortened_ledger(study):
    study.ok("run", "toy.toml")
    earlier = study.json("audit")[0]["head"]
    (last,) = study.column("SELECT max(event_id) FROM events")
    study.ok("run", "toy", "--open")
    head = study.json("audit", "--head", earlier)[0]["head"]
    with disable_triggers(study, *(table.name for table in TABLES)) as client:
        for table in TABLES:
            client.execute(f"DELETE FROM {table.name} WHERE {table.columns.keys()[0]} > {last}")
    assert [row["check"] for row in list_failed_checks(study)] == ["Openings"]
    shutil.rmtree(study.store / "openings")
    assert list_failed_checks(study) == []
    assert "shortened or rewritten" in list_failed_checks(study, "--head", head)[0]["problem"]


@pytest.mark.backend_specific
def test_missing_disabled_and_no_op_triggers_are_reported(study):
    study.ok("run", "toy.toml")
    with study.client() as client:
        if study.is_postgres:
            client.execute("DROP TRIGGER result_change ON result")
            client.execute("ALTER TABLE policy DISABLE TRIGGER policy_insert")
            no_op_definition = "RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RETURN NULL; END$$"
            client.execute(f"CREATE OR REPLACE FUNCTION sealbook_metric_insert() {no_op_definition}")
        else:
            for name in ("result_delete", "policy_insert", "metric_insert"):
                client.execute(f"DROP TRIGGER {name}")
            client.execute("CREATE TRIGGER metric_insert BEFORE INSERT ON metric BEGIN SELECT 1; END")
        messages = " ".join(row["problem"] for row in list_failed_checks(study))
        assert all(
            word in messages
            for word in ("trigger result_", "policy_insert is missing", "metric_insert has been")
        )
        client.execute("DROP VIEW spend")
    assert "spend is missing" in list_failed_checks(study)[0]["problem"]


@pytest.mark.parametrize("damage", ["row", "file"])
def test_damage_before_the_opening_keeps_the_split_sealed(study, damage):
    study.ok("run", "toy.toml")
    if damage == "row":
        with disable_triggers(study, "policy") as client:
            client.execute("""UPDATE policy SET spec = '{"arm":"narrow"}'""")
    else:
        next(study.store.rglob(study.column("SELECT sha256 FROM checkpoints")[0])).write_bytes(b"")
    result = study.call("run", "toy", "--open")
    assert (result.code, "no longer matches its freeze" in result.err) == (3, True)
    assert study.sql("SELECT * FROM openings") == []
    assert "gain" not in toy.get_standings(study)
