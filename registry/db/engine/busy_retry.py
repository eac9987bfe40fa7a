"""Retries for acquiring SQLite's write lock, which a series of long commits may hold past any timeout."""

from pathlib import Path

from sqlalchemy import Connection
from sqlalchemy.exc import OperationalError


def begin_transaction(connection: Connection, statement: str, file: Path | None) -> None:
    """Execute the BEGIN `statement`, and retry it while another connection is actively writing to SQLite.

    After a lock timeout (SQLITE_BUSY), the statement is retried if the write-ahead log changed during the
    wait. Otherwise the error is raised.

    Args:
        file: The SQLite database file. Pass None for Postgres, which queues lock requests and needs no retry.
    """
    while True:
        previous_stat = _stat_wal_file(file)
        try:
            connection.exec_driver_sql(statement).close()
            return
        except OperationalError as error:
            if (
                getattr(error.orig, "sqlite_errorname", "") != "SQLITE_BUSY"
                or _stat_wal_file(file) == previous_stat
            ):
                raise


def _stat_wal_file(file: Path | None) -> tuple[int, int] | None:
    """Return the mtime and size of the write-ahead log of the SQLite `file`, or None if unreadable.

    A change in these values shows that a writer is active, because a long transaction writes to the log well
    before it commits.
    """
    try:
        status = Path(f"{file}-wal").stat() if file else None
    except OSError:
        return None
    return (status.st_mtime_ns, status.st_size) if status else None
