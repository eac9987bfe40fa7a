"""Connections and transactions. Every write happens under one registry-wide lock."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from registry import disks, permissions
from registry.db.engine import sqlite_file
from registry.db.engine.busy_retry import begin_transaction
from registry.db.engine.errors import (
    DatabaseError,
    UnreachableError,
    make_concurrent_change_error,
    translate_driver_error,
)
from registry.db.engine.location import DatabaseLocation
from registry.db.engine.retry import retry_on_disconnect
from registry.errors import InputError, RefusedError

LOCK_WAIT_SECONDS = 600
_ADVISORY_LOCK_KEY = int.from_bytes(b"sealbook")
# These are set per transaction, because a connection pooler rejects them at login and shares sessions. On
# tables without statistics the planner overestimates costs, and JIT would spend a second compiling a fast
# query. Some hosted servers set `extra_float_digits` to 0, which rounds every float that is read.
_LOCAL_SETTINGS = "SET LOCAL jit = off; SET LOCAL extra_float_digits = 3"
# Without TCP keepalives, a connection to a vanished host would block until the kernel's timeout.
_POSTGRES_SETTINGS = {
    "connect_timeout": 10,
    "client_encoding": "utf8",
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}


class Database:
    """A connection pool for a registry's SQLite or Postgres database, with read and write transactions.

    Attributes:
        reconnect_timeout: The seconds that `read`, `write` and `run_with_reconnect` wait for an unreachable
            server. With 0 they fail at once.
        before_first_write: A callback that runs once, before the first write transaction.
    """

    def __init__(
        self, location: DatabaseLocation, *, read_only: bool = False, reconnect_timeout: float = 0
    ) -> None:
        self.reconnect_timeout = reconnect_timeout
        self.location, self._is_read_only = location, read_only
        self.is_sqlite = location.file is not None
        self._pid = os.getpid()
        self._engine = self._create_engine()
        self._inherited_engines: list[Engine] = []
        self.before_first_write: Callable[[], None] | None = None

    def _create_engine(self) -> Engine:
        # The driver must not begin transactions by itself, because reads and writes begin differently.
        options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "max_overflow": -1}
        if file := self.location.file:
            creator = partial(
                sqlite_file.connect_sqlite, file, LOCK_WAIT_SECONDS, read_only=self._is_read_only
            )
            return sqlite_file.track_fallback_connections(
                create_engine(self.location.url, creator=creator, **options)
            )
        try:
            settings = {
                key: value for key, value in _POSTGRES_SETTINGS.items() if key not in self.location.url.query
            }
            engine = create_engine(self.location.url, connect_args=settings, **options)
        except ImportError:
            raise InputError('Postgres needs psycopg. Install Sealbook with its "postgres" extra.') from None
        event.listen(engine, "connect", _disable_prepared_statements_if_pooled, insert=True)
        return engine

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Yield a connection outside any transaction, and translate driver errors into Sealbook errors."""
        if os.getpid() != self._pid:
            # A forked child must not use its parent's connections. It keeps a reference to them, because
            # collecting them as garbage would close them for the parent too.
            self._inherited_engines.append(self._engine)
            self._pid, self._engine = os.getpid(), self._create_engine()
        try:
            make_error = partial(make_concurrent_change_error, self.location)
            with (
                self._engine.connect() as connection,
                sqlite_file.detect_concurrent_writes(connection, make_error),
            ):
                yield connection
        except (DBAPIError, self._engine.dialect.loaded_dbapi.Error) as error:
            failure = translate_driver_error(getattr(error, "orig", None) or error, self.location)
            if isinstance(failure, UnreachableError):
                self._engine.dispose()  # the pool's other connections are dead too
            raise failure from None

    def read(self, *, wait: bool = True) -> AbstractContextManager[Connection]:
        """Return a context manager for a transaction that reads one consistent snapshot and blocks no writer.

        Args:
            wait: Whether to wait up to `reconnect_timeout` for an unreachable server before beginning.
        """
        postgres_begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_LOCAL_SETTINGS}"
        return self._open_transaction("BEGIN" if self.is_sqlite else postgres_begin, wait=wait)

    def write(self, *, wait: bool = True) -> AbstractContextManager[Connection]:
        """Return a context manager for a write transaction that holds the registry-wide lock.

        Args:
            wait: Whether to wait up to `reconnect_timeout` for an unreachable server before beginning.

        Raises:
            RefusedError: The database was opened read-only.
        """
        if self._is_read_only:
            raise RefusedError("this registry was opened only for reading.")
        callback, self.before_first_write = self.before_first_write, None
        if callback:
            callback()
        # The idle timeout releases the lock if its holder is suspended or its host vanishes.
        postgres_begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {_LOCAL_SETTINGS}; "
            "SET LOCAL idle_in_transaction_session_timeout = '300s'; "
            f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_KEY})"
        )
        return self._open_transaction(
            "BEGIN IMMEDIATE" if self.is_sqlite else postgres_begin, wait=wait, writes=True
        )

    def read_with_retry[T](self, step: Callable[[Connection], T]) -> T:
        """Call `step` with the connection of a new read transaction, and return its result.

        If the connection is lost, the transaction is retried for up to `RECONNECT_SECONDS`. The attribute
        `reconnect_timeout` does not change that limit.
        """
        return retry_on_disconnect(lambda: _run_in_transaction(self.read(), step))

    def write_with_retry[T](self, step: Callable[[Connection], T]) -> T:
        """Call `step` with the connection of a new write transaction, and return its result.

        If the connection is lost, the transaction is retried for up to `RECONNECT_SECONDS`, so `step` must be
        idempotent. The attribute `reconnect_timeout` does not change that limit.
        """
        return retry_on_disconnect(lambda: _run_in_transaction(self.write(), step))

    def run_with_reconnect[T](self, step: Callable[[], T]) -> T:
        """Call `step` and return its result, retrying for up to `reconnect_timeout` if the connection drops.

        Use this around code that calls `read` or `write`, because those methods do not retry once their
        transaction has begun. `step` must be idempotent, since the connection may drop just after a commit.
        """
        return retry_on_disconnect(step, self.reconnect_timeout)

    def create_sqlite_file(self) -> None:
        """Create the SQLite file in WAL mode, so readers never block the writer. Do nothing for Postgres.

        Raises:
            InputError: The file or its directory cannot be created.
        """
        from filelock import FileLock

        if (file := self.location.file) is None:
            return
        try:
            permissions.create_directory(file.parent)
            # SQLite gives its -wal and -shm files the mode of the database file.
            permissions.create_file_if_missing(file)
            permissions.create_file_if_missing(lock_path := Path(f"{file}.lock"))
            # Two processes that switch to WAL at once deadlock, and SQLite fails one without waiting.
            with FileLock(lock_path), self.connection() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        except OSError as error:
            cause = disks.describe_write_error(error, file.parent)
            raise InputError(f"Cannot create a registry in {file.parent}: {cause}") from None

    def close(self) -> None:
        """Close the pooled connections that this process opened."""
        if os.getpid() == self._pid:  # otherwise this is a forked child, with no connection of its own
            self._engine.dispose()

    @contextmanager
    def _open_transaction(self, begin: str, *, wait: bool, writes: bool = False) -> Iterator[Connection]:
        with ExitStack() as stack:
            yield retry_on_disconnect(
                lambda: stack.enter_context(self._begin_transaction(begin, writes=writes)),
                self.reconnect_timeout if wait else 0,
            )

    @contextmanager
    def _begin_transaction(self, begin: str, *, writes: bool) -> Iterator[Connection]:
        with self.connection() as connection, connection.begin():
            # On a connection that can only read, SQLite would begin without taking the lock.
            if writes and (file := self.location.file) and not sqlite_file.can_write(connection):
                raise DatabaseError(f"cannot write to {file}: {sqlite_file.describe_filesystem_error(file)}")
            begin_transaction(connection, begin, self.location.file)
            yield connection


def _disable_prepared_statements_if_pooled(new_connection: Any, _: object) -> None:
    """Turn off prepared statements if `new_connection` goes through a pooler such as PgBouncer.

    Prepared statements fail behind a pooler, because each belongs to one server session and the pooler
    switches sessions between transactions. A pooler is assumed if the process ID reported at login differs
    from `pg_backend_pid()`.
    """
    (process_id,) = new_connection.execute("SELECT pg_backend_pid()").fetchone()
    new_connection.rollback()
    if process_id != new_connection.info.backend_pid:
        new_connection.prepare_threshold = None


def _run_in_transaction[T](
    transaction: AbstractContextManager[Connection], step: Callable[[Connection], T]
) -> T:
    with transaction as connection:
        return step(connection)
