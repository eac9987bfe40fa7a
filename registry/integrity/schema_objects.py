"""Checks that the database still has the tables, triggers and views that its migrations created."""

from sqlalchemy import Connection

from registry.db import schema
from registry.db.engine import catalog, revisions
from registry.integrity.checks import Check, Problem


def check_schema_objects(connection: Connection) -> Check:
    """Check that every trigger, view and function of the migrations is present, enabled and unchanged."""
    check, active = Check("Guards", "triggers and views"), catalog.get_actual_schema_definitions(connection)
    for schema_object, expected in revisions.get_expected_schema_definitions(connection.dialect.name).items():
        check.count += schema_object.kind != "function"
        if schema_object not in active:
            check.problems.append(
                Problem(f"{schema_object.kind} {schema_object.name} is missing or disabled")
            )
        elif active[schema_object] not in (None, expected):
            check.problems.append(Problem(f"{schema_object.kind} {schema_object.name} has been changed"))
    return check


def find_missing_relations(connection: Connection) -> list[Problem]:
    """Return a `Problem` for each table or view of the schema that the database lacks.

    Call this before the other integrity checks, which query those tables and views.
    """
    definitions = revisions.get_expected_schema_definitions(connection.dialect.name)
    expected = {*schema.metadata.tables, *(view.name for view in definitions if view.kind == "view")}
    missing = expected - catalog.get_table_and_view_names(connection)
    return [Problem(f"table or view {name} is missing") for name in sorted(missing)]
