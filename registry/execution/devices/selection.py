"""Selecting the GPUs that a study can use, since the installed PyTorch may not support every GPU present."""

import os
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from registry.errors import InputError
from registry.execution.devices import discovery

PROBE_TIMEOUT_SECONDS = 600  # importing PyTorch from a cluster's shared disk can take minutes

# A stage that imports one of `_TORCH_MODULES` computes with PyTorch, unless it also imports another
# framework. PyTorch may then only load the data, so a build without CUDA does not rule out the GPU.
_TORCH_MODULES = {"torch", "torchvision", "lightning", "pytorch_lightning", "timm", "transformers", "runners"}
_OTHER_FRAMEWORKS = {"cupy", "flax", "jax", "tensorflow"}


def needs_torch(imported_modules: Collection[str]) -> bool:
    """Return whether code that imports `imported_modules` computes with PyTorch and no other framework."""
    return not _TORCH_MODULES.isdisjoint(imported_modules) and _OTHER_FRAMEWORKS.isdisjoint(imported_modules)


def select_usable_devices(
    requested: str | None, *, uses_torch: bool, note: Callable[[str], None]
) -> list[str]:
    """Return the devices for the `--device` value `requested`, without the GPUs that PyTorch cannot use.

    If no GPU is usable, the CPU is returned, but only if `requested` is None or "auto".

    Args:
        uses_torch: Whether the jobs compute with PyTorch. If not, the GPUs are not tested.
        note: A function that tells the user when GPUs are skipped or the CPU is used instead.

    Raises:
        InputError: A GPU requested by index is unusable, or GPUs were requested and none is usable.
    """
    device_names = discovery.resolve_devices(requested)
    if (
        device_names == ["cpu"]
        and discovery.is_default_device(requested)
        and (cause := discovery.diagnose_gpu_misconfiguration())
    ):
        note(f"Running on the CPU, because {cause}.")
    if not uses_torch or device_names == ["cpu"] or not (failures := probe_gpus(device_names)):
        return device_names
    working = [device for device in device_names if device not in failures]
    if discovery.is_default_device(requested) or (working and not discovery.has_gpu_index(requested)):
        note(f"{describe_gpu_failures(failures)}\nRunning on {', '.join(working) or 'the CPU'}.")
        return working or ["cpu"]
    suggestion = f"--device {','.join(working)}, or " if working else ""
    raise InputError(
        f"{describe_gpu_failures(failures)}\nInstall a PyTorch that supports the card and its driver, "
        f"or repeat the command with {suggestion}--device cpu."
    )


def probe_gpus(device_names: Sequence[str], timeout: float = PROBE_TIMEOUT_SECONDS) -> dict[str, str]:
    """Test PyTorch on each of `device_names` in a subprocess, and return each failure's cause by device."""
    with ThreadPoolExecutor(len(device_names)) as executor:
        causes = executor.map(
            partial(_run_torch_probe, timeout=timeout), map(discovery.get_gpu, device_names)
        )
    return {name: cause for name, cause in zip(device_names, causes, strict=True) if cause}


def describe_gpu_failures(failures: dict[str, str]) -> str:
    """Return a message with one line for each distinct cause in `failures`, which maps devices to causes."""
    devices_by_cause: dict[str, list[str]] = {}
    for name, cause in failures.items():
        devices_by_cause.setdefault(cause, []).append(f"{name} ({discovery.get_gpu(name).name})")
    return "\n".join(
        f"PyTorch cannot use {', '.join(labels)}: {cause}." for cause, labels in devices_by_cause.items()
    )


def _run_torch_probe(gpu: discovery.Gpu, timeout: float) -> str | None:
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-m", "registry.execution.devices.torch_probe"],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return f"a small matrix product did not finish within {timeout:g} s"
    if process.returncode == 0:
        return None
    return (
        process.stdout.strip().rpartition("\n")[2]
        or f"the test process ended with exit code {process.returncode}"
    )
