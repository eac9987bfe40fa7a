"""Importing an archive as a new registry."""

from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection

from registry import progress
from registry.attempts import head_markers
from registry.db import integrity, schema
from registry.db.engine import bulk, catalog
from registry.db.engine.database import Database
from registry.db.engine.location import DatabaseLocation
from registry.db.storage.weights import load_checkpoint_retention
from registry.errors import CheckError, RefusedError
from registry.export.archive.contents import ArchiveSummary, batch_rows
from registry.export.archive.verification import VerifiedArchive, open_verified_archive, sum_file_sizes
from registry.formats.archive import FILES_PREFIX
from registry.handle import Registry
from registry.seal import rollback_recovery
from registry.store import holders, inventory
from registry.store.chunks import iter_file_chunks, verify_chunks
from registry.store.store import Store


def restore_archive(location: DatabaseLocation, path: Path) -> ArchiveSummary:
    """Create a new registry at `location` from the archive at `path`, and return the archive's summary.

    The archive is verified first. Its files are then copied to the new registry's file store and synced to
    disk. Finally, its database rows are inserted in one transaction.

    Raises:
        RefusedError: `location` already contains a registry.
        CheckError: The archive is damaged, or changed while it was read.
    """
    location.require_local_disk()
    if existing := Registry.find(location):
        existing.db.close()
        raise _build_registry_exists_error(location)
    with closing(Database(location)) as database:
        registry = Registry(database)
        store = registry.open_unchecked_store()
        with open_verified_archive(path) as archive:
            registry.create_directories(store)
            _remove_interrupted_import(store)
            _copy_archive_files_to_store(store, archive, path)
            _record_tombstones(store, archive)
            with registry.begin_creation() as target, archive.database.read() as source:
                if target is None:
                    raise _build_registry_exists_error(location)
                with catalog.disable_triggers(target):
                    _copy_rows(source, target)
            rollback_recovery.try_write_opening_markers(registry)
            head_markers.publish_head_and_release_pins(registry, store)
            return archive.summary


def _remove_interrupted_import(store: Store) -> None:
    """Remove the partial files and pins that a killed `sealbook import` left in `store`.

    They are recognized by their owner: a process on this host that holds pins but is no longer running.
    """
    if not (dead_holders := set(filter(holders.is_dead_local_process, store.pins.list_holders()))):
        return
    for item, holder in inventory.build_store_file_inventory(store.volume).partial_files.items():
        if holder in dead_holders:
            store.volume.remove(item.name)
    for holder in dead_holders:
        store.pins.remove_pins(holder, store.pins.list_pins(holder))


def _copy_archive_files_to_store(store: Store, archive: VerifiedArchive, path: Path) -> None:
    with progress.track_task(
        "Importing stored files", sum_file_sizes(archive.zip_file, archive.file_digests)
    ) as task:
        for digest in archive.file_digests:
            with archive.zip_file.open(FILES_PREFIX + digest) as member:
                chunks = task.track_chunks(iter_file_chunks(member))
                store.put_chunks(
                    digest, verify_chunks(chunks, digest, lambda: _build_archive_changed_error(path))
                )


def _record_tombstones(store: Store, archive: VerifiedArchive) -> None:
    """Write a tombstone in the file store `store` for each file that was left out of `archive`.

    A tombstone is a marker that says that a file is absent on purpose, and is not lost. None is written for a
    file that `store` already has intact.
    """
    missing = store.verify_files(archive.omitted_digests)
    deleted_checkpoints = archive.database.read_with_retry(
        load_checkpoint_retention
    ).find_deletable_checkpoints()
    store.tombstones.record_omitted_files(missing.keys() - deleted_checkpoints.keys())
    for digest in missing.keys() & deleted_checkpoints.keys():
        store.tombstones.record_deleted_checkpoint(digest, deleted_checkpoints[digest])


def _copy_rows(source: Connection, target: Connection) -> None:
    with progress.track_task("Importing rows", unit="rows") as task:
        for table in schema.LEDGER_TABLES:
            for batch in batch_rows(integrity.stream_table_rows(source, table)):
                bulk.insert_columns(target, table, bulk.transpose_rows(batch))
                task.advance(len(batch))


def _build_archive_changed_error(path: Path) -> CheckError:
    return CheckError(f"{path} changed while it was read, so nothing was imported.")


def _build_registry_exists_error(location: DatabaseLocation) -> RefusedError:
    return RefusedError(
        f"{location} holds a registry already, and two ledgers cannot be merged.\n"
        "Import into an empty one: sealbook --db NEW_PATH_OR_URL import FILE"
    )
