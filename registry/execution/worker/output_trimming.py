"""Limiting the disk space used by the file that captures a running job's stdout and stderr.

Only the start and the end of the output are needed. The file cannot be rewritten, since the job appends to it
and readers hold offsets into it, so its middle is deallocated in place.
"""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from registry.job.exposure import OUTPUT, get_exposure_offset
from registry.model.output import MAX_LOG_BYTES

TAIL_BYTES = 64_000_000  # a reader that is further behind the end of the file may find zeros
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_BLOCK_BYTES = 512  # the unit of `st_blocks`


def trim_output(attempt_path: Path) -> None:
    """Deallocate the middle of the job's stdout and stderr file in `attempt_path`, if the file is large.

    The first `MAX_LOG_BYTES` and the last `TAIL_BYTES` are kept. If the job has gained access to held-out
    data, `MAX_LOG_BYTES` on each side of that point in the output are kept too.
    """
    with suppress(OSError):
        status = (attempt_path / OUTPUT).stat()
        if sys.platform != "linux" or status.st_blocks * _BLOCK_BYTES < TAIL_BYTES + 4 * MAX_LOG_BYTES:
            return
        end, exposure = status.st_size - TAIL_BYTES, get_exposure_offset(attempt_path) or 0
        descriptor = os.open(attempt_path / OUTPUT, os.O_WRONLY)
        try:
            _deallocate_byte_range(descriptor, MAX_LOG_BYTES, min(end, exposure - MAX_LOG_BYTES))
            _deallocate_byte_range(descriptor, exposure + MAX_LOG_BYTES, end)
        finally:
            os.close(descriptor)


def _deallocate_byte_range(descriptor: int, start: int, end: int) -> None:
    """Deallocate the bytes from `start` to `end` of the open file `descriptor`, keeping the file's size.

    This has no effect on a file system without sparse files.
    """
    if start < end:
        ctypes.CDLL(None).fallocate(descriptor, _PUNCH_HOLE, ctypes.c_long(start), ctypes.c_long(end - start))
