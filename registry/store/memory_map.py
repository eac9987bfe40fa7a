"""Copy-on-write memory maps of large files. Writes to a map affect neither the file nor other readers."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from typing import IO

MIN_MAPPED_BYTES = 8 << 20  # a smaller file is simply read

# Without this flag, Linux refuses to map a file that is larger than memory, in case all of it were changed.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MAP_FAILED = ctypes.c_void_p(-1).value

# Before Python 3.13, each `mmap.mmap` holds a file descriptor, and a stage may keep thousands of checkpoints.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_file(file: IO[bytes], size: int) -> memoryview | None:
    """Map `size` bytes of `file` copy-on-write, or return None if `mmap` fails.

    The memory is unmapped when the last reference to it is dropped.
    """
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    if (address := _libc.mmap(None, size, protection, flags, file.fileno(), 0)) == _MAP_FAILED:
        return None
    pages = (ctypes.c_ubyte * size).from_address(address)
    # At exit, a thread or another handler may still be reading the arrays.
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return memoryview(pages).cast("B")


def concatenate_chunks(chunks: Iterable[bytes]) -> memoryview:
    """Concatenate `chunks` into one writable buffer. Unlike `bytes.join`, it does not hold the data twice."""
    content = bytearray()
    for chunk in chunks:
        content += chunk
    return memoryview(content)


def get_file_size(file: IO[bytes]) -> int:
    """Return the size of the open `file`, in bytes."""
    return os.fstat(file.fileno()).st_size
