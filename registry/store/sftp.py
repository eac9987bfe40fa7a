"""The file system of a store on an SFTP server.

fsspec's SFTP client creates no parent directories, writes in place, trusts any host key, and shares one
connection between threads and forked processes. This module implements the few fsspec methods that `Volume`
calls, without those defects.
"""

import errno
import io
import logging
import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import fsspec
import paramiko
from fsspec.utils import infer_storage_options

from registry.log import get_logger
from registry.permissions import choose_directory_permissions, to_file_mode
from registry.store.holders import generate_partial_file_name
from registry.store.known_hosts import KnownHostsPolicy

logger = get_logger(__name__)
_BUFFER_BYTES = 4 << 20
_REQUEST_BYTES = 32 << 10  # the largest request that every server accepts
_CONNECT_TIMEOUT_SECONDS, _RESPONSE_TIMEOUT_SECONDS, _KEEPALIVE_SECONDS = 10, 300, 30

_Connection = tuple[paramiko.SSHClient, paramiko.SFTPClient]
# By PID and server. A forked child keeps its parent's entries, since their finalizers would close them.
_idle_connections: dict[tuple[int, str], list[_Connection]] = defaultdict(list)
# Without a handler, Python prints the traceback of each error that paramiko also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class SftpFileSystem:
    """A file system on an SFTP server, with a pool of connections for each process."""

    def __init__(self, url: str) -> None:
        parts = infer_storage_options(url)
        if not parts.get("host"):
            raise ValueError("write it as sftp://USER@HOST:PORT/DIRECTORY.")
        self.root: str = posixpath.normpath(parts["path"] or "/").rstrip("/")
        self._host = parts["host"]
        url_options = {name: parts[name] for name in ("port", "username", "password") if parts.get(name)}
        self._options = (
            {"timeout": _CONNECT_TIMEOUT_SECONDS} | fsspec.config.conf.get("sftp", {}) | url_options
        )

    def cat_file(self, path: str) -> bytes:
        """Return the content of the file at `path`."""
        with self.open(path) as file:
            return file.read()

    def open(self, path: str, *_: object, **__: object) -> BinaryIO:
        """Open the file at `path` for reading. It reserves an SFTP connection until it is closed."""
        with ExitStack() as stack:
            file = stack.enter_context(stack.enter_context(self._acquire_session()).open(path, "rb"))
            size = file.stat().st_size or 0
            return io.BufferedReader(_SftpReader(file, size, stack.pop_all()), min(size + 1, _BUFFER_BYTES))

    def size(self, path: str) -> int:
        """Return the size of the file at `path`, in bytes."""
        with self._acquire_session() as session:
            return session.stat(path).st_size or 0

    def modified(self, path: str) -> datetime:
        """Return the modification time of the file at `path`."""
        with self._acquire_session() as session:
            return datetime.fromtimestamp(session.stat(path).st_mtime, UTC)

    def ls(self, path: str, *, detail: bool = False) -> list[str]:
        """Return the paths of the entries in the directory `path`. `detail` is ignored."""
        with self._acquire_session() as session:
            return [posixpath.join(path, name) for name in session.listdir(path)]

    def find(self, path: str, *, detail: bool = True) -> dict[str, dict[str, Any]]:
        """Return a dict that maps the path of each file at any depth under `path` to `{"size": bytes}`.

        `detail` is accepted for compatibility with fsspec, and is ignored.
        """
        with self._acquire_session() as session:
            return {name: {"size": size} for name, size in _walk_files(session, path)}

    def rm_file(self, path: str) -> None:
        """Remove the file at `path`."""
        with self._acquire_session() as session:
            session.remove(path)

    def remove_directory(self, path: str) -> None:
        """Remove the directory `path` and the files directly in it."""
        with self._acquire_session() as session:
            for name in session.listdir(path):
                with suppress(FileNotFoundError):
                    session.remove(posixpath.join(path, name))
            with suppress(OSError):  # a concurrent writer has created another file
                session.rmdir(path)

    def get_directory_mode(self, path: str) -> int:
        """Return the permission bits of the directory `path`, or those to give it if it does not exist.

        In the latter case they depend only on the mode of the nearest existing parent, since SFTP does not
        report ACLs.
        """
        with self._acquire_session() as session:
            with suppress(FileNotFoundError):
                return (session.stat(path).st_mode or 0) & 0o777 | stat.S_IRWXU
            for parent in PurePosixPath(path).parents:
                with suppress(FileNotFoundError):
                    return choose_directory_permissions(session.stat(str(parent)).st_mode or 0)
        return choose_directory_permissions(0)

    @contextmanager
    def replace_atomically(self, path: str, directory_mode: int) -> Iterator[BinaryIO]:
        """Yield a writable file that atomically replaces `path` if the block exits without an exception.

        Args:
            directory_mode: The permission bits with which any missing parent directories are created. The
                file gets the same bits, without execute permission.
        """
        directory = posixpath.dirname(path)
        partial_path = posixpath.join(directory, generate_partial_file_name())
        try:
            with self._acquire_session() as session:
                _create_directory(session, directory, directory_mode)
                with (
                    session.open(partial_path, "wb") as file,
                    io.BufferedWriter(_SftpWriter(file), _BUFFER_BYTES) as writer,
                ):
                    with suppress(OSError):  # a server in front of an object store has no modes
                        file.chmod(to_file_mode(directory_mode))
                    yield writer
                _rename_file(session, partial_path, path)
        except BaseException:
            try:
                self.rm_file(partial_path)
            except Exception as error:
                logger.debug("Cannot remove the partial file %s: %s", partial_path, type(error).__name__)
            raise

    @staticmethod
    def _strip_protocol(path: str) -> str:
        return path

    @contextmanager
    def _acquire_session(self) -> Iterator[paramiko.SFTPClient]:
        """Yield an SFTP connection for exclusive use, and return it to the pool afterwards.

        If the block raises anything but FileNotFoundError, the connection is closed instead, since it may
        have unread responses.
        """
        idle = _idle_connections[os.getpid(), repr((self._host, self._options))]
        client, session = _pop_live_connection(idle) or self._connect()
        try:
            yield session
        except FileNotFoundError:
            idle.append((client, session))
            raise
        except BaseException:
            client.close()
            raise
        idle.append((client, session))

    def _connect(self) -> _Connection:
        options, client = dict(self._options), paramiko.SSHClient()
        known_hosts = Path(options.pop("known_hosts", "~/.ssh/known_hosts")).expanduser()
        try:
            policy = KnownHostsPolicy(known_hosts, self._host, options.get("port"))
            client.set_missing_host_key_policy(policy)
            client.connect(self._host, transport_factory=policy.create_transport, **options)
            session = client.open_sftp()
        except Exception as error:  # a missing key file must not be reported as a missing stored file
            client.close()
            raise ConnectionError(f"cannot log in to {self._host}: {error}") from None
        session.sock.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        session.sock.get_transport().set_keepalive(_KEEPALIVE_SECONDS)
        return client, session


class _SftpReader(io.RawIOBase):
    """A raw reader of an SFTP file. A large read sends all its requests at once, to save round trips."""

    def __init__(self, file: paramiko.SFTPFile, size: int, stack: ExitStack) -> None:
        self._file, self._size, self._stack = file, size, stack
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._read_block(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._read_block(self._size), b""))

    def close(self) -> None:
        with self._stack:
            super().close()

    def _read_block(self, max_bytes: int) -> bytes:
        if (byte_count := min(max_bytes, _BUFFER_BYTES, self._size - self._position)) <= 0:
            return b""
        try:
            if byte_count > _REQUEST_BYTES:
                content = b"".join(self._file.readv([(self._position, byte_count)]))
            else:
                self._file.seek(self._position)
                content = self._file.read(byte_count)
        except BaseException:
            with self._stack:  # propagating the error through the stack closes the connection
                raise
        self._position += len(content)
        return content


class _SftpWriter(io.RawIOBase):
    """A raw writer of an SFTP file. A large write sends its requests without waiting for each response."""

    def __init__(self, file: paramiko.SFTPFile) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def write(self, buffer: Any) -> int:
        content = bytes(memoryview(buffer)[:_BUFFER_BYTES])
        for start in range(0, len(content), _REQUEST_BYTES):
            # Only a non-pipelined write reads the pending responses, and so detects a full disk.
            self._file.set_pipelined(start + _REQUEST_BYTES < len(content))
            self._file.write(content[start : start + _REQUEST_BYTES])
        return len(content)


def _pop_live_connection(idle: list[_Connection]) -> _Connection | None:
    """Pop and return a connection from `idle` that still responds, or return None if none does.

    Connections that the server has dropped are closed.
    """
    with suppress(IndexError):
        while True:
            client, session = idle.pop()
            with suppress(OSError, EOFError, paramiko.SSHException):
                session.normalize(".")
                return client, session
            client.close()
    return None


def _create_directory(session: paramiko.SFTPClient, directory: str, mode: int) -> None:
    with suppress(FileNotFoundError):
        session.stat(directory)
        return
    if (parent := posixpath.dirname(directory)) != directory:
        _create_directory(session, parent, mode)
    try:
        session.mkdir(directory, mode)
    except OSError as error:
        try:
            session.stat(directory)  # another writer may have just created it
        except FileNotFoundError:
            raise error from None
    else:
        with suppress(OSError):
            current_mode = stat.S_IMODE(session.stat(directory).st_mode or 0)
            if mode & ~current_mode:  # the server's umask has cleared some bits
                session.chmod(directory, mode | current_mode)


def _rename_file(session: paramiko.SFTPClient, source_path: str, target_path: str) -> None:
    try:
        session.posix_rename(source_path, target_path)
    except OSError:
        try:
            # This is the standard SFTP rename, which refuses to replace a file.
            session.rename(source_path, target_path)
        except OSError as error:
            cause = f"{error}. To replace a file, the server needs OpenSSH's extension posix-rename"
            raise OSError(cause) from None


def _walk_files(session: paramiko.SFTPClient, directory: str) -> Iterator[tuple[str, int]]:
    with suppress(FileNotFoundError):
        for entry in session.listdir_attr(directory):
            path = posixpath.join(directory, entry.filename)
            if stat.S_ISDIR(entry.st_mode or 0):
                yield from _walk_files(session, path)
            else:
                yield path, entry.st_size or 0
