"""The GPU checks. Each runs in a separate process, as `python -m benchmarks.gpu_check.checks NAME DIRECTORY`.

A check that finishes writes its result to `result.json` in that directory.
"""

import io
import json
import struct
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch

import sealbook
from benchmarks import gpu_training, router, static_mask, sweep
from benchmarks.device import CLASS_COUNT, FULL_HIDDEN, IMAGE_SIDE, MAX_PIXEL_VALUE
from benchmarks.harness import Ratio
from runners.depth.engines.cuda import supports_triton
from runners.depth.engines.graph import GraphEngine
from runners.depth.engines.selection import COHORT_ENGINE_NAME, MIN_COHORT_SIZE, choose_engine
from runners.depth.inference.policy import GROUPED, TILED, select_router_engine

GPU = torch.device("cuda:0")
ENGINE_TESTS = Path(__file__).parents[2] / "tests" / "runners" / "depth" / "engines"


@dataclass(frozen=True)
class WorkloadSize:
    """The hidden widths and the numbers of images, runs and steps that the checks use."""

    hidden: Sequence[int]
    training_images: int
    test_images: int
    runs: int
    steps: int


FULL = WorkloadSize(FULL_HIDDEN, training_images=60_000, test_images=10_000, runs=20, steps=200)
TOY = WorkloadSize((16, 14, 12, 10, 8), training_images=600, test_images=50, runs=3, steps=2)


@dataclass(frozen=True)
class CheckResult:
    """The result that a check's subprocess passes to its parent as JSON."""

    summary: str = ""
    engines: dict[str, str] = field(default_factory=dict)
    ratios: list[Ratio] = field(default_factory=list)
    passed: bool = True


def check_engines(size: WorkloadSize, directory: Path) -> CheckResult:
    """Check that the GPU implementations (engines) selected for training and routing are the expected ones.

    Selection falls back to another engine if one fails its self-test, and such a fallback fails this check.
    `size` and `directory` are unused; all checks share this signature.
    """
    with redirect_stderr(io.StringIO()) as fallbacks:
        selected = {
            "cohort": choose_engine(str(GPU), MIN_COHORT_SIZE).name,
            "lone run": choose_engine(str(GPU), None).name,
            "router": select_router_engine(GPU),
        }
    expected = (
        [COHORT_ENGINE_NAME, GraphEngine.name, TILED]
        if supports_triton(GPU)
        else [GraphEngine.name] * 2 + [GROUPED]
    )
    return CheckResult(fallbacks.getvalue().strip(), selected, passed=list(selected.values()) == expected)


def run_cuda_tests(size: WorkloadSize, directory: Path) -> CheckResult:
    """Run the pytest tests marked `cuda`, and return the result of the check.

    The check passes if pytest succeeds and at least one test was not skipped. The JUnit report goes in
    `directory`, and `size` is unused. The file of Triton kernel tests is passed to pytest directly, so that
    the kernels compile in parallel in several workers.
    """
    files = [ENGINE_TESTS / name for name in ("kernel_checks.py", "test_graph.py", "test_choice.py")]
    options = [
        "-q",
        "-m",
        "cuda",
        "-n",
        "auto",
        "--maxprocesses",
        "4",
        "--junit-xml",
        directory / "tests.xml",
    ]
    exit_code = subprocess.call([sys.executable, "-m", "pytest", *map(str, [*options, *files])])
    (suite,) = ElementTree.parse(directory / "tests.xml").getroot()
    total, skipped, *failure_counts = (
        int(suite.attrib[key]) for key in ("tests", "skipped", "failures", "errors")
    )
    summary = (
        f"{total - skipped - sum(failure_counts)} passed, {sum(failure_counts)} failed, {skipped} skipped"
    )
    return CheckResult(summary, passed=exit_code == 0 and total > skipped)


def run_training_benchmark(size: WorkloadSize, directory: Path) -> CheckResult:
    """Run the GPU training benchmark, and return a result with its speedups over the baseline.

    Args:
        size: The layer widths and the numbers of runs and steps to use.
        directory: Unused. All checks share this signature.
    """
    options = ["--rounds", "3", "--runs", str(size.runs), "--steps", str(size.steps)]
    return CheckResult(ratios=gpu_training.main([*_build_gpu_options(size), *options]))


def run_inference_benchmark(
    benchmark: Callable[[list[str]], list[Ratio]], size: WorkloadSize, directory: Path
) -> CheckResult:
    """Run `benchmark`, the `main` function of an inference benchmark, at `size`, and return its speedups."""
    return CheckResult(
        ratios=benchmark([*_build_gpu_options(size), "--rounds", "1", "--images", str(size.test_images)])
    )


def check_study(size: WorkloadSize, directory: Path) -> CheckResult:
    """Run the built-in study `layerdrop-fixed-rates` on the GPU, for one seed and two epochs.

    The registry and the synthetic images go in `directory`. The returned result passes if every job finishes
    and the run's final integrity check (audit) succeeds.
    """
    db, settings = str(directory / "registry.db"), ["seed=[101]", "epochs=2", f"hidden={list(size.hidden)}"]
    options = ["--device", str(GPU), "--data", str(_write_images(size, directory / "images"))]
    options += [argument for setting in settings for argument in ("--set", f"train.{setting}")]
    command = [sys.executable, "-m", "registry", "--db", db, "run", "layerdrop-fixed-rates", "--open"]
    exit_code = subprocess.call([*command, *options])
    with sealbook.connect(db) as reader:
        jobs = reader.sql("SELECT stage, status, engine FROM jobs")
    engine_by_stage = {f"stage {job['stage']}": job["engine"] for job in jobs if job["engine"]}
    if unfinished := [job for job in jobs if job["status"] != "done"]:
        first = next((job for job in unfinished if job["status"] != "pending"), unfinished[0])
        return CheckResult(f"stage {first['stage']} is {first['status']}", engine_by_stage, passed=False)
    return CheckResult(
        f"{len(jobs)} jobs, audit {'not clean' if exit_code else 'clean'}",
        engine_by_stage,
        passed=not exit_code,
    )


CHECKS: dict[str, Callable[[WorkloadSize, Path], CheckResult]] = {
    "engines": check_engines,
    "training": run_training_benchmark,
    "sweep": partial(run_inference_benchmark, sweep.main),
    "mask": partial(run_inference_benchmark, static_mask.main),
    "router": partial(run_inference_benchmark, router.main),
    "study": check_study,
    "tests": run_cuda_tests,
}


def _build_gpu_options(size: WorkloadSize) -> list[str]:
    return ["--device", str(GPU), "--hidden", *map(str, size.hidden)]


def _write_images(size: WorkloadSize, directory: Path) -> Path:
    """Write synthetic IDX files of MNIST's shape to a new `directory`, so that nothing is downloaded.

    Each class is a fixed pattern plus noise.
    """
    rng = np.random.default_rng(0)
    patterns = rng.random((CLASS_COUNT, IMAGE_SIDE, IMAGE_SIDE)) < 0.1
    directory.mkdir()
    for name, count in (("train", size.training_images), ("t10k", size.test_images)):
        labels = rng.integers(CLASS_COUNT, size=count, dtype=np.uint8)
        draws = rng.random((count, IMAGE_SIDE, IMAGE_SIDE), np.float32)
        images = np.where(draws < np.where(patterns[labels], 0.25, 0.1), MAX_PIXEL_VALUE, 0).astype(np.uint8)
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (directory / f"{name}-{kind}-ubyte").write_bytes(header + array.tobytes())
    return directory


def main(name: str, output_directory: str, *toy: str) -> int:
    """Run the check `name`, write `result.json` to `output_directory`, and return the exit code.

    The exit code is 0 if the check passed, and 1 otherwise.

    Args:
        toy: Any further command-line arguments. If there are any, the check uses a tiny workload instead of
            the full-size one.
    """
    try:
        result = CHECKS[name](TOY if toy else FULL, Path(output_directory))
    except Exception as error:
        traceback.print_exc()
        # CUDA's errors name the cause in their first line, and go on with general advice.
        result = CheckResult(f"{type(error).__name__}: {error}".partition("\n")[0], passed=False)
    Path(output_directory, "result.json").write_text(json.dumps(asdict(result)))
    return int(not result.passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
