"""Helpers shared by the GPU engines: matrix-product precision and Triton availability."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def supports_triton(device: torch.device) -> bool:
    """Return whether `device` meets Triton's prerequisites. Only a self-test shows that the kernels work."""
    return device.type == "cuda" and get_triton_unavailable_reason(device) is None


def get_triton_unavailable_reason(gpu: torch.device) -> str | None:
    """Return why the Triton kernels cannot run on `gpu`, or None if its prerequisites are met."""
    major, minor = torch.cuda.get_device_capability(gpu)
    if major < 8:
        return f"it needs TF32, which comes with compute capability 8.0, and this card has {major}.{minor}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler, and there is no gcc, clang or $CC"
    return None


@contextmanager
def use_device(device: torch.device, *, tf32: bool) -> Iterator[None]:
    """Set the current GPU and the precision of matrix products for the duration of a `with` block.

    Args:
        device: The GPU to make current. If it is not a CUDA device, the current GPU does not change.
        tf32: Whether float32 matrix products on a GPU may use TF32 arithmetic.
    """
    previous_precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):  # -1 changes nothing
            yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous_precision
