"""Measure the time and memory to store large data sets, checkpoints and metric logs, and to export them.

Storing a data set is compared with `dvc add`.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import sealbook
from benchmarks.harness import Timing, check_agreement, describe_cpu, report_speedup
from benchmarks.large_file import RSS_UNIT_BYTES
from benchmarks.peers import find_comparison_tool_path
from registry.formats.hashing import hash_bytes

SEALBOOK_COMMAND = [sys.executable, "-P", "-m", "registry"]
OFFLINE_ENVIRONMENT = {"DVC_NO_ANALYTICS": "1", "DVC_TEST": "1"}
ADDRESS_SPACE_BYTES = 2_000_000_000
FEATURE_COUNT = 1000

# A child inherits its parent's peak memory, so this small script starts and measures the command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys

code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""
STAGES = """
import resource

import numpy as np

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

def load():
    return {name: {"x": np.load(f"data/{name}.npy")} for name in ("train", "test")}

def nothing(job):
    pass

def save(job):
    rng, megabytes = np.random.default_rng(job.params["seed"]), job.params["megabytes"]
    weights = {f"layer{i}": rng.random((250, megabytes * 100), np.float32) for i in range(10)}
    before = peak()
    job.checkpoint("final", weights)
    job.log({"added": peak() - before})

def log(job):
    for step in range(job.params["values"] // 20):
        job.log({f"m{i}": (step + i * 104729) % 100003 / 100003 for i in range(20)}, step)
"""


def measure_peak_megabytes(
    command: Sequence[str], directory: Path, *, db: str = "first", limit_memory: bool = False
) -> float:
    """Run `command` in `directory`, and return its peak resident memory in megabytes.

    Args:
        db: The subdirectory of `directory` that contains the registry.
        limit_memory: Whether to limit the address space to `ADDRESS_SPACE_BYTES`.

    Raises:
        SystemExit: The command failed.
    """
    relative_paths = {
        "SEALBOOK_DB": f"{db}/registry.db",
        "SEALBOOK_CACHE": "cache",
        "DVC_SITE_CACHE_DIR": ".dvc/site",
    }
    relative_paths["PYTHONPYCACHEPREFIX"] = "../bytecode"  # both tools run from bytecode, as when installed
    environment = (
        os.environ
        | OFFLINE_ENVIRONMENT
        | {name: str(directory / path) for name, path in relative_paths.items()}
    )
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    set_limit = (
        partial(resource.setrlimit, resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES,) * 2) if limit_memory else None
    )
    launcher_command = [sys.executable, "-c", LAUNCHER_SCRIPT, *command]
    process = subprocess.run(
        launcher_command, cwd=directory, env=environment, preexec_fn=set_limit, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr}")
    return int(process.stdout) * RSS_UNIT_BYTES / 1e6


def get_subprocess_cpu_seconds() -> float:
    """Return the user and system CPU seconds of this process's terminated children."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_study(directory: Path, function_name: str, stage_toml: str = "", data_toml: str = "") -> list[str]:
    """Write a one-stage study to `directory`, and return the command line that runs it.

    Args:
        function_name: The function of `STAGES` that the stage runs.
        stage_toml: Further lines for the stage's TOML table.
        data_toml: The study's `[data]` table, if it has one.
    """
    (directory / "stages.py").write_text(STAGES)
    stage = f'[[stage]]\nname = "work"\nrun = "stages.py:{function_name}"\n{stage_toml}\n'
    (directory / "study.toml").write_text(f'name = "study"\n{data_toml}\n{stage}')
    return [*SEALBOOK_COMMAND, "run", "study.toml"]


def print_memory(label: str, megabytes: float, target: float | None = None) -> None:
    """Print `label` and `megabytes`, and whether that is at most `target` megabytes if there is a target."""
    verdict = (
        "" if target is None else f"   target {target:g} MB {'met' if megabytes <= target else 'MISSED'}"
    )
    print(f"  {label:<52}{megabytes:>8,.0f} MB{verdict}")


def report_command_usage(
    directory: Path, label: str, *arguments: str, db: str = "first", limit_memory: bool = False
) -> None:
    """Run Sealbook with `arguments` in `directory`, and print its time and peak memory after `label`.

    The output says whether the peak memory met a target of 250 MB.

    Args:
        db: The subdirectory of `directory` that contains the registry.
        limit_memory: Whether to limit the command's address space to 2 GB.
    """
    start_time = time.perf_counter()
    megabytes = measure_peak_megabytes(
        [*SEALBOOK_COMMAND, *arguments], directory, db=db, limit_memory=limit_memory
    )
    print_memory(f"{label}, {time.perf_counter() - start_time:.1f} s", megabytes, 250)


def query_registry(directory: Path, query: str, db: str = "first") -> list[dict[str, Any]]:
    """Return the rows of `query` from the registry in the subdirectory `db` of `directory`."""
    with sealbook.connect(directory / db / "registry.db") as reader:
        return reader.sql(query)


def write_random_splits(directory: Path, megabytes: int, dtype: str) -> None:
    """Write `megabytes` of random `dtype` values, 80% to `data/train.npy` and 20% to `data/test.npy`."""
    (directory / "data").mkdir()
    rng, rows = np.random.default_rng(0), megabytes * 1_000_000 // FEATURE_COUNT // np.dtype(dtype).itemsize
    for name, count in {"train": rows - rows // 5, "test": rows // 5}.items():
        if dtype == "uint8":
            np.save(directory / "data" / name, rng.integers(0, 256, (count, FEATURE_COUNT), np.uint8))
        else:
            np.save(
                directory / "data" / name,
                rng.standard_normal((count, FEATURE_COUNT), np.float32).astype(dtype),
            )


def benchmark_registration(directory: Path, options: argparse.Namespace) -> None:
    """Compare the time and memory that `sealbook run` and `dvc add` take to store a large random data set.

    The hash of the stored test split is checked too.
    """
    print(f"Register {options.data_mb:,} MB of {options.dtype}: a whole `sealbook run`, against `dvc add`")
    dvc = find_comparison_tool_path("dvc")
    write_random_splits(directory, options.data_mb, options.dtype)
    run_command = write_study(
        directory, "nothing", data_toml='[data]\nload = "stages.py:load"\nheld_out = ["test"]'
    )
    commands = {"sealbook run": run_command, "dvc add": [dvc, "add", "--quiet", "data"]}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    peaks, cpu = {}, {}
    for round_ in range(options.rounds + 1):  # round 0 is a warm-up
        for subdirectory in ("first", ".dvc"):
            shutil.rmtree(directory / subdirectory, ignore_errors=True)
        (directory / "data.dvc").unlink(missing_ok=True)
        measure_peak_megabytes([dvc, "init", "--no-scm", "--quiet"], directory)
        for name in sorted(commands, reverse=bool(round_ % 2)):
            os.sync()  # DVC does not sync its writes, so the next command would pay for them.
            start_time, cpu_before = time.perf_counter(), get_subprocess_cpu_seconds()
            peaks[name] = measure_peak_megabytes(commands[name], directory)
            cpu[name] = get_subprocess_cpu_seconds() - cpu_before
            seconds[name].append(time.perf_counter() - start_time)
    sealbook_timing, dvc_timing = (
        Timing(name, tuple(durations[1:]), ()) for name, durations in seconds.items()
    )
    report_speedup(sealbook_timing, dvc_timing, 0.5, item_name="run")
    print(f"  CPU time in the last round: {', '.join(f'{name} {cpu[name]:.1f} s' for name in commands)}")
    print_memory("sealbook run, beyond the loader's arrays", peaks["sealbook run"] - options.data_mb)
    print_memory("dvc add", peaks["dvc add"])

    start_time = time.perf_counter()
    peak = measure_peak_megabytes(run_command, directory)
    print_memory(
        f"a second run, {time.perf_counter() - start_time:.1f} s, beyond the loader's arrays",
        peak - options.data_mb,
    )
    (row,) = query_registry(directory, "SELECT sha256 FROM splits WHERE split = 'test'")
    expected = hash_bytes(safetensors.numpy.save({"x": np.load(directory / "data" / "test.npy")}))
    check_agreement("files that differ from safetensors' own", row["sha256"] != expected, 0)


def save_checkpoints(directory: Path, count: int, megabytes: int) -> None:
    """Run a study of `count` jobs, each of which saves a checkpoint of `megabytes`."""
    stage_toml = f"grid.seed = {list(range(count))}\nparams.megabytes = {megabytes}"
    measure_peak_megabytes(write_study(directory, "save", stage_toml), directory)


def benchmark_checkpoints(directory: Path, options: argparse.Namespace) -> None:
    """Print the memory used to save, audit, export and import large checkpoints."""
    print(f"{options.checkpoints} checkpoints of {options.checkpoint_mb:,} MB")
    save_checkpoints(directory, options.checkpoints, options.checkpoint_mb)
    (row,) = query_registry(directory, "SELECT max(value) AS added FROM metrics WHERE name = 'added'")
    print_memory("job.checkpoint, beyond the weights", row["added"] * RSS_UNIT_BYTES / 1e6, 200)
    measure_archive_round_trip(directory, "SELECT sha256 FROM checkpoints ORDER BY sha256")


def benchmark_memory_limited_audit(directory: Path, options: argparse.Namespace) -> None:
    """Save 8 checkpoints, and measure `sealbook audit` with its address space limited to 2 GB."""
    print(
        f"8 checkpoints of {options.checkpoint_mb // 2:,} MB, "
        f"with {ADDRESS_SPACE_BYTES / 1e9:g} GB of address space"
    )
    save_checkpoints(directory, 8, options.checkpoint_mb // 2)
    report_command_usage(directory, "audit", "audit", limit_memory=True)


def benchmark_metrics(directory: Path, options: argparse.Namespace) -> None:
    """Run one job that logs many metric values, and measure auditing, exporting and importing them."""
    print(f"One job with {options.metric_values:,} metric values")
    measure_peak_megabytes(
        write_study(directory, "log", f"params.values = {options.metric_values}\ntimeout = 3600"), directory
    )
    measure_archive_round_trip(directory, "SELECT count(*) AS n, max(value) AS most FROM metrics")


def measure_archive_round_trip(directory: Path, query: str) -> None:
    """Print the time and memory of `sealbook audit`, `export` and `import` for the registry in `directory`.

    The SQL `query` must return the same rows from the imported registry as from the original.
    """
    report_command_usage(directory, "audit", "audit")
    report_command_usage(directory, "export", "export", "-o", "archive.zip")
    report_command_usage(directory, "import", "import", "archive.zip", db="second")
    check_agreement(
        "imports that differ",
        query_registry(directory, query) != query_registry(directory, query, "second"),
        0,
    )


def main() -> None:
    """Run the benchmarks that `--only` selects, each in a new temporary directory."""
    parts = {
        "register": benchmark_registration,
        "checkpoints": benchmark_checkpoints,
        "capped": benchmark_memory_limited_audit,
        "metrics": benchmark_metrics,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--data-mb", type=int, default=1000)
    parser.add_argument("--dtype", choices=["float32", "float64", "uint8"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkpoint-mb", type=int, default=400)
    parser.add_argument("--checkpoints", type=int, default=10, help="these need 3 times their size on disk")
    parser.add_argument("--metric-values", type=int, default=10_000_000, help="the default takes minutes")
    options = parser.parse_args()
    os.environ.pop("SEALBOOK_STORE", None)
    print(describe_cpu())
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            with tempfile.TemporaryDirectory(dir=scratch) as directory:
                parts[name](Path(directory), options)


if __name__ == "__main__":
    main()
