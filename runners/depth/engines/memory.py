"""Recover from GPU out-of-memory errors by halving the number of runs on the device."""

import gc
import math
import sys
from collections.abc import Callable

import torch

from runners.depth.engines.interface import Engine
from sealbook import SealbookError


class InsufficientMemoryError(SealbookError):
    """The GPU has too little free memory for even one run."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports exhausted GPU memory.

    Only PyTorch's allocator raises `OutOfMemoryError`, so CUDA, cuBLAS and Triton are matched by message.
    """
    return isinstance(error, torch.OutOfMemoryError | InsufficientMemoryError) or any(
        fragment in str(error) for fragment in ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    )


def halve_run_count(runs: int) -> int:
    """Return half of `runs`, rounded up."""
    return math.ceil(runs / 2)


def retry_on_out_of_memory[Result](engine: Engine, operation: Callable[[], Result]) -> Result:
    """Call `operation` and return its result, retrying whenever the GPU runs out of memory.

    Before each retry, `engine` halves the number of training runs that it keeps on the GPU. `operation` must
    be safe to repeat.

    Raises:
        InsufficientMemoryError: Memory runs out with a single run on the device.
    """
    while True:
        try:
            return operation()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if engine.max_resident_runs == 1:
                raise InsufficientMemoryError(
                    f"The GPU has too little free memory for even one run: {str(error).partition('. ')[0]}.\n"
                    'Free GPU memory, reduce the parameter "hidden", or use --device cpu.'
                ) from None
        # The traceback holds the failed call's tensors, so they can be freed only after the `except` block.
        gc.collect()
        previous_count = engine.max_resident_runs
        engine.halve_resident_runs()
        torch.cuda.empty_cache()
        print(
            f"The GPU ran out of memory with {previous_count} runs on it at once, so training goes on with "
            f"{engine.max_resident_runs}. The weights will be the same.",
            file=sys.stderr,
        )
