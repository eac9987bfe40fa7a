"""Check this machine's first usable GPU: self-tests, benchmarks, a short study and the CUDA tests.

Exit codes: 0 every check passed, 1 one failed or ran out of time, 2 there is no usable GPU.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

from benchmarks.gpu_check.check_report import CheckRecord, CheckStatus, GpuReport
from benchmarks.gpu_check.checks import CHECKS
from benchmarks.harness import Ratio
from registry.execution.devices import discovery, selection

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 580
PROBE_TIMEOUT_SECONDS = 120
# Each check but the last gets this fraction of the remaining time, so that a hung one cannot use it all.
TIME_SHARE = 0.5
MAX_OUTPUT_CHARACTERS = 8000


def main(arguments: list[str] | None = None) -> int:
    """Run the checks that `arguments` select, save and print the report, and return the exit code."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS), help="the checks to run")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="for all the checks together")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, whose ratios mean nothing")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.seconds

    gpu, unusable_reason = _find_usable_gpu()
    report = GpuReport(
        gpu.name if gpu else None, _query_driver_version(), _get_package_versions(), unusable_reason
    )
    try:
        report.write_json(options.output)
    except OSError as error:
        parser.error(f"cannot write {options.output}: {error.strerror}")
    if gpu is None or unusable_reason:
        print(f"Nothing was checked. {unusable_reason}", file=sys.stderr)
    else:
        for position, name in enumerate(options.only, start=1):
            print(f"Check {position} of {len(options.only)}: {name}", file=sys.stderr)
            timeout = (deadline - time.monotonic()) * (1 if position == len(options.only) else TIME_SHARE)
            report.checks.append(_run_check(name, gpu, timeout, options.toy))
            report.write_json(options.output)
            if report.checks[-1].status is CheckStatus.STOPPED:
                break
        report.print_table()
    print(f"The details are in {options.output}. Attach it to a bug report.", file=sys.stderr)
    return report.exit_code


def _find_usable_gpu() -> tuple[discovery.Gpu | None, str | None]:
    """Return (GPU, None) for the first GPU that PyTorch can use, or (GPU, reason) if none is usable.

    In the second case, the GPU is the first one detected, or None if the machine has none.
    """
    if not discovery.list_gpus():
        return None, f"There is no GPU: {discovery.explain_missing_gpus()}."
    names = discovery.resolve_devices("cuda")
    failures = selection.probe_gpus(names, PROBE_TIMEOUT_SECONDS)
    usable_names = [name for name in names if name not in failures]
    gpu = discovery.get_gpu((usable_names or names)[0])
    return gpu, None if usable_names else selection.describe_gpu_failures(failures)


def _query_driver_version() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=60).partition("\n")[0]
    return None


def _get_package_versions() -> dict[str, str | None]:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for package in ("triton", "numpy", "sealbook"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = None
    return versions


def _run_check(name: str, gpu: discovery.Gpu, timeout: float, toy: bool) -> CheckRecord:
    """Run the check `name` on `gpu` in a subprocess, and return its status, duration and results.

    The subprocess is killed after `timeout` seconds. With `toy`, the check uses a tiny workload.
    """
    start_time = time.monotonic()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SEALBOOK_")}
    with (
        tempfile.TemporaryDirectory() as directory,
        Path(directory, "output").open("w+", errors="replace") as log,
    ):
        process = psutil.Popen(
            [sys.executable, "-u", "-m", "benchmarks.gpu_check.checks", name, directory, *["toy"] * toy],
            cwd=ROOT,
            env=environment | {"CUDA_VISIBLE_DEVICES": gpu.uuid},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            status = CheckStatus.FAILED if process.wait(max(timeout, 0)) else CheckStatus.PASSED
        except (psutil.TimeoutExpired, KeyboardInterrupt) as error:
            status = CheckStatus.STOPPED if isinstance(error, KeyboardInterrupt) else CheckStatus.OUT_OF_TIME
            _kill_process_tree(process)
        log.seek(0)
        output, result_path = log.read()[-MAX_OUTPUT_CHARACTERS:].strip(), Path(directory, "result.json")
        result = json.loads(result_path.read_text()) if result_path.exists() else {}
    cause = {
        CheckStatus.OUT_OF_TIME: "give it longer with --only and --seconds",
        CheckStatus.FAILED: output,
    }.get(status, "")
    return CheckRecord(
        name,
        status,
        round(time.monotonic() - start_time, 1),
        result.get("summary", cause.rpartition("\n")[2]),
        result.get("engines", {}),
        [Ratio(**ratio) for ratio in result.get("ratios", [])],
        output,
    )


def _kill_process_tree(process: psutil.Popen) -> None:
    """Kill `process` and each of its descendants, since a study's workers are in separate process groups."""
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


if __name__ == "__main__":
    sys.exit(main())
