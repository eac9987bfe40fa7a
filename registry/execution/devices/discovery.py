"""Discovering this host's CPUs and GPUs without importing torch."""

import os
import platform
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from registry.display import format_count
from registry.errors import InputError
from registry.model.order import DeviceSlot

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Gpu:
    """A GPU's UUID and model name."""

    uuid: str
    name: str


@dataclass(frozen=True)
class NvidiaSmiResult:
    """The CSV output of nvidia-smi, or the reason why it failed."""

    output: str = ""
    failure: str | None = None  # None also where nvidia-smi is not installed, since no GPU is expected there


def query_nvidia_smi() -> NvidiaSmiResult:
    """Run nvidia-smi and return its GPU list or its failure. The result is empty if it is not installed."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        return NvidiaSmiResult(
            subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
        )
    except OSError:
        return NvidiaSmiResult()
    except subprocess.TimeoutExpired:
        return NvidiaSmiResult(failure="nvidia-smi did not answer")
    except subprocess.CalledProcessError as error:
        message = (error.stdout + error.stderr).strip().partition("\n")[0].rstrip(".")
        return NvidiaSmiResult(failure=f"nvidia-smi failed: {message or f'exit code {error.returncode}'}")


@cache
def list_gpus() -> list[Gpu]:
    """Return the visible GPUs, ordered by their `cuda:N` index in a job's process. The result is cached.

    A number in CUDA_VISIBLE_DEVICES selects the GPU to which nvidia-smi gives that index.
    """
    lines = ([part.strip() for part in line.split(",", 2)] for line in query_nvidia_smi().output.splitlines())
    gpus_by_index = {line[0]: Gpu(*line[1:]) for line in lines if len(line) == 3}
    if not gpus_by_index or (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus_by_index.values())
    visible_gpus = []
    for entry in map(str.strip, visible.split(",")):
        uuid_matches = (
            candidate
            for candidate in gpus_by_index.values()
            if entry.startswith("GPU-") and candidate.uuid.startswith(entry)
        )
        device = (
            Gpu(entry, "NVIDIA MIG device")
            if entry.startswith("MIG-")
            else next(uuid_matches, gpus_by_index.get(entry))
        )
        if device is None:  # CUDA too stops at the first entry that names no device
            break
        visible_gpus.append(device)
    return visible_gpus


def get_gpu(device: str) -> Gpu:
    """Return the GPU that a `device` name such as "cuda:0" refers to."""
    return list_gpus()[int(device.removeprefix("cuda:"))]


def get_cuda_environment() -> dict[str, str]:
    """Return the environment variables that make a child process number the GPUs as `list_gpus` does.

    By default CUDA orders different models fastest first, unlike nvidia-smi. Listing UUIDs fixes the order.
    """
    return {"CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in list_gpus())} if list_gpus() else {}


def count_available_cores() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_job_cores() -> int:
    """Return the number of cores that jobs may share: the available cores, capped by OMP_NUM_THREADS."""
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    return (
        min(count_available_cores(), int(thread_limit))
        if thread_limit.isdecimal() and int(thread_limit)
        else count_available_cores()
    )


def choose_thread_count(*, job_count: int, timed: bool) -> int:
    """Return the number of threads for each job of a stage.

    A job gets one thread per usable core if it is the stage's only job or the stage measures running time.
    Otherwise it gets one thread.

    The thread count affects floating-point rounding, and a stage's jobs are compared with each other. So the
    count must not depend on the load, on --max-jobs, or on which host takes a job.

    Args:
        job_count: The number of jobs in the stage.
        timed: Whether the stage measures running time.
    """
    return count_job_cores() if timed or job_count == 1 else 1


def build_device_slot(device: str, thread_count: int, *, timed: bool) -> DeviceSlot:
    """Return a `DeviceSlot` that holds `device`, `thread_count` and a description of the device's hardware.

    A GPU is described by its model name, and a CPU by its model name and a core count.

    Args:
        device: "cpu", or a GPU such as "cuda:0".
        thread_count: The number of threads with which the job runs.
        timed: Whether the job measures running time. If so, the core count in the description is
            `thread_count`. If not, it is the number of cores that jobs may use, or `thread_count` if that is
            larger.
    """
    if device.startswith("cuda:"):
        gpu_info = get_gpu(device)
        return DeviceSlot(device, gpu_info.name, thread_count, gpu_info.uuid)
    core_count = thread_count if timed else max(count_job_cores(), thread_count)
    return DeviceSlot(device, f"{get_cpu_model()}, {format_count(core_count, 'core')}", thread_count)


@cache
def get_cpu_model() -> str:
    """Return the CPU's model name, or the machine architecture if the model is unknown."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*:\s*(.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def resolve_devices(requested: str | None) -> list[str]:
    """Return the device names that the `--device` value `requested` selects.

    The default is every GPU, or the CPU if there is none.

    Raises:
        InputError: `requested` names a device that this host lacks.
    """
    available = [f"cuda:{i}" for i in range(len(list_gpus()))]
    text = _normalize_device_option(requested)
    if text == "cpu":
        return [text]
    if is_default_device(requested) or (text in ("cuda", "gpu") and available):
        return available or ["cpu"]
    names = list(dict.fromkeys(text.split(",")))
    if set(names) <= set(available):
        return names
    if available:
        raise InputError(
            f"--device {requested}: this host has cpu, and the GPUs {', '.join(available)}.\n"
            "Give cpu, or cuda for all the GPUs, or some of them with commas between."
        )
    raise InputError(
        f"--device {requested}: this host has cpu only, because {explain_missing_gpus()}.\n"
        "Repeat the command with --device cpu."
    )


def is_default_device(requested: str | None) -> bool:
    """Return whether the `--device` value `requested` is unset or "auto"."""
    return _normalize_device_option(requested) == "auto"


def has_gpu_index(requested: str | None) -> bool:
    """Return whether the `--device` value `requested` names GPUs by index, as "cuda:1" does."""
    return "cuda:" in _normalize_device_option(requested)


def explain_missing_gpus() -> str:
    """Return a clause for an error message that says why no GPU is visible."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return diagnose_gpu_misconfiguration() or "CUDA_VISIBLE_DEVICES shows no GPU"
    return diagnose_gpu_misconfiguration() or "nvidia-smi is not installed or lists no GPU"


def diagnose_gpu_misconfiguration() -> str | None:
    """Return why no GPU is visible if the cause looks unintended, as when nvidia-smi fails, or else None."""
    result, visible = query_nvidia_smi(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if result.output.strip() and visible not in ("", "-1", "NoDevFiles"):  # these hide the GPUs on purpose
        return f'CUDA_VISIBLE_DEVICES="{visible}" names no GPU that nvidia-smi lists'
    return result.failure


def _normalize_device_option(requested: str | None) -> str:
    return (requested or "auto").lower().replace(" ", "")
