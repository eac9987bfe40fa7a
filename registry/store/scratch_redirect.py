"""Creates and reopens scratch stores, which read from the registry's store but write to another directory.

That directory records the URL of the registry's store, so any process of a job can reopen the scratch store
from its path alone.
"""

import os
from pathlib import Path

from registry.store.scratch import ScratchStore
from registry.store.store import Store

_BACKING_URL_FILE = "reads-from"  # contains the URL of the registry's store


def create_scratch_store(directory: Path, backing_url: str, registry_id: str) -> ScratchStore:
    """Create a file store that writes to `directory` but reads from the store at `backing_url`.

    `backing_url` is saved in `directory`, so that other processes can reopen the new store from its path.

    Args:
        registry_id: The ID of the registry that will use the new store. It is recorded in `directory`.
    """
    store = ScratchStore(str(directory), Store(backing_url))
    store.add_registry(registry_id)
    (directory / _BACKING_URL_FILE).write_text(backing_url)
    return store


def open_store(url: str) -> Store:
    """Open and return the file store at `url`.

    If `url` is a local directory in which `create_scratch_store` saved the URL of another store, the result
    is a `ScratchStore`, which writes to that directory but reads from the other store.
    """
    if "://" not in url and os.path.isfile(redirect_path := Path(url, _BACKING_URL_FILE)):  # noqa: PTH113
        return ScratchStore(url, Store(redirect_path.read_text()))
    return Store(url)
