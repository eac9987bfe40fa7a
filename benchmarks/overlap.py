"""Time `run --open` on a study with a million examples, against the same study with a hundred."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import describe_cpu

TOY_ROWS = 100
LEAKED_EXAMPLE_COUNT = 7

_PROTOCOL = """
name = "large"
[data]
load = "study.py:load"
held_out = ["test"]
args = {{ shape = "{shape}", rows = {rows} }}
{more}
[[stage]]
name = "evaluate"
run = "study.py:evaluate"
opens = ["test"]
"""
_STUDY = f"""
import numpy as np

def load(shape, rows):
    rng = np.random.default_rng(0)
    data = {{"y": rng.integers(0, 2, rows)}}
    if shape == "table":
        data |= {{f"x{{i}}": rng.normal(size=rows) for i in range(8)}}
    elif shape == "text":
        data["text"] = [f"Order {{row}} was sent to customer {{row % 977}}" for row in range(rows)]
    else:
        data["x"] = rng.normal(size=(rows, 8))
    if shape == "ids":
        data["id"] = [f"row-{{row}}" for row in range(rows)]
    cuts = {{"train": (0, 0.8), "validation": (0.8, 0.9), "test": (0.9, 1)}}
    parts = {{name: slice(int(a * rows), int(b * rows)) for name, (a, b) in cuts.items()}}
    parts["test"] = slice(parts["test"].start - {LEAKED_EXAMPLE_COUNT}, rows)
    return {{name: {{key: column[part] for key, column in data.items()}} for name, part in parts.items()}}

def evaluate(job):
    job.result("positive", {{1: job.split("test")["y"].mean()}})
"""
SHAPES = {
    "matrix": ("a matrix of 8 features and a label", ""),
    "table": ("8 real columns and a label", ""),
    "ids": ("the matrix, with text IDs as identity", 'identity = ["id"]'),
    "text": ("a short text and a label", ""),
}


def time_opening(python: str, shape: str, row_count: int) -> float:
    """Return the seconds that `sealbook run --open` takes in a new registry, on `row_count` examples.

    Args:
        python: The path of the interpreter that runs Sealbook.
        shape: The layout of the generated data, as a key of `SHAPES`.

    Raises:
        SystemExit: The run did not report the examples that were deliberately put in both the validation and
            the test split.
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "study.py").write_text(_STUDY)
        Path(directory, "large.toml").write_text(
            _PROTOCOL.format(shape=shape, rows=row_count, more=SHAPES[shape][1])
        )
        command = [python, "-m", "registry", "--db", f"{directory}/registry.db"]
        start_time = time.perf_counter()
        subprocess.run(
            [*command, "run", "large.toml", "--open"], cwd=directory, check=True, capture_output=True
        )
        elapsed = time.perf_counter() - start_time
        reasons = subprocess.check_output(
            [*command, "sql", "SELECT reasons FROM results", "--format", "csv"], cwd=directory
        )
    if f"{LEAKED_EXAMPLE_COUNT} examples".encode() not in reasons:
        raise SystemExit(
            f"Expected the run to report {LEAKED_EXAMPLE_COUNT} leaked examples; got: {reasons.decode()}"
        )
    return elapsed


def main() -> None:
    """Print the median time of `sealbook run --open` on a large and a tiny data set, for each data layout."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shape", choices=list(SHAPES), action="append", help="default: all")
    parser.add_argument("--python", default=sys.executable, help="that of another installation, to time it")
    options = parser.parse_args()
    print(f"{describe_cpu()}; the median of {options.rounds}; targets: about 5 s, and under 8 times the toy")
    for shape in options.shape or SHAPES:
        sizes = (TOY_ROWS, options.rows)
        rounds = [
            [time_opening(options.python, shape, rows) for rows in sizes] for _ in range(options.rounds)
        ]
        toy, large = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"  {SHAPES[shape][0]:<40}{large:>7.2f} s, {large / toy:.1f} times the toy's {toy:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
