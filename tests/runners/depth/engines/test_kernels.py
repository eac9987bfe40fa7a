"""Triton chooses at import whether it interprets or compiles, so each mode runs in a separate process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def assert_pytest_passes(file_name, *, interpret):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name(file_name),
    ]
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr


def test_the_kernels_match_autograd_in_the_interpreter():
    assert_pytest_passes("kernel_checks.py", interpret=True)


@pytest.mark.cuda
def test_the_kernels_match_autograd_on_a_gpu():
    assert_pytest_passes("kernel_checks.py", interpret=False)


def test_the_kernels_compile_for_a_gpu():
    assert_pytest_passes("compile_checks.py", interpret=False)
