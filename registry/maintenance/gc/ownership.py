"""Checking that no other database refers to the store's files, which `gc` would otherwise delete."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from registry.attempts import head_markers
from registry.db.ledger import LedgerHead
from registry.errors import InputError, RefusedError
from registry.handle import Registry

_REGISTRY_ID = re.compile("[0-9a-f]{32}")
_HASH_PREFIX_LENGTH = 16


@dataclass(frozen=True)
class ForeignRegistries:
    """Evidence, from marker files in the file store, that other databases use the same store.

    Attributes:
        registry_ids: The IDs of the other registries that have a marker file in the store.
        unknown_heads: The ledger events that have a marker file in the store but are missing from this
            database. They were written by a copy of this database, or by this database before it was rolled
            back.
    """

    registry_ids: list[str]
    unknown_heads: list[LedgerHead]


def require_unshared_store(registry: Registry, disowned: Collection[str]) -> ForeignRegistries:
    """Check that no other database uses the registry's file store, except those that `disowned` names.

    Marker files in the store reveal another database. They hold either the ID of another registry, or the
    hash of a ledger event that only another copy of this database has.

    Args:
        disowned: The `--disown` values, which identify databases whose files may be removed. Each value is a
            prefix of such an ID or hash.

    Returns:
        The registry IDs and ledger events of the other databases, all of which match a prefix in `disowned`.

    Raises:
        RefusedError: The ID or hash of another database matches no prefix in `disowned`.
    """
    marked_ids = filter(_REGISTRY_ID.fullmatch, registry.store.volume.list_names("registries"))
    other_ids = sorted(set(marked_ids) - {registry.id})
    foreign = ForeignRegistries(other_ids, head_markers.list_ledger_heads_missing_from_db(registry))
    prefixes = tuple(disowned)
    if registries := [name for name in foreign.registry_ids if not name.startswith(prefixes)]:
        raise RefusedError(
            f"another registry keeps its files in {registry.store_url} too (ID {', '.join(registries)}), "
            "and gc would remove them.\n"
            "If it is in use, copy the store, and point its SEALBOOK_STORE at the copy. Once it has its own "
            f"store, or is gone for good, run: sealbook gc {_format_disown_options([*disowned, *registries])}"
        )
    if events := [head for head in foreign.unknown_heads if not head.sha256.startswith(prefixes)]:
        hashes = [head.sha256[:_HASH_PREFIX_LENGTH] for head in events]
        raise RefusedError(
            f"the store {registry.store_url} knows event {events[-1].id:,} of this registry ({hashes[-1]}), "
            "which this database lacks. The database is an old backup or a copy, and gc would remove the "
            "files of the work that it does not know.\n"
            "Use the newest database, or give the other copy a copy of the store. If that work is gone for "
            f"good, run: sealbook gc {_format_disown_options([*disowned, *hashes])}"
        )
    return foreign


def validate_disown_prefixes(foreign: ForeignRegistries, disowned: Collection[str]) -> None:
    """Check that each `--disown` value identifies another database that uses the file store.

    Args:
        foreign: The registry IDs and ledger events that other databases have recorded in the store.
        disowned: The `--disown` values, each a prefix of a registry ID or of a ledger event's hash.

    Raises:
        InputError: A value in `disowned` matches nothing in `foreign`.
    """
    names = [*foreign.registry_ids, *(head.sha256 for head in foreign.unknown_heads)]
    for prefix in disowned:
        if not any(name.startswith(prefix) for name in names):
            raise InputError(
                f"--disown {prefix} matches no other registry ID and no unknown event hash in the store. "
                "Omit it."
            )


def remove_other_registry_markers(registry: Registry, foreign: ForeignRegistries) -> None:
    """Delete the marker files which show that other databases use the file store of `registry`.

    Args:
        foreign: The registry IDs and ledger events whose marker files to delete.
    """
    for name in foreign.registry_ids:
        registry.store.volume.remove(f"registries/{name}")
    head_markers.remove_head_markers(registry, set(foreign.unknown_heads))


def _format_disown_options(names: list[str]) -> str:
    return " ".join(f"--disown {name}" for name in names)
