"""Writes the ID and hash of the ledger's latest event (its head) to a marker file in the file store.

If `sealbook gc` finds a marker for an event that the database lacks, it knows that the database is out of
date, and may lack references to stored files.

A process writes the marker before it releases its pins, so a newly referenced file is always protected by
either a pin or a marker. If the marker cannot be written, no job fails: the pins just remain until `gc` finds
that their process has exited.
"""

import re

from registry.db import ledger
from registry.db.engine.errors import DatabaseError
from registry.db.ledger import LedgerHead
from registry.db.storage.gc import get_event_hashes
from registry.errors import SealbookError
from registry.handle import Registry
from registry.log import get_logger
from registry.store import holders, marker_files
from registry.store.store import Store
from registry.store.volume import StoreError

logger = get_logger(__name__)

_MARKER_NAME = re.compile(r"(\d{1,18})-([0-9a-f]{64})")


def publish_head(registry: Registry, last_published: LedgerHead | None = None) -> LedgerHead | None:
    """Record the ID and hash of the ledger's latest event (its head) as a marker file in the file store.

    Older marker files are deleted, except those whose events are missing from the database.

    Args:
        last_published: The head that an earlier call returned. Nothing is written if the head is unchanged.

    Returns:
        The head, or None if accessing the database or the store failed.
    """
    try:
        with registry.db.read(wait=False) as connection:
            head = ledger.get_ledger_head(connection)
        if head != last_published:
            published = _list_stored_ledger_heads(registry)
            if head not in published:
                marker_files.create_marker(
                    registry.store.volume, f"heads/{registry.id}/{_format_marker_name(head)}"
                )
            if earlier := [other for other in published if other.id < head.id]:
                remove_head_markers(registry, set(earlier) - _find_missing_heads(registry, earlier))
    except (DatabaseError, StoreError) as error:
        logger.debug("Could not publish the ledger head: %s", type(error).__name__)
        return None
    return head


def publish_head_and_release_pins(registry: Registry, store: Store | None = None) -> None:
    """Record the ledger's latest event in the file store, and then release this process's pins.

    Call it only when no thread still has to commit a row that refers to a pinned file. Failures are logged,
    and leave the pins in place.

    Args:
        store: The store that holds the pins. The default is `registry.store`.
    """
    try:
        if publish_head(registry):
            (store or registry.store).pins.release_process_pins()
    except SealbookError as error:
        logger.debug("Could not release this process's pins: %s", type(error).__name__)


def release_work_order_pins(registry: Registry, first_attempt_id: int) -> None:
    """Release the pins that protect a batch of jobs' stored files from garbage collection.

    The ledger's latest event is recorded in the file store first, and the pins remain if that fails. All the
    attempts in the batch must have ended.

    Args:
        first_attempt_id: The ID of the batch's first attempt, under which the pins are held.
    """
    holder = holders.get_attempt_holder(first_attempt_id)
    try:
        if (pins := registry.store.pins.list_pins(holder)) and publish_head(registry):
            registry.store.pins.remove_pins(holder, pins)
    except StoreError as error:
        logger.debug("Could not release the pins of attempt %s: %s", first_attempt_id, type(error).__name__)


def list_ledger_heads_missing_from_db(registry: Registry) -> list[LedgerHead]:
    """Return the ledger events that have a marker file in the store but no database row, oldest first.

    Any such event shows that the database is out of date.
    """
    return sorted(
        _find_missing_heads(registry, _list_stored_ledger_heads(registry)), key=lambda head: head.id
    )


def remove_head_markers(registry: Registry, heads: set[LedgerHead]) -> None:
    """Delete the marker files of the ledger events `heads` from the file store."""
    for head in heads:
        registry.store.volume.remove(f"heads/{registry.id}/{_format_marker_name(head)}")


def _list_stored_ledger_heads(registry: Registry) -> list[LedgerHead]:
    matches = map(_MARKER_NAME.fullmatch, registry.store.volume.list_names(f"heads/{registry.id}"))
    return [LedgerHead(int(match[1]), match[2]) for match in matches if match]


def _find_missing_heads(registry: Registry, heads: list[LedgerHead]) -> set[LedgerHead]:
    with registry.db.read(wait=False) as connection:
        known_hashes = get_event_hashes(connection, [head.id for head in heads])
    return {head for head in heads if head.sha256 not in known_hashes}


def _format_marker_name(head: LedgerHead) -> str:
    return f"{head.id}-{head.sha256}"
