"""Schema revisions. Opening a registry only checks its revision; `sealbook upgrade` migrates it.

Revision IDs are read from the migration file names, so that opening a registry does not import Alembic.
"""

import pkgutil
import re
from importlib import import_module
from pathlib import Path

from sqlalchemy import Connection, column, inspect, select, table

from registry.db.engine import sqlite_file
from registry.db.engine.catalog import SchemaObject
from registry.db.engine.database import Database
from registry.errors import InputError
from registry.migrations import versions

VERSION_TABLE = "sealbook_revision"
_DDL_PATTERN = re.compile(r"(CREATE|DROP)(?: OR REPLACE)? (TRIGGER|VIEW|FUNCTION)(?: IF EXISTS)? (\w+)")


def list_known_revisions() -> list[str]:
    """Return the IDs of this release's schema revisions, oldest first."""
    return [name.partition("_")[0] for name in _list_migration_modules()]


def get_latest_revision() -> str:
    """Return the ID of this release's newest schema revision."""
    return list_known_revisions()[-1]


def get_expected_schema_definitions(dialect: str) -> dict[SchemaObject, str]:
    """Return the SQL of each trigger, view and function that a fully migrated database should have.

    The result can be compared with that of `get_actual_schema_definitions`, which reads the actual database.

    Args:
        dialect: The SQLAlchemy dialect name, such as "sqlite".
    """
    definitions: dict[SchemaObject, str] = {}
    for module_name in _list_migration_modules():
        for statement in import_module(f"{versions.__name__}.{module_name}").definitions(dialect):
            if match := _DDL_PATTERN.match(statement):
                verb, kind, name = match.groups()
                schema_object = SchemaObject(kind.lower(), name)
                if verb == "DROP":
                    definitions.pop(schema_object, None)
                else:
                    definitions[schema_object] = statement.split("$$")[1] if kind == "FUNCTION" else statement
    return definitions


def get_current_revision(connection: Connection) -> str | None:
    """Return the database's schema revision, or None if the database contains no registry."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return str(connection.scalar(select(table(VERSION_TABLE, column("version_num")))))


def require_known_revision(revision: str, database: Database) -> None:
    """Raise `InputError` if the schema `revision` of `database` is from a newer Sealbook release."""
    if revision not in list_known_revisions():
        raise InputError(
            f"{database.location} was written by a newer Sealbook (schema {revision}; this one knows up to "
            f"{get_latest_revision()}).\nInstall the newer release."
        )


def require_latest_revision(revision: str, database: Database) -> None:
    """Raise `InputError` unless `revision`, the schema revision of `database`, is this release's newest."""
    require_known_revision(revision, database)
    if revision != get_latest_revision():
        raise InputError(
            f"{database.location} has the older schema {revision}; "
            f"this Sealbook needs {get_latest_revision()}.\n"
            "Back it up (for SQLite, copy its directory), then run `sealbook upgrade`."
        )


def apply_migrations(connection: Connection) -> None:
    """Apply the missing revisions inside the caller's transaction, so that a failure rolls them back."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", str(Path(versions.__path__[0]).parent).replace("%", "%%"))
    command.upgrade(config, get_latest_revision())


def upgrade_schema(database: Database) -> tuple[str, str]:
    """Migrate `database` to the newest schema revision. Return the revision IDs before and after.

    Raises:
        InputError: The database has no registry, a newer release wrote it, or the SQLite library is too old.
        RefusedError: The SQLite file is on a network mount.
    """
    database.location.require_local_disk()
    if database.is_sqlite:
        sqlite_file.require_supported_sqlite()
    with database.write() as connection:
        if (old_revision := get_current_revision(connection)) is None:
            raise InputError(f"There is no registry at {database.location}.")
        require_known_revision(old_revision, database)
        apply_migrations(connection)
    return old_revision, get_latest_revision()


def _list_migration_modules() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(versions.__path__))
