"""Measure the time that a project's files add to each `run`, when training reads none or all of them."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sealbook
from benchmarks.harness import check_agreement, describe_cpu

FILES_PER_DIRECTORY = 1000
RUN_FLAGS = {"first run": [], "second run": [], "run --open": ["--open"]}
PROTOCOL = """
name = "study"
data = { load = "stages.py:load", held_out = ["test"] }

[[stage]]
name = "train"
run = "stages.py:train"

[[stage]]
name = "evaluate"
run = "stages.py:evaluate"
needs = ["train"]
opens = ["test"]
"""
STAGES = """
from pathlib import Path

def load():
    return {{"train": {{"x": [1]}}, "test": {{"x": [2]}}}}

def train(job):
    for path in Path("notes").glob("*/*") if {reads_all} else ():
        path.read_bytes()

def evaluate(job):
    job.split("test")
"""


def time_project_runs(file_count: int, *, reads_all: bool) -> list[float]:
    """Time three calls of `sealbook run` in a new project that contains `file_count` small files.

    Args:
        reads_all: Whether the study's training stage reads every file instead of none.

    Returns:
        The seconds taken by the first run, a second run, and a run with `--open`.
    """
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        for n in range(file_count):
            path = project / "notes" / str(n // FILES_PER_DIRECTORY) / f"{n}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{n:>999}\n")
        project.mkdir(exist_ok=True)
        (project / "study.toml").write_text(PROTOCOL)
        (project / "stages.py").write_text(STAGES.format(reads_all=reads_all))
        time.sleep(3)  # the hash cache skips recently modified files

        db, durations = str(project / ".sealbook" / "registry.db"), []
        environment = os.environ | {"SEALBOOK_CACHE": f"{scratch}/cache", "SEALBOOK_DB": db}
        for flags in RUN_FLAGS.values():
            start_time = time.perf_counter()
            command = [sys.executable, "-P", "-m", "registry", "run", "study.toml", *flags]
            subprocess.run(command, cwd=project, env=environment, check=True, capture_output=True)
            durations.append(time.perf_counter() - start_time)
        with sealbook.connect(db) as reader:
            (row,) = reader.sql("SELECT count(*) AS n FROM reads WHERE path LIKE 'notes/%'")
        check_agreement("reads that were not recorded", abs(row["n"] - file_count * reads_all), 0)
        return durations


def main() -> None:
    """Print how much longer `sealbook run` takes in a project with many files than in an empty project."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000, help="of 1 kB each")
    file_count = parser.parse_args().files
    print(
        f"{describe_cpu()}; seconds more than in an empty project. The target for the second run is under 3."
    )
    empty = time_project_runs(0, reads_all=False)
    for reads_all in (False, True):
        print(f"{file_count:,} files, of which training reads {'all' if reads_all else 'none'}")
        for name, seconds, baseline in zip(
            RUN_FLAGS, time_project_runs(file_count, reads_all=reads_all), empty, strict=True
        ):
            print(f"  {name:<12}{seconds - baseline:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
