"""Queries on the database's system catalog: its tables, triggers, views and functions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection, Text, cast, column, func, inspect, literal, null, select, table, union_all

from registry.db import schema

_PRIVATE_VIEWS = {"attempt_state", "clock", "named_version", "study_job"}
_sqlite_master = table("sqlite_master", *map(column, ("type", "name", "sql")))
_pg_trigger = table("pg_trigger", *map(column, ("tgname", "tgenabled", "tgqual", "tgrelid")))
_pg_class = table("pg_class", *map(column, ("oid", "relname", "relkind")))
_pg_proc = table("pg_proc", *map(column, ("oid", "proname", "prosrc")))


@dataclass(frozen=True)
class SchemaObject:
    """The kind and name of a trigger, view or function in the database."""

    kind: str  # "trigger", "view" or "function"
    name: str


def get_table_and_view_names(connection: Connection) -> set[str]:
    """Return the names of all tables and views in the database."""
    inspector = inspect(connection)
    return {*inspector.get_table_names(), *inspector.get_view_names()}


def get_public_view_columns(connection: Connection) -> dict[str, list[str]]:
    """Return the column names of each SQL view that is meant for users' queries, by view name.

    Sealbook's internal views are omitted. Views that users created are included.
    """
    inspector = inspect(connection)
    names = sorted(set(inspector.get_view_names()) - _PRIVATE_VIEWS)
    return {name: [view_column["name"] for view_column in inspector.get_columns(name)] for name in names}


def get_actual_schema_definitions(connection: Connection) -> dict[SchemaObject, str | None]:
    """Return the SQL text of each view, function and enabled trigger in the database.

    On SQLite the text is the whole CREATE statement. On Postgres it is the body for a function, and None for
    a trigger or view, since Postgres rewrites their text.
    """
    if connection.dialect.name == "sqlite":
        rows = connection.execute(select(_sqlite_master))
    else:
        trigger, relation, function = _pg_trigger.c, _pg_class.c, _pg_proc.c
        always_fires = cast(trigger.tgenabled, Text).in_(["O", "A"]) & trigger.tgqual.is_(None)
        rows = connection.execute(
            union_all(
                select(literal("function"), function.proname, function.prosrc).where(
                    func.starts_with(function.proname, "sealbook_"), func.pg_function_is_visible(function.oid)
                ),
                select(literal("trigger"), trigger.tgname, null()).where(
                    always_fires, func.pg_table_is_visible(trigger.tgrelid)
                ),
                select(literal("view"), relation.relname, null()).where(
                    cast(relation.relkind, Text) == "v", func.pg_table_is_visible(relation.oid)
                ),
            )
        )
    return {SchemaObject(kind, name): text for kind, name, text in rows}


def create_tables_without_triggers(connection: Connection) -> None:
    """Create the registry's tables without triggers or views, for a temporary copy of exported rows."""
    schema.metadata.create_all(connection)


@contextmanager
def disable_triggers(connection: Connection) -> Iterator[None]:
    """Disable the database's triggers inside the `with` block, so that an exported registry can be imported.

    The triggers would reject the imported rows, because they accept rows only in the order in which a running
    study writes them. Use this only inside the transaction that creates the tables, so that no other
    connection sees the tables without their triggers.
    """
    if connection.dialect.name == "sqlite":
        triggers = {
            schema_object.name: str(sql)
            for schema_object, sql in get_actual_schema_definitions(connection).items()
            if schema_object.kind == "trigger"
        }
        disable_statements = [f"DROP TRIGGER {name}" for name in triggers]
        enable_statements = list(triggers.values())
    else:
        names = [ledger_table.name for ledger_table in schema.LEDGER_TABLES]
        disable_statements = [f"ALTER TABLE {name} DISABLE TRIGGER USER" for name in names]
        enable_statements = [
            *(f"ALTER TABLE {name} ENABLE TRIGGER USER" for name in names),
            f"ANALYZE {', '.join(names)}",
        ]
    for statement in disable_statements:
        connection.exec_driver_sql(statement)
    yield
    for statement in enable_statements:
        connection.exec_driver_sql(statement)
