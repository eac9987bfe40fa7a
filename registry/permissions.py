"""The permission bits of the files and directories that Sealbook creates.

They are accessible only to their owner, unless the parent directory is shared with a group: it is setgid and
group-writable, or has a default ACL. The umask has no effect.
"""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_PRIVATE_MODE, _GROUP_MODE = 0o700, 0o770
_GROUP_DIRECTORY_BITS = stat.S_ISGID | stat.S_IWGRP


def choose_directory_permissions(parent_mode: int) -> int:
    """Return the permission bits for a new directory whose parent has the `st_mode` `parent_mode`.

    They are 0o770 if the parent is setgid and group-writable, and 0o700 otherwise.
    """
    return _GROUP_MODE if parent_mode & _GROUP_DIRECTORY_BITS == _GROUP_DIRECTORY_BITS else _PRIVATE_MODE


def choose_subdirectory_mode(directory: Path) -> int:
    """Return the permission bits for a new subdirectory of `directory`, which need not exist yet."""
    directory = directory.absolute()
    ancestor = next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))
    return (
        _GROUP_MODE if _has_default_acl(ancestor) else choose_directory_permissions(ancestor.stat().st_mode)
    )


def to_file_mode(directory_mode: int) -> int:
    """Return the read and write bits of `directory_mode`, as the mode for a new file in that directory."""
    return directory_mode & 0o666


def create_directory(path: Path, mode: int | None = None) -> None:
    """Create the directory `path` and any missing parents. Existing directories are not changed.

    Args:
        mode: The permission bits of every new directory. By default they are 0o770 if the nearest existing
            parent is shared with a group, and 0o700 otherwise.
    """
    if path.is_dir():
        return
    mode = choose_subdirectory_mode(path.parent) if mode is None else mode
    create_directory(path.parent, mode)
    try:
        path.mkdir(mode)
    except FileExistsError:
        if not path.is_dir():
            raise
    else:
        _override_umask(path, mode)


def create_file(path: Path, directory_mode: int | None = None) -> BinaryIO:
    """Create the file `path` and return it open for writing.

    Args:
        directory_mode: The permission bits that a new directory would get at this location. The file gets
            only the read and write bits. By default they are derived from the permissions of the parent
            directory.

    Raises:
        FileExistsError: `path` already exists.
    """
    mode = to_file_mode(choose_subdirectory_mode(path.parent) if directory_mode is None else directory_mode)
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    _override_umask(path, mode)
    return file


def create_file_if_missing(path: Path) -> None:
    """Create an empty file at `path` unless one exists.

    A new file is accessible only to its owner, unless the parent directory is shared with a group.
    """
    with suppress(FileExistsError):
        create_file(path).close()


def _override_umask(path: Path, mode: int) -> None:
    """Add the permission bits of `mode` that the umask cleared when `path` was created.

    This does nothing if the parent directory has a default ACL. The kernel ignores the umask in that case,
    and chmod would grant more access than the ACL allows.
    """
    with suppress(OSError):  # some file systems, such as FAT and SMB, have fixed modes
        current_mode = stat.S_IMODE(path.stat().st_mode)
        if mode & ~current_mode and not _has_default_acl(path.parent):
            path.chmod(mode | current_mode)


def _has_default_acl(directory: Path) -> bool:
    with suppress(OSError):
        return sys.platform == "linux" and bool(os.getxattr(directory, "system.posix_acl_default"))
    return False
