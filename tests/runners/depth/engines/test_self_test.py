"""However a self-test fails, the calling process survives and reports the cause."""

import os
import resource
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from registry import SealbookError
from runners.depth.engines import self_test
from runners.depth.engines.graph import GraphEngine
from runners.depth.engines.verification import verify_engine
from tests.fake_cuda import ROOT, T4, create_fake_gpu_environment

CPU = torch.device("cpu")


def abort_process(device):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def sleep_past_timeout(device):
    time.sleep(600)


def fail_compilation(message, device):
    subprocess.check_call([sys.executable, "-c", f"raise SystemExit({message!r})"])


def write_process_id(path, device):
    torch.zeros(1, device=device)
    path.write_text(str(os.getpid()))


@pytest.fixture(autouse=True)
def repository_on_python_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (abort_process, "its self-test crashed (Aborted)"),
        (
            partial(fail_compilation, "main.c:5:10: fatal error: Python.h: No such file or directory"),
            "it does not compile (fatal error: Python.h: No such file or directory)",
        ),
        (
            partial(fail_compilation, "/usr/bin/ld: cannot find -l:libcuda.so.1: No such file or directory"),
            "it does not compile (cannot find -l:libcuda.so.1: No such file or directory)",
        ),
    ],
)
def test_the_cause_is_named(check, cause):
    assert self_test.run_self_test(check, CPU) == cause


def test_a_self_test_that_hangs_times_out(monkeypatch):
    monkeypatch.setattr(self_test, "TIMEOUT_SECONDS", 0.5)
    assert "did not finish within 0.5 s" in self_test.run_self_test(sleep_past_timeout, CPU)


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_self_test_runs_in_a_subprocess_unless_the_gpu_has_no_memory_for_one(
    fake_gpu, tmp_path, monkeypatch, has_memory
):
    for name, value in create_fake_gpu_environment(
        tmp_path / "bin", T4 if has_memory else T4 | {"memory": 0}
    ).items():
        monkeypatch.setenv(name, value)
    assert (
        self_test.run_self_test(partial(write_process_id, tmp_path / "pid"), torch.device("cuda:0")) is None
    )
    assert (int((tmp_path / "pid").read_text()) != os.getpid()) == has_memory


def test_an_out_of_memory_error_is_not_reported_as_a_faulty_engine(fake_gpu, tmp_path, monkeypatch):
    fake_gpu.memory = 400_000
    for name, value in create_fake_gpu_environment(
        tmp_path / "bin", T4 | {"memory": fake_gpu.memory}
    ).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SealbookError, match="too little free memory"):
        self_test.run_self_test(partial(verify_engine, GraphEngine, 64), torch.device("cuda:0"))


def count_and_fail(path, device):
    with path.open("a") as file:
        file.write("x")
    raise RuntimeError(f"not on {device}")


def test_a_self_test_result_is_cached_per_run_and_device(tmp_path, monkeypatch):
    check = partial(count_and_fail, tmp_path / "count")
    for run, device, call_count in [("a", "cpu", 1), ("a", "cpu", 1), ("a", "meta", 2), ("b", "cpu", 3)]:
        (tmp_path / run).mkdir(exist_ok=True)
        monkeypatch.setenv("SEALBOOK_RUN_FOLDER", str(tmp_path / run))
        assert self_test.run_self_test(check, torch.device(device)).endswith(f"not on {device}")
        assert len((tmp_path / "count").read_text()) == call_count
