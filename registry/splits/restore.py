"""Restores splits whose data an imported archive omitted, when a data loader returns the same data."""

from collections.abc import Iterable

from registry.db.studies.versions import get_digest_files_by_split
from registry.handle import Registry
from registry.model.data import Split
from registry.splits import storage


def restore_omitted_splits(registry: Registry, splits: Iterable[Split]) -> list[str]:
    """Store those `splits` whose files an imported archive omitted, and return their names.

    `splits` come from a data loader. They are matched with the omitted files by hash, so only the original
    data is restored.
    """
    store, omitted_hashes = registry.store, registry.store.tombstones.omitted_digests
    if not omitted_hashes:
        return []
    digests = registry.db.read_with_retry(get_digest_files_by_split)
    restored = []
    for split in splits:
        files = digests.get(split.sha256, set())
        if split.content is not None and {split.sha256, *files} & omitted_hashes:
            storage.store_split_data(store, split)
            storage.restore_digest_files(store, split.sha256, files & omitted_hashes)
            restored.append(split.name)
    return restored
