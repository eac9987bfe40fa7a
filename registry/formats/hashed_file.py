"""Hashes a safetensors file without storing it, so that the caller can decide later whether to store it."""

import hashlib
from collections.abc import Iterator

from xxhash import xxh3_128

from registry import progress
from registry.errors import InputError
from registry.formats.array_file import ArrayFile


class HashedFile:
    """A safetensors file that is generated on demand, together with its size and SHA-256.

    The constructor computes the SHA-256, and the file is stored later. Its bytes are generated from arrays
    that the user's data loader owns, so they could change between hashing and storing. `iter_chunks` detects
    such a change with an xxHash checksum, which is much faster than a second SHA-256.

    Args:
        subject: The name by which progress reports and error messages refer to the data.
    """

    def __init__(self, file: ArrayFile, subject: str) -> None:
        self._file, self._subject, self.size = file, subject, file.size
        digest, checksum = hashlib.sha256(), xxh3_128()
        with progress.track_task(f"Hashing {subject}", file.size) as task:
            for chunk in task.track_chunks(file.iter_chunks()):
                digest.update(chunk)
                checksum.update(chunk)
        self.sha256, self._checksum = digest.hexdigest(), checksum.digest()

    def iter_text_chunks(self) -> Iterator[bytes]:
        """Yield the parts of the safetensors file that may contain text: its header and uint8 tensors."""
        return self._file.iter_text_chunks()

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the bytes of the safetensors file, and check that they have not changed since it was hashed.

        Raises:
            InputError: The arrays from which the file is generated have changed since this object was
                created. This is raised after the last chunk.
        """
        checksum = xxh3_128()
        for chunk in self._file.iter_chunks():
            checksum.update(chunk)
            yield chunk
        if checksum.digest() != self._checksum:
            raise InputError(
                f"The arrays of {self._subject} changed after the loader had returned them, "
                "so they were not stored.\n"
                "Run again while nothing writes to them, or to a file that they map."
            )
