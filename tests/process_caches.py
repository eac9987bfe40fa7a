"""Caches for work that every real command repeats, and that a test process does once.

The tests run thousands of commands in one process. Commands in subprocesses do not use these caches.
"""

from functools import cache, partial

import typer

from registry.db.engine import database, revisions

# Typer builds the whole tree of commands for each invocation.
get_cached_command = cache(typer.main.get_command)


class _CompiledStatementCache(dict):
    """A cache keyed by dialect name. SQLAlchemy's keys start with a per-engine dialect instance."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


def share_compiled_statements():
    """Share one statement cache. SQLAlchemy has one per engine, and each command opens an engine."""
    options = {"compiled_cache": _CompiledStatementCache()}
    database.create_engine = partial(database.create_engine, execution_options=options)


def share_sqlite_schema():
    """Migrate only the first empty SQLite database with Alembic, and replay its DDL in later ones."""
    migrate, statements_by_revision = revisions.apply_migrations, {}

    def list_statements(connection):
        query = "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY rowid"
        return connection.exec_driver_sql(query).scalars().all()

    def migrate_or_replay(connection):
        revision = revisions.get_latest_revision()
        if connection.dialect.name != "sqlite" or list_statements(connection):
            migrate(connection)
        elif revision in statements_by_revision:
            for statement in statements_by_revision[revision]:
                connection.exec_driver_sql(statement)
        else:
            migrate(connection)
            stamp = f"INSERT INTO {revisions.VERSION_TABLE} VALUES ('{revision}')"
            statements_by_revision[revision] = [*list_statements(connection), stamp]

    revisions.apply_migrations = migrate_or_replay
