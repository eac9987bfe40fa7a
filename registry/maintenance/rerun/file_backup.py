"""Backing up and restoring the project files that a rerun overwrites, such as a saved model."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection

from registry.attempts import lifecycle
from registry.db.attempts.events import get_next_attempt_id
from registry.db.attempts.leases import list_leases
from registry.errors import SealbookError
from registry.handle import Registry


@contextmanager
def back_up_and_restore_files(
    registry: Registry, paths: Iterable[Path], backup_directory: Path, note: Callable[[str], None]
) -> Iterator[None]:
    """Copy `paths` to `backup_directory`, and restore those that have changed when the block exits.

    If any study's job ran during the block, that job may have made the changes. The changed files are then
    left as they are, and listed in a message passed to `note`.
    """
    initial_activity = registry.db.read_with_retry(_get_next_attempt_id_if_idle)
    backups = {
        path: (backup_directory / f"kept-{index}", _get_stat_signature(path))
        for index, path in enumerate(paths)
        if path.is_file()
    }
    for path, (copy, _) in backups.items():
        _copy_file_with_metadata(path, copy)
    try:
        yield
    finally:
        changed = [path for path, (_, signature) in backups.items() if _get_stat_signature(path) != signature]
        if changed and (
            initial_activity is None
            or registry.db.read_with_retry(_get_next_attempt_id_if_idle) != initial_activity
        ):
            note(
                f"These files are left as they are, since a study has run too: {', '.join(map(str, changed))}"
            )
        else:
            for path in changed:
                _copy_file_with_metadata(backups[path][0], path)


def _get_next_attempt_id_if_idle(connection: Connection) -> int | None:
    """Return the ID that the next attempt will get, or None if an attempt is running.

    If two calls return the same ID, no job ran between them.
    """
    is_running = any(not lifecycle.get_loss_reason(lease) for lease in list_leases(connection))
    return None if is_running else get_next_attempt_id(connection)


def _copy_file_with_metadata(source: Path, target: Path) -> None:
    """Copy `source` to `target`, keeping its modification time.

    Sealbook uses that time to determine which job wrote some files, so a backup must not change it.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
    except OSError as error:
        raise SealbookError(f"cannot copy {source} to {target}: {error.strerror}.") from None


def _get_stat_signature(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
