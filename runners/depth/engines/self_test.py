"""Self-tests, which check a fast implementation on a device before it is used.

Each runs in a new process. After a CUDA error every later call in that process fails, and a faulty kernel can
also crash or hang it. A separate process protects the caller and gives each test a clean start.
"""

import hashlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from runners.depth.engines.cuda import use_device
from runners.depth.engines.memory import is_out_of_memory
from sealbook import CheckError

SelfTest = Callable[[torch.device], None]
"""A picklable function that raises `CheckError` if an implementation disagrees with the reference."""

TIMEOUT_SECONDS = 300
_EXIT_FAILED, _EXIT_OUT_OF_MEMORY = 70, 75  # the exit codes of a self-test's process


def run_self_test(check: SelfTest, device: torch.device) -> str | None:
    """Call the test function `check` with `device` in a subprocess, and return None if it passes.

    If it fails, return the reason, worded so that it can follow "because" in a message. If the GPU is out of
    memory or busy, raise that error instead, because it says nothing about the code under test.
    """
    return _call_once_per_run((check, str(device)), lambda: _run_in_subprocess(check, device))


def report_fallback(device: torch.device, rejected_engine: str, fallback_engine: str, cause: str) -> None:
    """Print to stderr that `fallback_engine` replaces `rejected_engine` on `device` because of `cause`.

    The jobs of one `sealbook run` command print the message only once on each host.
    """
    message = f"On {device}, falling back from {rejected_engine} to {fallback_engine}, because {cause}."
    _call_once_per_run(message, lambda: print(message, file=sys.stderr))


def _call_once_per_run(key: object, compute: Callable[[], str | None]) -> str | None:
    """Return the result of `compute()`, cached under `key` for all jobs of this `sealbook run` on this host.

    The cache is a locked file in the directory `$SEALBOOK_RUN_FOLDER`. If that is not set, nothing is cached.
    """
    if not (run_directory := os.environ.get("SEALBOOK_RUN_FOLDER")):
        return compute()
    cache_path = Path(run_directory, f"self-test-{hashlib.sha256(pickle.dumps(key)).hexdigest()}.json")
    with FileLock(cache_path.with_suffix(".lock")):
        if not cache_path.exists():
            temporary_path = cache_path.with_suffix(".draft")
            temporary_path.write_text(json.dumps(compute()), encoding="utf-8")
            temporary_path.replace(cache_path)
        result: str | None = json.loads(cache_path.read_text(encoding="utf-8"))
    return result


def _run_in_subprocess(check: SelfTest, device: torch.device) -> str | None:
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-m", "runners.depth.engines.self_test"],
            input=pickle.dumps((check, device)),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"its self-test did not finish within {TIMEOUT_SECONDS} s"
    code, stdout, stderr = (
        process.returncode,
        *(t.decode(errors="replace") for t in (process.stdout, process.stderr)),
    )
    if code == 0:
        return None
    if code == _EXIT_OUT_OF_MEMORY:  # the GPU is nearly full, or in exclusive mode, which admits one process
        return _run_in_process(check, device)
    if code == _EXIT_FAILED:
        # The exception holds only the compiler's exit code, so look for the cause in what it printed.
        compiler_error = re.search(r"fatal error: .*|cannot find -l.*", stderr)
        return f"it does not compile ({compiler_error[0]})" if compiler_error else _get_last_line(stdout)
    crash_reason = signal.strsignal(-code) if code < 0 else _get_last_line(stderr) or f"exit code {code}"
    return f"its self-test crashed ({crash_reason})"


def _run_in_process(check: SelfTest, device: torch.device) -> str | None:
    try:
        with use_device(device, tf32=False):
            check(device)
    except CheckError as error:
        return f"its self-test gave wrong numbers: {error}"
    except Exception as error:
        if is_out_of_memory(error) or "busy or unavailable" in str(error):
            raise
        return f"its self-test raised {type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(".")
    return None


def _get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def main() -> int:
    """Run the pickled self-test from stdin, print any failure reason, and return the exit code."""
    check, device = pickle.load(sys.stdin.buffer)
    try:
        cause = _run_in_process(check, device)
    except Exception:  # `_run_in_process` raises only if the GPU is out of memory or busy
        return _EXIT_OUT_OF_MEMORY
    print(cause or "")
    return _EXIT_FAILED if cause else 0


if __name__ == "__main__":
    sys.exit(main())
