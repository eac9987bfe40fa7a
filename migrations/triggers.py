"""Turning rules into the triggers with which the database enforces them, against any client.

Each rule is a condition on the row `new`, written once for both databases. Released revisions use this
module, so what it makes for them must never change.
"""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import Table, UniqueConstraint

from registry.migrations.tables import NewTables

Rule = tuple[str, str]  # when to refuse, and what to say

APPEND_ONLY = "scientific rows are append-only"
UNOPENED = "no held-out outcome without an opening"

_UNCLEARED = "NOT EXISTS (SELECT 1 FROM clearance c WHERE c.job_id = new.job_id)"
SEALED_JOB: Rule = (
    f"EXISTS (SELECT 1 FROM job j WHERE j.id = new.job_id AND j.sealed = 1) AND {_UNCLEARED}",
    UNOPENED,
)
SEALED_SPLIT: Rule = (
    "EXISTS (SELECT 1 FROM member m JOIN split s ON s.version_id = m.version_id "
    f"WHERE m.job_id = new.job_id AND s.name = new.split AND s.held_out = 1) AND {_UNCLEARED}",
    UNOPENED,
)
FROZEN_VERSION: Rule = (
    "EXISTS (SELECT 1 FROM manifest f WHERE f.version_id = new.version_id)",
    "a frozen version cannot change",
)
_NOT_RUNNING: Rule = (
    "NOT EXISTS (SELECT 1 FROM lease l WHERE l.job_id = new.job_id)",
    "only a running attempt can write rows for a job",
)
# An event is written after its rows, so a row whose event exists already is being added afterwards.
_LATE: Rule = ("EXISTS (SELECT 1 FROM event e WHERE e.id = new.event)", APPEND_ONLY)


def for_tables(new: NewTables, dialect: str, table_rules: Mapping[str, Sequence[Rule]]) -> Iterator[str]:
    """The triggers of a revision's scientific tables: the usual ones, and `table_rules` by table name."""
    for table in new.scientific_tables:
        as_output = [SEALED_JOB, _NOT_RUNNING] if table in new.output_tables else []
        keys = sorted(c.columns.keys() for c in table.constraints if isinstance(c, UniqueConstraint))
        yield from append_only(table, dialect, [*table_rules.get(table.name, ()), *as_output, _LATE], keys)


def append_only(table: Table, dialect: str, rules: Sequence[Rule], keys: list[list[str]]) -> Iterator[str]:
    """Triggers that refuse every change, and any new row that breaks a rule or repeats one of the `keys`."""
    return _sqlite(table.name, rules, keys) if dialect == "sqlite" else _postgres(table, rules)


def postgres_function(name: str, body: str) -> str:
    return f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body} RETURN NULL; END$$"


def _sqlite(name: str, rules: Sequence[Rule], keys: list[list[str]]) -> Iterator[str]:
    # REPLACE deletes the row in its way without firing delete triggers, so a clash is refused beforehand.
    for key in keys:
        same = " AND ".join(f"t.{column} = new.{column}" for column in key)
        rules = [*rules, (f"EXISTS (SELECT 1 FROM {name} t WHERE {same})", APPEND_ONLY)]
    checks = " ".join(f"SELECT RAISE(ABORT, 'sealbook: {message}') WHERE {when};" for when, message in rules)
    yield f"CREATE TRIGGER {name}_insert BEFORE INSERT ON {name} BEGIN {checks} END"
    for verb in ("update", "delete"):
        yield (
            f"CREATE TRIGGER {name}_{verb} BEFORE {verb.upper()} ON {name} "
            f"BEGIN SELECT RAISE(ABORT, 'sealbook: {APPEND_ONLY}'); END"
        )


def _postgres(table: Table, rules: Sequence[Rule]) -> Iterator[str]:
    name = table.name
    yield (
        f"CREATE TRIGGER {name}_change BEFORE UPDATE OR DELETE OR TRUNCATE ON {name} "
        "FOR EACH STATEMENT EXECUTE FUNCTION sealbook_append_only()"
    )
    if rules:
        # The rules run once per statement, over the distinct values that they read, so a large batch of rows
        # costs little more than one row.
        read = ", ".join(c.name for c in table.columns if any(f"new.{c.name}" in when for when, _ in rules))
        cases = " ".join(f"WHEN {when.replace('new.', 'added.')} THEN '{message}'" for when, message in rules)
        yield postgres_function(
            f"sealbook_{name}_insert",
            f"DECLARE added record; broken text; BEGIN FOR added IN SELECT DISTINCT {read} FROM batch LOOP "
            f"broken := CASE {cases} END; "
            "IF broken IS NOT NULL THEN RAISE EXCEPTION USING MESSAGE = 'sealbook: ' || broken; END IF; "
            "END LOOP; END;",
        )
        yield (
            f"CREATE TRIGGER {name}_insert AFTER INSERT ON {name} REFERENCING NEW TABLE AS batch "
            f"FOR EACH STATEMENT EXECUTE FUNCTION sealbook_{name}_insert()"
        )
