"""Files as streams of chunks, so that none has to fit in memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO

CHUNK_BYTES = 1 << 20


def iter_file_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Iterate over the rest of `file` in chunks of `CHUNK_BYTES`."""
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def split_into_chunks(content: bytes | bytearray | memoryview) -> Iterator[bytes]:
    """Iterate over copies of consecutive `CHUNK_BYTES` slices of `content`."""
    view = memoryview(content)
    byte_view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
    return (
        byte_view[start : start + CHUNK_BYTES].tobytes() for start in range(0, len(byte_view), CHUNK_BYTES)
    )


def tee_chunks(chunks: Iterable[bytes], file: IO[bytes]) -> Iterator[bytes]:
    """Write each of the `chunks` to `file`, then yield it."""
    for chunk in chunks:
        file.write(chunk)
        yield chunk


def hash_chunks(chunks: Iterable[bytes]) -> str:
    """Return the hexadecimal SHA-256 of the concatenated `chunks`."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def verify_chunks(
    chunks: Iterable[bytes], digest: str, build_error: Callable[[], Exception]
) -> Iterator[bytes]:
    """Yield the `chunks`, then raise `build_error()` unless their SHA-256 equals `digest`."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
        yield chunk
    if hasher.hexdigest() != digest:
        raise build_error()
