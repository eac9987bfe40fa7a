"""Time `sealbook run` on a data set of many small files: on first use, and again with no file changed."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sealbook
from benchmarks.harness import check_agreement, describe_cpu

CLASS_COUNT = 100
TARGET_SECONDS = 5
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
from glob import glob

import sealbook

def load():
    paths_by_split = {split: sorted(glob(f"images/{split}/*/*")) for split in ("train", "test")}
    return {
        split: {"image": sealbook.Files(paths), "label": [int(path.split("/")[2]) for path in paths]}
        for split, paths in paths_by_split.items()
    }

def train(job):
    job.log({"files": len(job.split("train")["image"])})

def evaluate(job):
    job.split("test")
"""


def write_project(project_directory: Path, file_count: int) -> None:
    """Write a study and `file_count` files of 1 kB to `project_directory`. The first fifth are held out."""
    for n in range(file_count):
        path = (
            project_directory
            / "images"
            / ("test" if n < file_count // 5 else "train")
            / str(n % CLASS_COUNT)
            / f"{n}.img"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{n:>999}\n")
    (project_directory / "study.toml").write_text(PROTOCOL)
    (project_directory / "stages.py").write_text(STAGES)


def get_children_cpu_seconds() -> float:
    """Return the user and system CPU seconds of this process's terminated child processes."""
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    """Time two runs of a study whose data is many small files, and check that training received its files."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000, help="of 1 kB each")
    file_count = parser.parse_args().files
    print(
        f"{describe_cpu()}; seconds for a whole `sealbook run` up to the freeze, with {file_count:,} files."
    )
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        write_project(project, file_count)
        time.sleep(3)  # the hash cache skips recently modified files

        db = str(project / ".sealbook" / "registry.db")
        environment = os.environ | {"SEALBOOK_CACHE": f"{scratch}/cache", "SEALBOOK_DB": db}
        for name in ("first run", "second run"):
            start_time, cpu_before = time.perf_counter(), get_children_cpu_seconds()
            command = [sys.executable, "-P", "-m", "registry", "run", "study.toml"]
            subprocess.run(command, cwd=project, env=environment, check=True, capture_output=True)
            seconds = time.perf_counter() - start_time
            print(
                f"  {name:<12}{seconds:>7.2f} (CPU time {get_children_cpu_seconds() - cpu_before:.2f})",
                flush=True,
            )
        with sealbook.connect(db) as reader:
            (row,) = reader.sql("SELECT sum(value) AS n FROM metrics WHERE name = 'files'")
    check_agreement("files that training did not get", abs(row["n"] - (file_count - file_count // 5)), 0)
    print(
        f"  target of {TARGET_SECONDS} s for the second run {'met' if seconds < TARGET_SECONDS else 'MISSED'}"
    )


if __name__ == "__main__":
    main()
