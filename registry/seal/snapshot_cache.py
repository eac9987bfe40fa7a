"""Prefetches project snapshots, so that a write transaction does not have to read the file store.

A project snapshot holds the hashes of a project's files at a study version's freeze or opening.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sqlalchemy import Connection

from registry.db.seal.snapshots import SnapshotPhase
from registry.errors import CheckError
from registry.formats.project_files import ProjectSnapshot
from registry.handle import Registry
from registry.seal import project_snapshots
from registry.store.store import Store

T = TypeVar("T")
SnapshotKey = tuple[int, SnapshotPhase]  # a version ID, and the freeze or the opening
# A lookup returns one snapshot for each key, with None for one that is missing or damaged.
SnapshotLookup = Callable[[Sequence[SnapshotKey]], list[ProjectSnapshot | None]]


class _CacheMissError(Exception):
    def __init__(self, keys: Sequence[SnapshotKey]) -> None:
        self.keys = keys


class SnapshotCache:
    """An in-memory cache of project snapshots: the hashes of a project's files at a freeze or an opening.

    It lets a write transaction use them without reading the file store.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._snapshots: dict[SnapshotKey, ProjectSnapshot | None] = {}

    def add_snapshot(self, key: SnapshotKey, snapshot: ProjectSnapshot) -> None:
        """Cache `snapshot`, the hashes of a project's files at a freeze or an opening.

        Args:
            key: The study version's ID and the phase (freeze or opening) at which the snapshot was taken.
        """
        self._snapshots[key] = snapshot

    def prefetch_snapshots(self, keys: Iterable[SnapshotKey]) -> None:
        """Load snapshots of a project's file hashes from the file store into the cache.

        A missing or damaged snapshot is cached as None.

        Args:
            keys: For each snapshot, the study version's ID and the phase (freeze or opening).
        """
        store, requested_keys = self._registry.store, list(keys)
        self._snapshots |= self._registry.db.read_with_retry(
            lambda connection: {key: _load_snapshot_or_none(connection, store, key) for key in requested_keys}
        )

    def get_snapshots(self, keys: Sequence[SnapshotKey]) -> list[ProjectSnapshot | None]:
        """Return the cached snapshot of a project's file hashes for each of `keys`.

        Call this only within `run_transaction`, which catches the error that a cache miss raises, fetches the
        snapshot and retries. A missing or damaged snapshot is returned as None.

        Args:
            keys: For each snapshot, the study version's ID and the phase (freeze or opening).
        """
        if missing_keys := [key for key in keys if key not in self._snapshots]:
            raise _CacheMissError(missing_keys)
        return [self._snapshots[key] for key in keys]

    def run_transaction(self, step: Callable[[Connection], T]) -> T:
        """Call the function `step` in a database write transaction, and return its result.

        If `step` requests a snapshot of project file hashes that is not in this cache, the transaction is
        rolled back, the snapshot is fetched from the file store, and `step` is called again.
        """
        while True:
            try:
                return self._registry.db.write_with_retry(step)
            except _CacheMissError as error:
                self.prefetch_snapshots(error.keys)


def make_snapshot_lookup(connection: Connection, store: Store) -> SnapshotLookup:
    """Return a function that loads the project file hashes recorded at given freezes and openings.

    The function reads `store` directly, so do not call it while holding the database's write lock. It raises
    `CheckError` if such a record is missing or damaged.
    """
    return lambda keys: [project_snapshots.load_project_snapshot(connection, store, *key) for key in keys]


def _load_snapshot_or_none(connection: Connection, store: Store, key: SnapshotKey) -> ProjectSnapshot | None:
    try:
        return project_snapshots.load_project_snapshot(connection, store, *key)
    except CheckError:
        return None
