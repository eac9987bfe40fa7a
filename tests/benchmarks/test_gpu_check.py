"""`make gpu-check`, on a fake GPU and at a toy size."""

import json
import os
import subprocess
import sys

import pytest

from tests.fake_cuda import ROOT, T4, create_fake_gpu_environment
from tests.registry.hosts.servers import create_fake_gpus
from tests.runners.test_faulty_kernels import WRONG_GRAPH, create_faulty_environment

pytestmark = pytest.mark.usefixtures("one_core")


def run_gpu_check(directory, variables, *options):
    """Return the exit code, the output and the JSON report."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_check",
        "--toy",
        "--output",
        directory / "out.json",
        *options,
    ]
    process = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    return (
        process.returncode,
        process.stdout + process.stderr,
        json.loads((directory / "out.json").read_text()),
    )


def test_gpu_check_prints_a_table_and_writes_a_json_report(tmp_path):
    only = ["--only", "engines", "mask", "study"]
    code, output, report = run_gpu_check(tmp_path, create_fake_gpu_environment(tmp_path / "bin", T4), *only)
    assert code == 0, output
    assert (report["card"], report["driver"]) == ("Pretend T4", "0.0")
    assert report["versions"]["torch"] in output
    assert report["engines"]["cohort"] == report["engines"]["stage train"] == "cuda-graph"
    assert [(check["name"], check["status"]) for check in report["checks"]] == [
        (n, "passed") for n in only[1:]
    ]
    ratios = report["checks"][1]["ratios"]
    assert [ratio["target"] for ratio in ratios] == [1.15, None]
    assert f"{ratios[0]['ratio']:.2f}x" in output


def test_an_engine_that_fails_its_self_test_fails_the_check_and_says_why(tmp_path):
    variables = create_faulty_environment(tmp_path, WRONG_GRAPH, gpu_spec=T4) | {"PYTHONSAFEPATH": "1"}
    code, _, report = run_gpu_check(tmp_path, variables, "--only", "engines")
    (check,) = report["checks"]
    assert (code, check["status"], report["engines"]["lone run"]) == (1, "failed", "reference")
    assert "gave wrong numbers" in check["summary"]


def test_a_check_that_times_out_is_killed_and_does_not_pass(tmp_path):
    code, _, report = run_gpu_check(
        tmp_path, create_fake_gpu_environment(tmp_path / "bin", T4), "--seconds", "0"
    )
    assert (code, [check["status"] for check in report["checks"]]) == (1, ["out of time"] * 7)


@pytest.mark.parametrize(
    ("gpu_count", "cause"), [(0, "There is no GPU"), (1, "PyTorch cannot use cuda:0 (Fake H000)")]
)
def test_with_no_usable_gpu_it_prints_the_reason_and_exits_with_2(tmp_path, gpu_count, cause):
    code, output, report = run_gpu_check(tmp_path, create_fake_gpus(tmp_path / "bin", gpu_count))
    assert (code, report["checks"]) == (2, [])
    assert cause in output and cause in report["unusable"]
