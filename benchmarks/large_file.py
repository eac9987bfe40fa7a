"""Measure how much extra memory Sealbook needs for a large file, compared with an empty file.

The measured operations are storing, fetching, auditing, exporting and importing the file.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import fsspec

import sealbook
from benchmarks.harness import check_agreement, describe_cpu
from registry.store.chunks import hash_chunks, iter_file_chunks

TARGET_MB = 200
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024  # the unit of `ru_maxrss`
PROTOCOL = """
name = "study"

[[stage]]
name = "store"
run = "stages.py:store"

[[stage]]
name = "fetch"
run = "stages.py:fetch"
needs = ["store"]
"""
STAGES = """
import resource

def store(job):
    job.file("model", "model.dat")
    job.log({"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss})

def fetch(job):
    job.input("store").file("model")
    job.log({"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss})
"""
STEP_COMMANDS = {
    "job.file": ["run", "study.toml", "--until", "store"],
    "input.file": ["run", "study.toml"],
    "get": ["get", "1", "model", "-o", "copy.dat"],
    "audit": ["audit"],
    "export": ["export", "-o", "archive.zip"],
    "import": ["import", "archive.zip"],
}


def measure_peak_rss(arguments: list[str], project_directory: Path, environment: dict[str, str]) -> int:
    """Run Sealbook with `arguments`, and return its peak resident memory in units of `RSS_UNIT_BYTES`.

    Raises:
        SystemExit: The command failed. The message is its output.
    """
    command = [sys.executable, "-P", "-m", "registry", *arguments]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=project_directory, env=environment, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return usage.ru_maxrss


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`, reading it in chunks."""
    with path.open("rb") as file:
        return hash_chunks(iter_file_chunks(file))


def measure_file_commands(
    megabytes: int, scratch_directory: Path, store_url: str
) -> dict[str, tuple[float, float]]:
    """Run each of `STEP_COMMANDS` on a random file of `megabytes`, and return (peak MB, seconds) by name.

    The peak memory is the larger of the command's own and that of the job that it runs.

    Args:
        store_url: The location under which the registries store their files.
    """
    (project := scratch_directory / "project").mkdir()
    (project / "study.toml").write_text(PROTOCOL)
    (project / "stages.py").write_text(STAGES)
    with (project / "model.dat").open("wb") as file:
        file.writelines(os.urandom(1_000_000) for _ in range(megabytes))
    measurements = {}
    for step, arguments in STEP_COMMANDS.items():
        registry_name = "imported" if step == "import" else "first"
        locations = {
            "DB": f"{scratch_directory}/{registry_name}/registry.db",
            "STORE": f"{store_url}/{registry_name}",
        }
        locations["CACHE"] = f"{scratch_directory}/cache-{step}"  # so that every step reads the store itself
        start_time = time.perf_counter()
        peak = measure_peak_rss(
            arguments, project, os.environ | {f"SEALBOOK_{k}": v for k, v in locations.items()}
        )
        seconds = time.perf_counter() - start_time
        if arguments[0] == "run":
            with sealbook.connect(locations["DB"]) as reader:
                peak = max(peak, reader.sql("SELECT value FROM metrics ORDER BY job_id")[-1]["value"])
        measurements[step] = peak * RSS_UNIT_BYTES / 1e6, seconds
    check_agreement(
        "copies that differ", hash_file(project / "copy.dat") != hash_file(project / "model.dat"), 0
    )
    return measurements


def benchmark_temporary_file_store(megabytes: int, url: str | None) -> dict[str, tuple[float, float]]:
    """Return the result of `measure_file_commands` for a file of `megabytes`, using a temporary file store.

    The store is created under `url`, or in a temporary directory if `url` is None. Its files are deleted
    afterwards.
    """
    with tempfile.TemporaryDirectory() as scratch:
        store = f"{url or scratch}/large-file-{uuid.uuid4().hex}"
        try:
            return measure_file_commands(megabytes, Path(scratch), store)
        finally:
            filesystem, root = fsspec.core.url_to_fs(store)
            for path in filesystem.find(root):
                filesystem.rm_file(path)


def main() -> None:
    """Print how much more memory and time each Sealbook command needs for a large file than an empty one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000, help="needs up to 7 times as much disk")
    parser.add_argument("--store", help="such as s3://bucket/scratch; by default a local directory")
    options = parser.parse_args()
    location = options.store or "a directory"
    print(f"{describe_cpu()}; a file of {options.megabytes:,} MB against none, in {location}")
    empty, large = (benchmark_temporary_file_store(size, options.store) for size in (0, options.megabytes))
    for step in STEP_COMMANDS:
        memory, seconds = (value - baseline for value, baseline in zip(large[step], empty[step], strict=True))
        verdict = f"target {TARGET_MB} MB {'met' if memory < TARGET_MB else 'MISSED'}"
        print(f"  {step:<12}{memory:>+7.0f} MB{seconds:>+8.1f} s   {verdict}")


if __name__ == "__main__":
    main()
