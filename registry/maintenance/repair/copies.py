"""Restoring stored files from this host's cache, archives and other stores. Each is verified by hash."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from registry import progress
from registry.errors import InputError
from registry.formats.archive import CONTENTS_MEMBER, FILES_PREFIX
from registry.log import get_logger
from registry.maintenance.repair.missing_files import (
    ContentMismatchError,
    RepairTracker,
    read_candidate_chunks,
)
from registry.store.chunks import iter_file_chunks
from registry.store.store import DIGEST_PATTERN, get_digest_path
from registry.store.user_directories import get_cache_directory
from registry.store.volume import StoreError, Volume

# A backup may be a copy of the store, or of one of its parent directories.
_STORE_SUBPATHS = ("", "/artifacts", "/.sealbook/artifacts")

logger = get_logger(__name__)


@dataclass(frozen=True)
class BackupSource:
    """An exported archive or a copy of a file store, from which files can be read by hash."""

    name: str
    has_file: Callable[[str], bool]
    open_file: Callable[[str], AbstractContextManager[IO[bytes]] | None]

    def read_chunks(self, digest: str) -> Iterator[bytes]:
        """Yield the contents of the file with hash `digest` in chunks, without verifying the hash.

        Raises:
            ContentMismatchError: The file is absent or cannot be read.
        """
        try:
            if (member := self.open_file(digest)) is None:
                raise FileNotFoundError
            with member as file:
                yield from iter_file_chunks(file)
        except Exception as error:  # zipfile, its codecs and remote file systems raise unrelated types
            logger.debug("Cannot read the copy of %s: %s", digest, type(error).__name__)
            raise ContentMismatchError from None


def open_backup_source(location: str, stack: ExitStack) -> BackupSource:
    """Open the exported archive or file store at `location`, and return a reader of its files.

    The archive or store may be damaged or belong to another registry.

    Args:
        location: The path or URL passed to `--from`.
        stack: The exit stack on which an opened archive is registered, so that the caller closes it.

    Raises:
        InputError: `location` contains a password, cannot be read, or is neither an archive nor a store.
    """
    if "://" in location:
        if re.search(r"://[^/@]*:[^/]*@", location):
            raise InputError("--from holds a password. Give credentials through the environment instead.")
        return _open_backup_store(location, location.rstrip("/"))
    path = Path(location).expanduser().absolute()
    if path.is_dir():
        return _open_backup_store(location, str(path))
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except OSError as error:
        raise InputError(f"Cannot read --from {location}: {error.strerror}.") from None
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise _make_invalid_source_error(location) from None
    if CONTENTS_MEMBER not in (names := set(archive.namelist())):
        raise _make_invalid_source_error(location)
    return BackupSource(
        location,
        lambda digest: FILES_PREFIX + digest in names,
        lambda digest: archive.open(FILES_PREFIX + digest),
    )


def restore_files_from_cache(tracker: RepairTracker) -> None:
    """Restore the missing files in `tracker` that this host's download cache has."""
    for file in tracker.list_unrestored_files():
        if (
            DIGEST_PATTERN.fullmatch(file.sha256)
            and (path := get_cache_directory() / "store" / file.sha256).is_file()
        ):
            tracker.try_restore_file(file.sha256, read_candidate_chunks(path), "this host's cache")


def restore_files_from_backup(tracker: RepairTracker, backup: BackupSource) -> None:
    """Restore the missing files in `tracker` from `backup`, and record the reason for each failure."""
    missing_files = [
        file
        for digest, file in tracker.missing_files.items()
        if tracker.is_missing(digest) and DIGEST_PATTERN.fullmatch(digest)
    ]
    with progress.track_task(f"Looking in {backup.name}", len(missing_files), "files") as task:
        for file in missing_files:
            if not backup.has_file(file.sha256):
                file.obstacles.append(f"{backup.name} does not have it.")
            elif not tracker.try_restore_file(file.sha256, backup.read_chunks(file.sha256), backup.name):
                file.obstacles.append(f"The copy in {backup.name} is damaged too, or cannot be read.")
            task.advance()


def _open_backup_store(location: str, url: str) -> BackupSource:
    try:
        volume = next(
            filter(_is_artifact_store, (Volume(url + subpath) for subpath in _STORE_SUBPATHS)), None
        )
    except StoreError as error:
        raise InputError(f"--from {location}: {error}") from None
    if volume is None:
        raise _make_invalid_source_error(location)
    return BackupSource(
        location,
        lambda digest: volume.get_size(get_digest_path(digest)) is not None,
        lambda digest: volume.open(get_digest_path(digest)),
    )


def _is_artifact_store(volume: Volume) -> bool:
    directories = (name for name in volume.list_names("") if re.fullmatch("[0-9a-f]{2}", name))
    has_files = any(
        DIGEST_PATTERN.fullmatch(name) for directory in directories for name in volume.list_names(directory)
    )
    return has_files or bool(volume.list_names("registries"))


def _make_invalid_source_error(location: str) -> InputError:
    return InputError(
        f"--from {location} is neither a whole Sealbook archive nor a store.\n"
        "Give a file that `sealbook export` wrote, or a copy of a store, such as .sealbook/artifacts."
    )
