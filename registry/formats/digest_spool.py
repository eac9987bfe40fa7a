"""A temporary buffer for the 64-bit hashes (digests) of a data split's examples.

A column's digests are computed in several variants, such as with and without text normalization, and only the
variants that differ are stored. The output file's header lists the stored variants and comes first, so all
digests must be computed before that file is written.

The digests can be larger than the data, as for a table of small integers, so the buffer spills to a temporary
file.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np

from registry.errors import InputError
from registry.formats.array_file import LazyTensor
from registry.formats.example_digests_v1 import Digests

_IN_MEMORY_BYTES = 16 << 20
_DIGEST = np.dtype("<u8")
_Extent = tuple[int, int]  # offset and length, in bytes


class DigestSpool:
    """A buffer for the hashes (digests) of a data split's values, one for each row of each column.

    Args:
        file: The open temporary file in which the hashes are kept.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0

    def add_column(
        self, batches: Iterable[Mapping[str, Digests]], default_variant: str
    ) -> dict[str, LazyTensor]:
        """Write the per-row hashes (digests) of one column to the buffer.

        Args:
            batches: One mapping for each batch of rows, from a variant's name to the digests of those rows. A
                variant is one way of hashing the values, such as with or without text normalization.
            default_variant: The name of the variant that is always kept.

        Returns:
            Tensors that read the buffered digests, by variant name. A variant whose digests all equal those
            of `default_variant` is omitted.
        """
        extents: dict[str, list[_Extent]] = defaultdict(list)
        for batch in batches:
            default_extent = self._write_digests(batch[default_variant])
            for variant, digests in batch.items():
                is_same = variant == default_variant or np.array_equal(digests, batch[default_variant])
                extents[variant].append(default_extent if is_same else self._write_digests(digests))
        return {
            key: self._build_tensor(variant_extents)
            for key, variant_extents in extents.items()
            if key == default_variant or variant_extents != extents[default_variant]
        }

    def _write_digests(self, digests: Digests) -> _Extent:
        start, self._size = self._size, self._size + digests.nbytes
        try:
            self._file.seek(start)
            self._file.write(digests.astype(_DIGEST, copy=False).tobytes())
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot buffer a split's digests in {tempfile.gettempdir()}: {error.strerror}.\n"
                "Set TMPDIR to a directory on a larger disk."
            ) from None
        return start, digests.nbytes

    def _build_tensor(self, extents: list[_Extent]) -> LazyTensor:
        def iter_chunks() -> Iterator[bytes]:
            for start, size in extents:
                self._file.seek(start)
                yield self._file.read(size)

        return LazyTensor(_DIGEST, (sum(size for _, size in extents) // _DIGEST.itemsize,), iter_chunks)


@contextmanager
def open_digest_spool() -> Iterator[DigestSpool]:
    """Yield a `DigestSpool`, a buffer for hashes that is backed by a temporary file.

    The file is closed on exit, so the tensors that the buffer returns can be read only within the `with`
    block.
    """
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
    try:
        yield DigestSpool(file)
    finally:
        with suppress(OSError):  # on a full disk, closing retries the failed write
            file.close()
