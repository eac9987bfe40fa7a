"""Opens SQLite files, including those in a read-only directory or on a full disk.

In WAL mode even a reader writes: it creates `-shm`, the index of the commits that are still in `-wal`. If
that fails, the file is opened in a read-only fallback mode that still sees those commits.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, event

from registry import disks
from registry.errors import InputError

# The first version with the `->>` operator, which protocols' tables and the manual's queries use.
MIN_SQLITE_VERSION = (3, 38, 0)
_FILESYSTEM_ERROR_CODES = (
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_FULL,
)
_READ_ACTIONS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_FALLBACK_KEY = "makeshift"

_FileStat = tuple[int, int, int] | None


@dataclass(frozen=True)
class _ReadOnlyFallback:
    """The state of a SQLite connection that was opened read-only because the file system allowed no write."""

    unlocked_files: dict[Path, _FileStat]  # the initial stat of each file that is read without a lock


class _SqliteConnection(sqlite3.Connection):
    fallback: _ReadOnlyFallback | None = None


def require_supported_sqlite() -> None:
    """Raise `InputError` if Python's SQLite library is older than `MIN_SQLITE_VERSION`."""
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        installed, required = (
            ".".join(map(str, version)) for version in (sqlite3.sqlite_version_info, MIN_SQLITE_VERSION[:2])
        )
        raise InputError(
            f"This Python uses SQLite {installed}, and a registry needs {required} or later.\n"
            "Use a Python with a newer SQLite, such as conda-forge's, or Postgres: "
            "--db postgresql://USER@HOST/DATABASE."
        )


def connect_sqlite(file: Path, lock_timeout: float, *, read_only: bool) -> sqlite3.Connection:
    """Open the SQLite database `file` and return the connection.

    If the file exists but cannot be opened normally, as in a read-only directory or on a full disk, it is
    opened in a read-only mode that needs no write access.

    Args:
        lock_timeout: The seconds to wait for a lock that another connection holds.
    """

    def open_connection(options: str, *setup_statements: str) -> _SqliteConnection:
        uri = f"{file.as_uri()}?{options}"
        driver = sqlite3.connect(
            uri, timeout=lock_timeout, uri=True, check_same_thread=False, factory=_SqliteConnection
        )
        try:
            # SQLite does not open the file until the first statement.
            for statement in (*setup_statements, "PRAGMA schema_version"):
                driver.execute(statement).close()
            if _find_temp_directory() is None:
                driver.execute("PRAGMA temp_store = MEMORY")
        except BaseException:
            driver.close()
            raise
        return driver

    if not (file.exists() and disks.describe_read_only_path(file.parent, file)):
        try:
            return open_connection("mode=ro" if read_only else "mode=rwc")
        except sqlite3.Error as error:
            if not (is_filesystem_error(error) and file.exists()):
                raise
    return _open_fallback_connection(file, open_connection)


def connect_for_user_queries(file: Path) -> sqlite3.Connection:
    """Open a connection to `file` for users' SQL, with an authorizer that denies everything except reads."""

    def authorize_action(action: int, table: str | None, argument: str | None, *_: object) -> int:
        # SQLite requests an UPDATE of its schema table on the first use of a function such as json_each.
        is_read = action in _READ_ACTIONS or (action == sqlite3.SQLITE_UPDATE and table == "sqlite_master")
        # SQLAlchemy reads the isolation level when it first connects.
        is_isolation_query = (action, table, argument) == (sqlite3.SQLITE_PRAGMA, "read_uncommitted", None)
        return sqlite3.SQLITE_OK if is_read or is_isolation_query else sqlite3.SQLITE_DENY

    driver = connect_sqlite(file, 60, read_only=True)
    driver.set_authorizer(authorize_action)
    driver.set_progress_handler(lambda: 0, 1_000_000)  # lets Ctrl-C interrupt a long query
    return driver


def track_fallback_connections(engine: Engine) -> Engine:
    """Make `engine` flag and discard its read-only fallback connections to SQLite, and return `engine`.

    A fallback connection is one that was opened read-only because the file system allowed no write. The flag
    is stored in the connection's `info`. The connection is discarded instead of being returned to the pool,
    because it would miss later commits and would stay read-only.
    """

    def mark_fallback_connection(driver: _SqliteConnection, record: Any) -> None:
        record.info[_FALLBACK_KEY] = driver.fallback

    def discard_fallback_connection(driver: _SqliteConnection | None, record: Any) -> None:
        # Discard a fallback connection: it would miss later commits, and stay read-only once the disk has
        # space.
        if driver and driver.fallback:
            record.invalidate()

    event.listen(engine, "connect", mark_fallback_connection)
    event.listen(engine, "checkin", discard_fallback_connection)
    return engine


def can_write(connection: Connection) -> bool:
    """Return whether `connection` was opened normally, rather than in the read-only fallback mode.

    A SQLite connection uses that mode if the file system allows no write, as on a full disk.
    """
    return not connection.info.get(_FALLBACK_KEY)


@contextmanager
def detect_concurrent_writes(connection: Connection, create_error: Callable[[], Exception]) -> Iterator[None]:
    """Raise `create_error()` after the `with` block if the SQLite files changed during an unlocked read.

    A user who has no write access may have to read the database without locking it. If another user writes in
    the meantime, the rows that `connection` returned can be inconsistent.
    """
    fallback = connection.info.get(_FALLBACK_KEY)

    def raise_if_changed() -> None:
        if fallback and _have_files_changed(fallback.unlocked_files):
            raise create_error() from None

    try:
        yield
    except Exception:
        raise_if_changed()
        raise
    raise_if_changed()


def is_filesystem_error(error: BaseException) -> bool:
    """Return whether SQLite's `error` reports a read-only path, failed open, I/O error or full disk."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _FILESYSTEM_ERROR_CODES


def describe_filesystem_error(file: Path, error: BaseException | None = None) -> str:
    """Return the likely reason that SQLite could not use `file`, as the end of an error message.

    The reason is found by checking permissions and disk space, because SQLite's own `error` names no path.
    """
    sidecar_files = [_get_sidecar_path(file, "wal"), _get_sidecar_path(file, "shm")]
    for path in (file, *sidecar_files):
        if os.access(path, os.F_OK) and not os.access(path, os.R_OK):
            return f"permission denied: this user may not read {path}."
    if cause := disks.describe_read_only_path(file.parent, file, *sidecar_files):
        return cause
    if disks.is_disk_full(file):
        return disks.describe_full_disk(file)
    # After an exceeded quota, or a large write that was rolled back, the disk does not appear full.
    paths = filter(None, [file, _find_temp_directory() if error else None])
    disk_names = " and ".join(dict.fromkeys(map(disks.describe_disk, paths)))
    return f"{error or 'SQLite cannot write beside it'}.\nCheck the room, and your quota, on {disk_names}."


def _open_fallback_connection(
    file: Path, open_connection: Callable[..., _SqliteConnection]
) -> _SqliteConnection:
    file_stats = {path: _stat_file(path) for path in (file, _get_sidecar_path(file, "wal"))}
    try:
        driver, unlocked_files = _open_read_only(file, open_connection)
    except sqlite3.Error:
        if _have_files_changed(file_stats):  # a writer just created or deleted `-wal` and `-shm`
            return _open_fallback_connection(file, open_connection)
        raise
    driver.fallback = _ReadOnlyFallback({path: file_stats[path] for path in unlocked_files})
    return driver


def _open_read_only(
    file: Path, open_connection: Callable[..., _SqliteConnection]
) -> tuple[_SqliteConnection, list[Path]]:
    """Open the SQLite `file` without write access.

    Args:
        open_connection: A function that connects to `file`, given URI options and any setup statements.

    Returns:
        The connection, and the paths of the files that it reads without taking a lock.
    """
    wal = _get_sidecar_path(file, "wal")
    if wal.exists() and _get_sidecar_path(file, "shm").exists():
        # This mode takes the usual locks, and builds the WAL index in memory unless a writer maintains it.
        return open_connection("mode=ro&readonly_shm=1"), []
    if not (_has_content(wal) or _has_content(_get_sidecar_path(file, "journal"))):
        return open_connection("mode=ro&immutable=1"), [file]  # `immutable` ignores a WAL or journal
    if not wal.exists() or os.access(file.parent, os.W_OK):
        return open_connection("mode=ro"), []  # the mode below would delete `-wal` on closing
    # In exclusive mode the WAL index is in private memory. This user cannot take the exclusive lock, so
    # `unix-none` disables locking.
    return open_connection("mode=ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE"), [file, wal]


def _has_content(path: Path) -> bool:
    return (file_stat := _stat_file(path)) is not None and file_stat[0] > 0


def _have_files_changed(file_stats: dict[Path, _FileStat]) -> bool:
    return any(_stat_file(path) != file_stat for path, file_stat in file_stats.items())


def _get_sidecar_path(file: Path, suffix: str) -> Path:
    return file.with_name(f"{file.name}-{suffix}")


def _stat_file(path: Path) -> _FileStat:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


def _find_temp_directory() -> Path | None:
    """Return the directory that SQLite would use for large sorts, or None if it is unwritable or full."""
    candidates = (os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp")
    writable_directories = (Path(name) for name in candidates if name and os.access(name, os.W_OK | os.X_OK))
    directory = next(writable_directories, None)
    return None if directory is None or disks.is_disk_full(directory) else directory
