"""What most revisions do when they are applied."""

from collections.abc import Callable, Iterable

from sqlalchemy import Connection

from registry.migrations.tables import NewTables


def create(new: NewTables, definitions: Callable[[str], Iterable[str]]) -> None:
    """Create a revision's tables, and then run the statements that it gives for this database."""
    new.metadata.create_all(_connection(), checkfirst=False)
    execute(definitions(_connection().dialect.name))


def execute(statements: Iterable[str]) -> None:
    for statement in statements:
        _connection().exec_driver_sql(statement, execution_options={"no_parameters": True})


def _connection() -> Connection:
    from alembic import op  # here, because the audit imports every revision and should not wait for Alembic

    return op.get_bind()
