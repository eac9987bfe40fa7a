"""Copies each opening and look to a marker file in the store, to restore it after a database rollback.

A marker is written after the database commit, so the store never has a marker for an opening that did not
happen. It is written before any held-out job starts, so an opening without a marker has revealed no data yet.
"""

from sqlalchemy import Connection

from registry.db.seal import recovered_openings
from registry.errors import CheckError, RefusedError, SealbookError
from registry.handle import Registry
from registry.integrity import rollback_detection
from registry.log import get_logger
from registry.model.caveats import format_truncated_list
from registry.splits import storage
from registry.store.opening_markers import OpeningMarkers
from registry.store.store import Store, get_digest_path
from registry.store.volume import StoreError

logger = get_logger(__name__)


def write_opening_markers(registry: Registry, *, replace_damaged: bool = False) -> None:
    """Write a marker file to the file store for each opening and look that lacks one.

    The marker is a copy of the database rows, from which they can be restored after a database rollback.

    Args:
        replace_damaged: Whether to also rewrite markers that cannot be read.
    """
    markers = _get_opening_markers(registry)
    marked_events = markers.list_event_hashes()
    for event, rows in registry.db.read_with_retry(recovered_openings.get_opening_records).items():
        if event not in marked_events or (replace_damaged and markers.read(event) is None):
            markers.write(event, [vars(row) for row in rows])


def try_write_opening_markers(registry: Registry) -> None:
    """Call `write_opening_markers`, and log a failure instead of raising it.

    The failure is tolerable because a later command writes the missing marker files.
    """
    try:
        write_opening_markers(registry)
    except SealbookError as error:
        logger.debug("Cannot write the opening markers: %s", error)


def require_opening_preconditions(registry: Registry) -> None:
    """Check that the database has every opening that the store has, and that the store is writable.

    Raises:
        RefusedError: The database was rolled back.
        StoreError: A marker cannot be written.
    """
    require_no_rollback(registry, "nothing was opened")
    try:
        _get_opening_markers(registry).check_writable()
    except StoreError as error:
        raise StoreError(
            f"{error}\nThe store must remember each opening, so nothing was opened. "
            "Make it writable, and repeat the command."
        ) from None


def require_openings_in_sync(registry: Registry) -> None:
    """Ensure that the database and the file store record the same openings, as held-out jobs require.

    An opening that only the database has is written to the store as a marker file.

    Raises:
        RefusedError: The store has an opening that the database lacks, so the database was rolled back.
        StoreError: A missing marker cannot be written.
    """
    require_no_rollback(registry, "no held-out job was started")
    try:
        write_opening_markers(registry)
    except StoreError as error:
        raise StoreError(
            f"{error}\nThe opening is on record, but no held-out job starts until the store remembers it "
            "too. Make the store writable, and repeat the command: that is no second opening."
        ) from None


def recover_openings(registry: Registry) -> list[str]:
    """Restore the openings and looks that a database rollback erased, from their marker files in the store.

    Returns:
        Messages that describe what was restored and what could not be.
    """
    store, registry_id = registry.store, registry.id
    write_opening_markers(registry, replace_damaged=True)
    unrecorded = registry.db.read_with_retry(
        lambda connection: rollback_detection.list_unrecorded_openings(connection, store, registry_id)
    )

    def write_recovered_rows(connection: Connection) -> None:
        # A concurrent repair may have recorded some of the openings already.
        known_events = recovered_openings.get_opening_event_hashes(connection)
        if rows := [
            row
            for opening in unrecorded
            if opening.event_sha256 not in known_events
            for row in opening.records
        ]:
            versions = dict.fromkeys(f"{row.study} v{row.number}" for row in rows)
            recovered_openings.record_recovered_openings(
                connection, format_truncated_list(list(versions)), rows
            )

    if unrecorded:
        registry.db.write_with_retry(write_recovered_rows)
    messages = [_describe_recovery(opening) for opening in unrecorded]
    for digests_sha256, data_sha256 in registry.db.read_with_retry(
        rollback_detection.find_unregistered_digest_files
    ).items():
        if digests_sha256 not in store.tombstones.omitted_digests and not _ensure_digests_file(
            store, digests_sha256, data_sha256
        ):
            # Without a tombstone the audit would always report the file as missing, and export would fail.
            store.volume.remove(get_digest_path(digests_sha256))
            store.tombstones.record_omitted_files([digests_sha256])
            messages.append(
                f"The data of a recalled opening ({data_sha256[:12]}) is gone, and so are its digests. "
                "Only the very same split can still be recognised."
            )
    return messages


def _describe_recovery(opening: rollback_detection.UnrecordedOpening) -> str:
    if not opening.records:
        return f"Not put back on record: {opening}."
    effect = "attempt at that job" if opening.records[0].look else "opening of those examples"
    description = rollback_detection.describe_opening(opening.records)
    return f"Put back on record: {description}. Any later {effect} is exploratory."


def _ensure_digests_file(store: Store, digests_sha256: str, data_sha256: str) -> bool:
    """Recompute a split's file of example hashes if it is damaged, and return whether it is now intact.

    Args:
        digests_sha256: The hash of that file in `store`.
        data_sha256: The hash of the split's data, from which the file is recomputed.
    """
    if not store.verify_files([digests_sha256]):
        return True
    try:
        return bool(storage.restore_digest_files(store, data_sha256, [digests_sha256]))
    except CheckError:  # the split's data is missing or damaged too
        return False


def require_no_rollback(registry: Registry, consequence: str) -> None:
    """Raise `RefusedError` if the store has a marker of an opening or look that the database lacks.

    Args:
        consequence: The clause that starts the error message, such as "nothing was opened".
    """
    store, registry_id = registry.store, registry.id
    if unrecorded := registry.db.read_with_retry(
        lambda connection: rollback_detection.list_unrecorded_openings(connection, store, registry_id)
    ):
        more = f" (and {len(unrecorded) - 1:,} more)" if unrecorded[1:] else ""
        raise RefusedError(f"{consequence}: {unrecorded[0]}{more}.\n{rollback_detection.ROLLBACK_ADVICE}")


def _get_opening_markers(registry: Registry) -> OpeningMarkers:
    return OpeningMarkers(registry.store.volume, registry.id)
