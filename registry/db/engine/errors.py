"""Translation of the database drivers' exceptions into Sealbook errors."""

import re

from registry.db.engine import sqlite_file
from registry.db.engine.location import DatabaseLocation
from registry.errors import InputError, RefusedError, SealbookError

_TRIGGER_PREFIX = "sealbook: "
# A failed login has no SQLSTATE, so the permanent failures, which a retry cannot fix, are matched by text.
_LOGIN_FAILURE = re.compile(
    "authentication failed|no password supplied|does not exist|pg_hba|permission denied"
    "|no such (database|user)|unsupported startup parameter"  # PgBouncer's
)
_NOT_PERMITTED, _READ_ONLY, _DISK_FULL = "42501", "25006", "53100"
_DISCONNECTED = ("08", "57P", "25P03")


class DatabaseError(SealbookError):
    """An operation on the registry's database failed. The cause is not the user's code in a job."""


class UnreachableError(DatabaseError):
    """The database server is down or dropped the connection."""


class ReconnectTimeoutError(UnreachableError):
    """The server stayed unreachable for the whole reconnect timeout."""


def translate_driver_error(error: BaseException, location: DatabaseLocation) -> SealbookError:
    """Convert `error`, which the database driver raised, to a Sealbook error with a message for the user.

    Args:
        location: The database that was being accessed.
    """
    message = location.redact_password(str(error).strip().partition("\n")[0])
    if message.startswith(_TRIGGER_PREFIX):
        return RefusedError(message.removeprefix(_TRIGGER_PREFIX))
    if location.file:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_NOTADB":
            return InputError(f"{location} is not a SQLite database.")
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
            return DatabaseError(
                f"the database {location} reports: {message}.\n"
                "Restore it from a backup, or import an archive, and keep the store as it is."
            )
        if sqlite_file.is_filesystem_error(error):
            return DatabaseError(
                f"cannot use {location}: {sqlite_file.describe_filesystem_error(location.file, error)}"
            )
    elif (sqlstate := getattr(error, "sqlstate", None)) == _NOT_PERMITTED:
        return RefusedError(f"{location} reports: {message}.\nUse a role that has this right.")
    elif sqlstate == _READ_ONLY:
        return DatabaseError(f"{location} is read-only: {message}.\nCommands that only read still work.")
    elif sqlstate == _DISK_FULL:
        return DatabaseError(
            f"the disk of the server {location} is full: {message}.\n"
            "Free some space there, and repeat the command."
        )
    elif sqlstate.startswith(_DISCONNECTED) if sqlstate else _is_operational_error(error):
        error_class = DatabaseError if _LOGIN_FAILURE.search(message) else UnreachableError
        return error_class(f"cannot reach {location}: {message}")
    return DatabaseError(f"the database {location} reports: {message}")


def _is_operational_error(error: BaseException) -> bool:
    """Return whether `error` is an `OperationalError`, or a subclass such as `ConnectionTimeout`.

    Classes are matched by name because psycopg is optional.
    """
    return any(base.__name__ == "OperationalError" for base in type(error).__mro__)


def make_concurrent_change_error(location: DatabaseLocation) -> SealbookError:
    """Return the error for a SQLite file that changed while it was being read without a lock."""
    return DatabaseError(
        f"{location} changed while it was read, and this user cannot lock it.\nRepeat the command."
    )
