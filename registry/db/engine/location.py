"""Resolves the path or URL of a registry's database. No message from this module contains a password."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from registry.disks import is_directory, path_exists
from registry.errors import InputError, RefusedError

REGISTRY_DIRECTORY_NAME, DATABASE_FILE_NAME = ".sealbook", "registry.db"
_NETWORK_MOUNTS = ("nfs", "cifs", "smb", "afs", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "sshfs")


@dataclass(frozen=True)
class DatabaseLocation:
    """The SQLite path or Postgres URL of a registry's database. Its `str` and `repr` omit the password."""

    url: URL = field(repr=False)
    is_default: bool = False  # found from the working directory, not specified by the user

    @property
    def file(self) -> Path | None:
        """The path of the SQLite file, or None for Postgres."""
        return Path(self.url.database or "") if self.url.drivername == "sqlite" else None

    @property
    def address(self) -> str:
        """The SQLite path or the full Postgres URL, including its password, as a string.

        Passing the string to `resolve_database_location` gives the same database again.
        """
        return str(self.file or self.url.render_as_string(hide_password=False))

    def __str__(self) -> str:
        return str(self.file or self.url.set(drivername="postgresql", query={}).render_as_string())

    def redact_password(self, message: str) -> str:
        """Return `message` with this URL's password, plain or percent-encoded, replaced by `***`."""
        for password in (self.url.password, *self.url.normalized_query.get("password", ())):
            if password:
                message = message.replace(password, "***").replace(quote(password, safe=""), "***")
        return message

    @property
    def project(self) -> Path | None:
        """The user's project directory: DIR, if the SQLite file is directly inside `DIR/.sealbook`.

        It is None for Postgres, and for a SQLite file that is not in a `.sealbook` directory.
        """
        return (
            self.file.parent.parent
            if self.file and self.file.parent.name == REGISTRY_DIRECTORY_NAME
            else None
        )

    def require_unambiguous_registry(self, protocol_directory: Path) -> None:
        """Check that a study's directory does not belong to a different registry from this one.

        The check applies only if this location was found by searching from the working directory. It is
        skipped if the user specified the database explicitly.

        Args:
            protocol_directory: The directory of the file that defines the study.

        Raises:
            InputError: The nearest registry at or above `protocol_directory` is not this one. That registry
                may have recorded openings of the study that this one lacks.
        """
        if self.is_default:
            nearest_database = (
                _find_registry_root(protocol_directory) / REGISTRY_DIRECTORY_NAME / DATABASE_FILE_NAME
            )
            if path_exists(nearest_database) and nearest_database.resolve() != self.file:
                raise InputError(
                    f"This study's directory has the registry {nearest_database}, "
                    f"but here the default is {self}.\n"
                    "Run it from its directory, or choose with --db."
                )

    def require_local_disk(self) -> None:
        """Check that a SQLite file is not on a network mount, where unreliable locks can corrupt it.

        Raises:
            RefusedError: The file is on a network file system.
        """
        import psutil

        if self.file is None:
            return
        mounts = [
            partition
            for partition in psutil.disk_partitions(all=True)
            if self.file.is_relative_to(partition.mountpoint)
        ]
        mount = max(reversed(mounts), key=lambda partition: len(partition.mountpoint), default=None)
        if mount and mount.fstype.removeprefix("fuse.").startswith(_NETWORK_MOUNTS):
            raise RefusedError(
                f"{self.file} is on the network mount {mount.mountpoint} ({mount.fstype}), where SQLite "
                "is not safe.\nUse a local disk, or Postgres: --db postgresql://USER@HOST/DATABASE."
            )


def resolve_database_location(path_or_url: str | os.PathLike[str] | None = None) -> DatabaseLocation:
    """Parse `path_or_url`, a SQLite path or a database URL, and return the database's location.

    If `path_or_url` is None or empty, the environment variable `SEALBOOK_DB` is used. If that is not set
    either, the database is the one in the nearest `.sealbook` directory at or above the working directory.

    Raises:
        InputError: The value is not a valid path, `sqlite://` URL or `postgresql://` URL.
    """
    if not isinstance(path_or_url, str | os.PathLike | None):
        raise InputError(f"db must be a path or a postgresql:// URL, not {type(path_or_url).__name__}.")
    text = os.fsdecode(path_or_url or os.environ.get("SEALBOOK_DB", "")).strip()
    if "\0" in text:
        raise InputError("db holds a NUL character. Pass a path or a postgresql:// URL.")
    if not text:
        directory = _find_registry_root(Path.cwd())
        return replace(
            _build_sqlite_location(directory / REGISTRY_DIRECTORY_NAME / DATABASE_FILE_NAME), is_default=True
        )
    scheme, is_url, remainder = text.partition("://")
    if not is_url:
        if "password=" in text or text.lower().startswith(("postgres:", "postgresql:")):
            raise InputError("Write a Postgres address as postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")
        return _build_sqlite_location(Path(text))
    backend = scheme.lower().partition("+")[0]
    if backend == "sqlite":
        return _build_sqlite_location(Path(remainder.removeprefix("/")))
    if backend not in ("postgres", "postgresql"):
        raise InputError(f'The registry is a SQLite file or a postgresql:// URL, not "{backend[:20]}://".')
    try:
        url = make_url(f"postgresql+psycopg://{remainder}")
    except (ArgumentError, ValueError):
        url = None
    if url is None or "@" in f"{url.host}{url.database}":
        raise InputError(
            "The Postgres URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with @ as %40 and / as %2F in the user and the password."
        )
    return DatabaseLocation(url)


def reject_password_in_url(description: str, url: str) -> None:
    """Raise `InputError` if `url` contains a password.

    Call this before saving a URL in the database, where every reader of the registry could see the password.

    Args:
        description: The name of the setting that has the URL, for the error message.
    """
    if re.match(r"[\w+.-]+://[^/@]*:[^/]*@", url):
        raise InputError(
            f"{description} holds a password, and would be remembered in the database.\n"
            "Give credentials through the environment or a configuration file instead."
        )


def _find_registry_root(start_directory: Path) -> Path:
    return next(
        (
            directory
            for directory in (start_directory, *start_directory.parents)
            if is_directory(directory / REGISTRY_DIRECTORY_NAME)
        ),
        start_directory,
    )


def _build_sqlite_location(path: Path) -> DatabaseLocation:
    path = path.expanduser().resolve()
    return DatabaseLocation(
        URL.create("sqlite", database=str(path / DATABASE_FILE_NAME if is_directory(path) else path))
    )
