import sys

import pytest
import torch

from runners.depth.engines import selection, self_test
from runners.depth.engines.cuda import supports_triton
from runners.depth.engines.selection import choose_engine
from runners.depth.inference import policy


@pytest.fixture
def self_test_results(fake_gpu, monkeypatch):
    """The results that self-tests return, in order, on a fake GPU that supports Triton."""
    pytest.importorskip("triton")
    fake_gpu.capability, pending = (9, 0), []
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(self_test, "run_self_test", lambda check, device: pending.pop(0))
    yield pending
    for cached_function in (
        selection._can_use_fused_engine,
        selection._can_use_graph_engine,
        policy.select_router_engine,
    ):
        cached_function.cache_clear()
    assert not pending


@pytest.mark.parametrize(
    ("device", "together", "self_test_count", "name"),
    [
        ("cpu", None, 0, "explicit"),
        ("cpu", 48, 0, "explicit"),
        ("mps", 48, 0, "reference"),
        ("cuda:0", None, 1, "cuda-graph"),
        ("cuda:0", 2, 1, "cuda-graph"),
        ("cuda:1", 3, 1, "triton-cohort"),
    ],
)
def test_the_device_and_the_declared_grouping_choose_the_engine(
    self_test_results, capsys, device, together, self_test_count, name
):
    self_test_results += [None] * self_test_count
    assert choose_engine(device, together).name == name
    assert capsys.readouterr().err == ""


def test_each_engine_is_tested_once_per_device_and_each_fallback_is_reported_once(self_test_results, capsys):
    self_test_results += ["it is wrong", "it raises", None]
    chosen = [choose_engine(*stage).name for stage in (("cuda:0", 48), ("cuda:0", 15), ("cuda:0", None))]
    assert (chosen, choose_engine("cuda:1", 48).name) == (["reference"] * 3, "triton-cohort")
    assert capsys.readouterr().err.splitlines() == [
        "On cuda:0, falling back from triton-cohort to cuda-graph, because it is wrong.",
        "On cuda:0, falling back from cuda-graph to reference, because it raises.",
    ]


def test_a_batch_too_large_for_the_kernels_trains_on_graphs(self_test_results, capsys):
    self_test_results.append(None)
    assert choose_engine("cuda:0", 48, batch=129).name == "cuda-graph"
    assert "at most 128, not 129" in capsys.readouterr().err


def test_the_router_kernels_are_tested_once_per_device(self_test_results, capsys):
    self_test_results += ["it is wrong", None]
    chosen = [
        policy.select_router_engine(torch.device(name)) for name in ("cpu", "cuda:0", "cuda:0", "cuda:1")
    ]
    assert chosen == ["grouped", "grouped", "grouped", "triton-router"]
    assert capsys.readouterr().err.count("because it is wrong") == 1


@pytest.mark.parametrize("reason", ["compute capability 8.0", "Triton is not installed", "C compiler"])
def test_triton_is_not_tested_when_a_requirement_is_missing(
    self_test_results, fake_gpu, monkeypatch, capsys, reason
):
    assert supports_triton(torch.device("cuda:0"))
    if "capability" in reason:
        fake_gpu.capability = (7, 5)
    elif "installed" in reason:
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.setattr("shutil.which", lambda name: None)
    self_test_results.append(None)
    assert choose_engine("cuda:0", 48).name == "cuda-graph"
    assert reason in capsys.readouterr().err


@pytest.mark.cuda
def test_the_fastest_engines_for_this_gpu_pass_their_self_tests():
    gpu, with_triton = torch.device("cuda:0"), supports_triton(torch.device("cuda:0"))
    assert choose_engine("cuda:0", None).name == "cuda-graph"
    assert choose_engine("cuda:0", 48).name == ("triton-cohort" if with_triton else "cuda-graph")
    assert policy.select_router_engine(gpu) == ("triton-router" if with_triton else "grouped")
