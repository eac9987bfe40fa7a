"""Garbage collection: removing unneeded files from the store, safely alongside running jobs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from registry import progress
from registry.attempts import head_markers, lifecycle
from registry.db import ledger
from registry.db.storage.files import get_referenced_hashes
from registry.execution.worker import finalize
from registry.handle import Registry
from registry.maintenance.gc import ownership
from registry.maintenance.gc.live_set import LivenessScanner, LiveSet, find_dead_attempts
from registry.model.states import JobState, Status
from registry.model.version import VersionName
from registry.seal import checkpoints, rollback_recovery
from registry.seal.checkpoints import CheckpointDeletionPlan
from registry.store import deletion_locks, inventory, marker_files
from registry.store.store import get_digest_path
from registry.store.volume import StoreError, VolumeFile

BATCH_SIZE = 1000  # files that are locked for deletion at a time


class GarbageKind(StrEnum):
    """A category of files that `gc` removes. The value is its description for the user."""

    ORPHAN = "files that no row names"
    PARTIAL = "half-written files"
    SNAPSHOT = "snapshots that no job can resume from"
    CHECKPOINT = "checkpoints"


@dataclass(frozen=True)
class GcResult:
    """The sizes of the files that `gc` removed, or would remove in a dry run, and of those that it kept."""

    removed_sizes: dict[GarbageKind, list[int]] = field(
        default_factory=lambda: {kind: [] for kind in GarbageKind}
    )
    in_use_sizes: list[int] = field(default_factory=list)  # files that running or resumable work needs
    deletion_plan: CheckpointDeletionPlan | None = None


def collect_garbage(
    registry: Registry,
    study: VersionName | None,
    disowned: Collection[str],
    *,
    dry_run: bool,
    with_lost: bool = False,
) -> GcResult:
    """Remove unneeded files from the registry's file store, and return their sizes.

    The unneeded files are those that no database row references, partly written files, and snapshots of job
    state from which no job can resume.

    Args:
        study: A finished study whose model checkpoints are removed too, or None.
        disowned: The `--disown` values, which identify other databases that have used the store and whose
            files may be removed. Each value is a prefix of either another registry's ID or the hash of a
            ledger event that only another copy of this database has.
        dry_run: Whether to only report what would be removed.
        with_lost: Whether to also record the already missing checkpoints of `study` as deliberately deleted.

    Raises:
        RefusedError: The database was rolled back, another registry uses the store, or `study` is unfinished.
            These conditions are checked before anything is written.
    """
    rollback_recovery.require_no_rollback(registry, "nothing was removed")
    foreign_registries = ownership.require_unshared_store(registry, disowned)
    ownership.validate_disown_prefixes(foreign_registries, disowned)
    lost_attempts = registry.db.read_with_retry(find_dead_attempts)
    if study:
        registry.db.read_with_retry(
            lambda connection: checkpoints.require_finished_study(connection, study, lost_attempts)
        )
    if not dry_run:
        ownership.remove_other_registry_markers(registry, foreign_registries)
        _record_lost_attempts(registry)
        head_markers.publish_head(registry)

    store_inventory = inventory.build_store_file_inventory(registry.store.volume)
    scanner = LivenessScanner(registry, dry_run=dry_run, lost_attempts=lost_attempts if dry_run else ())
    with registry.db.read() as connection:
        deletion_plan = (
            checkpoints.plan_checkpoint_deletion(
                connection, study.plain, store_inventory.file_sizes, with_lost=with_lost
            )
            if study
            else None
        )
    collector = _Collector(
        registry, scanner, disowned, GcResult(deletion_plan=deletion_plan), dry_run=dry_run
    )
    collector.remove_temporary_files(store_inventory)
    collector.remove_orphans(store_inventory.file_sizes)
    if study and deletion_plan:
        collector.remove_checkpoints(study, deletion_plan)
    return collector.result


def _record_lost_attempts(registry: Registry) -> None:
    """Record the attempts whose process has died as lost, so that their files can be garbage-collected.

    Until its end is recorded, an attempt could still commit its results, so its files must be kept.
    """
    finalize.recover_orphaned_attempts(registry)
    if registry.db.read_with_retry(find_dead_attempts):
        with registry.db.write() as connection:
            for attempt_id, reason in find_dead_attempts(connection).items():
                lifecycle.abandon_attempt(connection, attempt_id, JobState(Status.LOST, reason, 1))


class _Collector:
    """The deletion steps of one garbage collection. Each step adds its files' sizes to `result`."""

    def __init__(
        self,
        registry: Registry,
        scanner: LivenessScanner,
        disowned: Collection[str],
        result: GcResult,
        *,
        dry_run: bool,
    ) -> None:
        self._registry, self._volume = registry, registry.store.volume
        self._scanner, self._disowned = scanner, disowned
        self.result, self._dry_run = result, dry_run
        self._referenced: set[str] = set()
        self._referenced_until = 0

    def remove_temporary_files(self, store_inventory: inventory.Inventory) -> None:
        """Remove abandoned partial files, unresumable job snapshots, and dead processes' pins and locks.

        Call this before `remove_orphans`, which deletes the files that those snapshots refer to. In the other
        order, an interruption could leave a snapshot that refers to a deleted file.
        """
        holders_by_lock = deletion_locks.list_deletion_locks(self._volume)
        live_set = self._scan_live_set()
        for item, holder in store_inventory.partial_files.items():
            if self._scanner.is_file_abandoned(item.name, holder, live_set):
                self._remove_temporary_file(GarbageKind.PARTIAL, item)
            else:
                self.result.in_use_sizes.append(item.size)
        for name in store_inventory.snapshots.keys() - live_set.snapshot_names:
            self._remove_temporary_file(GarbageKind.SNAPSHOT, store_inventory.snapshots[name])
        if not self._dry_run:
            for holder, pins in live_set.dead_pins.items():
                self._registry.store.pins.remove_pins(holder, pins)
            for name, holder in holders_by_lock.items():
                if self._scanner.is_file_abandoned(name, holder, live_set):
                    deletion_locks.remove_deletion_lock(self._volume, name)

    def remove_orphans(self, sizes_by_digest: Mapping[str, int]) -> None:
        referenced = self._filter_referenced_digests(sizes_by_digest)
        orphans = {digest: size for digest, size in sizes_by_digest.items() if digest not in referenced}
        self._remove_hashed_files(
            GarbageKind.ORPHAN, orphans, self._filter_referenced_digests, lambda _: None
        )

    def remove_checkpoints(self, study: VersionName, deletion_plan: CheckpointDeletionPlan) -> None:
        if (deletion_plan.to_record or deletion_plan.lost) and not self._dry_run:
            # a tombstone has no effect without its row, so a kill in between is harmless
            for digest in deletion_plan.lost:
                self._registry.store.tombstones.record_deleted_checkpoint(digest, study.plain)
            checkpoints.record_checkpoint_deletion(
                self._registry, study, deletion_plan.to_record | deletion_plan.lost
            )
            head_markers.publish_head(self._registry)
        self._remove_hashed_files(
            GarbageKind.CHECKPOINT,
            deletion_plan.to_remove,
            lambda digests: self._registry.db.read_with_retry(
                partial(checkpoints.filter_needed_checkpoints, digests=digests)
            ),
            partial(self._registry.store.tombstones.record_deleted_checkpoint, study=study.plain),
        )

    def _scan_live_set(self) -> LiveSet:
        """Return the files that unfinished jobs need, and check that no other registry uses the store.

        The check must come after the scan for those files. A registry that is being imported protects its
        files with pins, and writes its ID to the store just before it releases the pins. In this order,
        either the scan sees the pins or the check sees the ID.
        """
        live_set = self._scanner.scan_live_set()
        ownership.require_unshared_store(self._registry, self._disowned)
        return live_set

    def _filter_referenced_digests(self, digests: Iterable[str]) -> set[str]:
        with self._registry.db.read() as connection:
            self._referenced |= get_referenced_hashes(connection, after=self._referenced_until)
            self._referenced_until = ledger.get_ledger_head(connection).id
        return self._referenced.intersection(digests)

    def _remove_temporary_file(self, kind: GarbageKind, item: VolumeFile) -> None:
        self.result.removed_sizes[kind].append(item.size)
        if self._dry_run:
            return
        if item.name.startswith("snapshots/"):
            directory, _, name = item.name.rpartition("/")
            marker_files.remove_markers(self._volume, directory, [name])
        else:
            self._volume.remove(item.name)

    def _remove_hashed_files(
        self,
        kind: GarbageKind,
        sizes: Mapping[str, int],
        filter_needed: Callable[[Collection[str]], set[str]],
        before_removal: Callable[[str], None],
    ) -> None:
        """Remove the files in `sizes` that are not needed, largest first.

        The files are processed in batches. Each batch is first locked for deletion, then checked against the
        pins and the database, and only then deleted. This order makes deletion safe while other processes
        write to the store; `registry.store.pins` explains why.

        Args:
            kind: The category under which the removed files are reported.
            sizes: The size of each candidate file, by hash.
            filter_needed: A function that takes file hashes and returns those that the database still needs.
            before_removal: A function that is called with each file's hash just before the file is deleted.
        """
        if not sizes:
            return
        live_set = self._scan_live_set()
        pending = sorted(
            (digest for digest in sizes if not live_set.contains_digest(digest)),
            key=lambda digest: -sizes[digest],
        )
        self.result.in_use_sizes.extend(sizes[digest] for digest in sizes if live_set.contains_digest(digest))
        if self._dry_run:
            self.result.removed_sizes[kind] += [sizes[digest] for digest in pending]
            return

        def remove_file(
            locks: deletion_locks.DeletionLock, live_set: LiveSet, needed: set[str], digest: str
        ) -> bool:
            """Remove the file with hash `digest`, unless it is in `needed` or `live_set`.

            Return False if the deletion lock `locks` expired first, so that the caller must lock the file and
            try again. Otherwise return True.
            """
            is_removed = False
            if not (digest in needed or live_set.contains_digest(digest)):
                if not locks.is_expired:
                    before_removal(digest)
                    is_removed = locks.delete_file(digest, get_digest_path(digest))
                if not is_removed and locks.is_expired:
                    return False
            (self.result.removed_sizes[kind] if is_removed else self.result.in_use_sizes).append(
                sizes[digest]
            )
            task.advance(sizes[digest])
            return True

        with progress.track_task(f"Removing {kind}", sum(sizes[digest] for digest in pending)) as task:
            while pending:
                with deletion_locks.acquire_deletion_lock(self._volume, pending[:BATCH_SIZE]) as locks:
                    step = partial(remove_file, locks, self._scan_live_set(), filter_needed(locks.digests))
                    results = marker_files.map_requests_concurrently(self._volume, step, locks.digests)
                if not any(results):
                    raise StoreError(
                        f"the store {self._volume.url} or the database answers too slowly for files to be "
                        "removed safely.\nRepeat the command later."
                    )
                retry_digests = [
                    digest for digest, is_done in zip(locks.digests, results, strict=True) if not is_done
                ]
                pending[: len(results)] = retry_digests
