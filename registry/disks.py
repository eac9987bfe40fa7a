"""Access to local paths: whether one exists, and why it cannot be read or written."""

import errno
import os
import shutil
import stat
from pathlib import Path

from registry.errors import InputError

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_NOT_WRITABLE_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM)
_MISSING_PATH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_MIN_FREE_BYTES = 1_000_000


def get_file_mode(path: Path) -> int | None:
    """Return the `st_mode` of `path`, or None if it does not exist.

    Raises:
        InputError: It cannot be determined whether `path` exists, for example because a parent directory has
            no search permission. `Path.exists`, `is_file` and `is_dir` return False in that case, which would
            make an inaccessible file look absent.
    """
    try:
        return path.stat().st_mode
    except ValueError:  # the path has a null byte
        return None
    except OSError as error:
        if error.errno in _MISSING_PATH_ERRNOS:
            return None
        raise InputError(f"Cannot access {_describe_access_error(path, error)}") from None


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Raises `InputError` if that cannot be determined."""
    return get_file_mode(path) is not None


def is_regular_file(path: Path) -> bool:
    """Return whether `path` is a regular file. Raises `InputError` if that cannot be determined."""
    return stat.S_ISREG(get_file_mode(path) or 0)


def is_directory(path: Path) -> bool:
    """Return whether `path` is a directory. Raises `InputError` if that cannot be determined."""
    return stat.S_ISDIR(get_file_mode(path) or 0)


def list_directory(path: Path) -> list[Path]:
    """Return the sorted entries of the directory `path`.

    Raises:
        InputError: The directory cannot be listed. `Path.glob` would silently return no entries in that case.
    """
    try:
        return sorted(path.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {_describe_access_error(path, error)}") from None


def _describe_access_error(path: str | Path, error: OSError) -> str:
    if isinstance(error, PermissionError):
        return f"{path}: permission denied.\nCheck its permissions, and those of its parent directories."
    return f"{path}: {error.strerror}."


def describe_read_only_path(*paths: Path) -> str | None:
    """Return an error message that names the first of `paths` that exists but is not writable.

    Return None if there is no such path.
    """
    for path in paths:
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK):
            return (
                f"the {'directory' if path.is_dir() else 'file'} {path} is read-only.\n"
                "Commands that only read still work. To write, get write permission, or work on a copy."
            )
    return None


def is_disk_full(path: Path) -> bool:
    """Return whether the file system that holds `path` has no free inodes, or less than 1 MB free."""
    status = os.statvfs(_find_existing_ancestor(path))
    has_no_inodes = status.f_files > 0 and status.f_favail == 0
    has_no_blocks = status.f_blocks > 0 and status.f_bavail * status.f_frsize < _MIN_FREE_BYTES
    return has_no_inodes or has_no_blocks


def describe_full_disk(path: Path) -> str:
    """Return an error message saying that the disk that holds `path` is full."""
    return f"{describe_disk(path)} is full.\nFree some space on it, and repeat the command."


def describe_disk(path: Path) -> str:
    """Return a phrase that gives the mount point and the free space of the disk that holds `path`."""
    existing_path = _find_existing_ancestor(path).resolve()
    mount_point = next(
        ancestor for ancestor in (existing_path, *existing_path.parents) if os.path.ismount(ancestor)
    )
    return f"the disk mounted at {mount_point} ({shutil.disk_usage(existing_path).free / 1e6:,.0f} MB free)"


def describe_write_error(error: OSError, path: Path) -> str:
    """Explain why writing to `path` raised `error`, for example because the disk is full.

    The caller appends the returned text to its own error message.
    """
    if error.errno in _NO_SPACE_ERRNOS:
        return f"{error.strerror}: {describe_full_disk(path)}"
    if error.errno in _NOT_WRITABLE_ERRNOS and (
        cause := describe_read_only_path(_find_existing_ancestor(path))
    ):
        return cause
    return f"{str(error.strerror or error).rstrip('.')}."


def diagnose_os_error(error: OSError) -> str | None:
    """Return a message that tells the user what caused `error`, or None if the cause is not recognised.

    The recognised causes are a full disk, a read-only disk, a denied permission, and the lack of a writable
    temporary directory.
    """
    if str(error.strerror).startswith("No usable temporary directory"):
        temporary_directory = Path(os.environ.get("TMPDIR") or "/tmp")
        return (
            f"no temporary directory is writable, and {temporary_directory} is on "
            f"{describe_disk(temporary_directory)}.\n"
            "Free some space, or set TMPDIR to a directory on another disk."
        )
    if isinstance(error, PermissionError) and isinstance(error.filename, str | Path):
        return f"cannot access {_describe_access_error(error.filename, error)}"
    if error.errno not in (*_NO_SPACE_ERRNOS, errno.EROFS):
        return None
    if isinstance(error.filename, str | Path):
        return f"cannot write {error.filename}: {describe_write_error(error, Path(error.filename).parent)}"
    # An error from `write` has no file name, so check the disks of the likely directories.
    directories = (Path.cwd(), Path(os.environ.get("TMPDIR") or "/tmp"), Path.home())
    if full_directory := next(filter(is_disk_full, directories), None):
        return f"{error.strerror}: {describe_full_disk(full_directory)}"
    return f"{error.strerror}.\nCheck the disk that this command writes to."


def _find_existing_ancestor(path: Path) -> Path:
    path = path.absolute()
    return next(ancestor for ancestor in (path, *path.parents) if os.access(ancestor, os.F_OK))
