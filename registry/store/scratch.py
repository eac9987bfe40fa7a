"""A store for a job whose outputs are discarded."""

from collections.abc import Iterator

from registry.store.store import Store


class ScratchStore(Store):
    """A file store that reads from `backing_store` but writes to `directory`, for outputs to be discarded."""

    def __init__(self, directory: str, backing_store: Store) -> None:
        super().__init__(directory)
        self._backing_store = backing_store

    def get(self, digest: str) -> bytes:
        """Return the content of the file whose SHA-256 is `digest`, after checking it against that hash.

        The file is read from the underlying store that the constructor received, not from the scratch
        directory.
        """
        return self._backing_store.get(digest)

    def get_buffer(self, digest: str) -> bytes | memoryview:
        """Return the content of the file whose SHA-256 is `digest`, memory-mapped if the file is large.

        The file is read from the underlying store that the constructor received, not from the scratch
        directory.
        """
        return self._backing_store.get_buffer(digest)

    def get_chunks(self, digest: str, size: int) -> Iterator[bytes]:
        """Iterate over the chunks of the file whose SHA-256 is `digest` and whose size in bytes is `size`.

        The file is read from the underlying store that the constructor received, not from the scratch
        directory.
        """
        return self._backing_store.get_chunks(digest, size)
