"""`Registry`, the handle on one database and its file store."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from registry.db import identity, schema
from registry.db.engine import catalog, revisions, sqlite_file
from registry.db.engine.database import Database
from registry.db.engine.errors import DatabaseError
from registry.db.engine.location import DatabaseLocation, reject_password_in_url
from registry.db.engine.retry import RECONNECT_SECONDS
from registry.disks import path_exists
from registry.errors import InputError
from registry.log import get_logger
from registry.permissions import create_directory

if TYPE_CHECKING:
    from registry.store.store import Store

logger = get_logger(__name__)


class Registry:
    """An open registry: a database, and the store that holds the files which its rows refer to."""

    def __init__(self, database: Database, store_url: str | None = None) -> None:
        self.db = database
        self._store_url = store_url or get_store_url_from_environment()

    @classmethod
    def find(
        cls, location: DatabaseLocation, store_url: str | None = None, *, connect_timeout: float = 0
    ) -> "Registry | None":
        """Open the registry whose database is at `location`, or return None if there is none.

        Nothing is created.

        Args:
            store_url: The URL or path of the registry's file store. It overrides both the environment
                variable SEALBOOK_STORE and the URL that is saved in the database.
            connect_timeout: How many seconds to keep retrying the first connection to the database server. If
                it is positive, later transactions also wait up to `RECONNECT_SECONDS` for a restarting
                server. If it is 0, no connection is retried.
        """
        if location.file:
            sqlite_file.require_supported_sqlite()
            if not path_exists(location.file):
                return None
        database = Database(location, reconnect_timeout=connect_timeout)

        def read_revision() -> str | None:
            with database.read() as connection:
                return revisions.get_current_revision(connection)

        if (revision := database.run_with_reconnect(read_revision)) is None:
            database.close()
            return None
        if connect_timeout:
            database.reconnect_timeout = RECONNECT_SECONDS
        revisions.require_latest_revision(revision, database)
        registry = cls(database, store_url)._preload_identity()
        database.before_first_write = registry.add_git_ignore_rules
        return registry

    @classmethod
    def open(cls, location: DatabaseLocation, store_url: str | None = None) -> "Registry":
        """Open the existing registry whose database is at `location`.

        Args:
            store_url: The URL or path of the registry's file store. It overrides both the environment
                variable SEALBOOK_STORE and the URL that is saved in the database.

        Raises:
            InputError: There is no registry at `location`.
        """
        if (registry := cls.find(location, store_url)) is None:
            raise InputError(
                f"There is no registry at {location}.\n"
                "`sealbook run STUDY` creates one; --db or SEALBOOK_DB names another."
            )
        return registry

    @classmethod
    def open_or_create(
        cls, location: DatabaseLocation, store_url: str | None = None, *, connect_timeout: float = 0
    ) -> "Registry":
        """Open the registry whose database is at `location` for writing, creating it if there is none.

        Args:
            store_url: The URL or path of the registry's file store. It overrides both the environment
                variable SEALBOOK_STORE and the URL that is saved in the database.
            connect_timeout: How many seconds to keep retrying the first connection to the database server. If
                it is positive, later transactions also wait up to `RECONNECT_SECONDS` for a restarting
                server. If it is 0, no connection is retried.
        """
        location.require_local_disk()
        if existing := cls.find(location, store_url, connect_timeout=connect_timeout):
            return existing
        registry = cls(
            Database(location, reconnect_timeout=RECONNECT_SECONDS if connect_timeout else 0), store_url
        )
        registry.db.run_with_reconnect(registry._create_registry_if_missing)
        return registry._preload_identity()

    def _create_registry_if_missing(self) -> None:
        from registry.store.opening_markers import OpeningMarkers

        with self.begin_creation() as connection:
            if connection is not None:
                identity.record_registry_creation(connection, registry_id := uuid.uuid4().hex)
                OpeningMarkers(
                    self.open_unchecked_store().volume, registry_id
                ).copy_markers_from_other_registries()

    @contextmanager
    def begin_creation(self) -> Iterator[Connection | None]:
        """Create a new registry's tables, and yield the still open transaction.

        The caller must record the registry's first ledger event in that transaction.

        Yields:
            The transaction's connection, or None if another process has already created the registry.

        Raises:
            InputError: The database is not a registry, but has a table with the name of a registry's table.
        """
        store = self.open_unchecked_store()
        self.create_directories(store)
        self.db.create_sqlite_file()
        with self.db.write() as connection:
            if revisions.get_current_revision(connection) is not None:
                yield None
                return
            if conflicts := catalog.get_table_and_view_names(connection) & set(schema.metadata.tables):
                raise InputError(
                    f'{self.db.location} is not a registry, and already has a table "{min(conflicts)}".\n'
                    "Use an empty database."
                )
            revisions.apply_migrations(connection)
            if self._store_url:
                identity.save_store_url(connection, self._store_url)
            yield connection
            store.add_registry(identity.list_registry_ids(connection)[0])

    def create_directories(self, store: "Store") -> None:
        """Create the directories for a new registry's SQLite file and for its file store, `store`.

        Git is also made to ignore the database and the stored files. A database server or a remote store is
        skipped.
        """
        from registry.project import git_ignore

        with suppress(OSError):  # the first write to that directory fails too, and explains the cause
            if file := self.db.location.file:
                create_directory(file.parent)
                git_ignore.add_database_to_git_ignores(file)
            if directory := store.volume.directory:
                create_directory(directory)
                git_ignore.add_store_to_git_ignores(directory)

    def add_git_ignore_rules(self) -> None:
        """Make git ignore the local files of an existing registry."""
        from registry.project import git_ignore

        if file := self.db.location.file:
            git_ignore.add_database_to_git_ignores(file)
        try:
            directory = self.store_url.removeprefix("file://")
            # Without the registry's ID, it may be a wrong path or an empty mount point.
            if "://" not in directory and path_exists(Path(directory, "registries", self.id)):
                git_ignore.add_store_to_git_ignores(Path(directory))
        except (DatabaseError, InputError) as error:  # a damaged registry may have no readable store URL
            logger.debug("Cannot make git ignore the store: %s", type(error).__name__)

    def open_read_only(self) -> "Registry":
        """Return a handle on the same registry with separate, read-only connections."""
        return Registry(Database(self.db.location, read_only=True), self._store_url)._preload_identity()

    def open_unchecked_store(self) -> "Store":
        """Return the file store, without checking that this registry's ID is recorded in it.

        Use this while the registry is being created, since its ID is not recorded in the store yet.
        """
        from registry.store.store import Store

        return Store(self._store_url or self._get_default_store_url())

    @cached_property
    def id(self) -> str:
        """The ID that identifies this registry. A copy of the registry has the same ID."""
        return self._identity[0]

    @cached_property
    def store_url(self) -> str:
        """The file store's URL or path.

        It is the first that is set of: the constructor's `store_url`, SEALBOOK_STORE, the URL saved in the
        database, and the directory `artifacts` beside the SQLite file.
        """
        return self._store_url or self._identity[1] or self._get_default_store_url()

    @cached_property
    def store(self) -> "Store":
        """The store that holds this registry's files.

        The first access raises `RefusedError` unless this registry's ID is recorded in the store.
        """
        from registry.store.scratch_redirect import open_store

        store = open_store(self.store_url)
        store.require_matching_registry_id(self.id)
        return store

    @cached_property
    def _identity(self) -> tuple[str, str | None]:
        """The registry's ID, and the store URL that is saved in the database."""
        return self.db.run_with_reconnect(self._read_identity)

    def _read_identity(self) -> tuple[str, str | None]:
        with self.db.read() as connection:
            first_id = next(iter(identity.list_registry_ids(connection)), None)
            return str(first_id), identity.get_store_url(connection)

    def _preload_identity(self) -> "Registry":
        """Read the registry's ID and its file store's URL from the database, cache them, and return `self`.

        Reading them on first use could require a second connection while a transaction is open, and a
        connection pooler may have no free connection at that time.
        """
        try:
            _ = self._identity
        except DatabaseError as error:  # the audit must still be able to report a missing table
            logger.debug("Cannot read the registry's identity: %s", error)
        return self

    def _get_default_store_url(self) -> str:
        if (file := self.db.location.file) is None:
            raise InputError(
                "A Postgres registry needs a store for its files.\n"
                "Set SEALBOOK_STORE to a directory or a URL such as s3://bucket/lab; it is then remembered."
            )
        return str(file.parent / "artifacts")


def get_store_url_from_environment() -> str | None:
    """Return the URL or absolute path in SEALBOOK_STORE, or None if it is empty.

    Raises `InputError` for a URL with a password.
    """
    value = os.environ.get("SEALBOOK_STORE", "").strip()
    if "://" not in value:
        return str(Path(value).expanduser().resolve()) if value else None
    reject_password_in_url("SEALBOOK_STORE", value)
    return value.rstrip("/")
