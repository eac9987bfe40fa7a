"""The self-test distinguishes TF32 rounding from a faulty engine."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from registry import CheckError
from runners.depth.engines import graph
from runners.depth.engines.explicit import ExplicitEngine
from runners.depth.engines.graph import GraphEngine
from runners.depth.engines.interface import Epoch
from runners.depth.engines.verification import measure_engine_errors, verify_engine

CPU = torch.device("cpu")


class TF32EmulationMode(TorchDispatchMode):
    """Reduces each factor of a matrix product to 10 mantissa bits: rounded, or truncated as in Triton."""

    def __init__(self, rounding):
        super().__init__()
        self._half = 0x1000 if rounding else 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            factors = [((t.view(torch.int32) + self._half) & ~0x1FFF).view(torch.float32) for t in args[-2:]]
            args = (*args[:-2], *factors)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("rounding", [True, False])
@pytest.mark.parametrize("batch", [64, 100, 128])
def test_tf32_uses_less_than_half_of_each_tolerance(rounding, batch):
    class TF32Engine(GraphEngine):
        def train_epoch(self, epochs):
            with TF32EmulationMode(rounding):
                return super().train_epoch(epochs)

    assert (
        0.01
        < max(error / tolerance for _, error, tolerance in measure_engine_errors(TF32Engine, batch, CPU))
        < 0.5
    )


def make_faulty_engine(modify_run=lambda run: run, modify_epoch=lambda epoch: epoch):
    class FaultyEngine(ExplicitEngine):
        def __init__(self, runs, examples):
            super().__init__(list(map(modify_run, runs)), examples)

        def train_epoch(self, epochs):
            return super().train_epoch(list(map(modify_epoch, epochs)))

    return FaultyEngine


FAULTS = {
    "a rate 5% too high": make_faulty_engine(modify_run=lambda run: replace(run, rate=1.05 * run.rate)),
    "no dropout": make_faulty_engine(modify_run=lambda run: replace(run, dropout=None)),
    "always a bypass": make_faulty_engine(
        modify_run=lambda run: replace(run, network=replace(run.network, residual=True))
    ),
    "NaN": make_faulty_engine(modify_run=lambda run: replace(run, rate=math.nan)),
    "no gains": make_faulty_engine(modify_epoch=lambda epoch: Epoch(epoch.order, epoch.gains.clamp_max(1))),
    "no skips": make_faulty_engine(modify_epoch=lambda epoch: Epoch(epoch.order, epoch.gains.clamp_min(1))),
    "one batch again and again": make_faulty_engine(
        modify_epoch=lambda epoch: Epoch(epoch.order[[0] * 4], epoch.gains)
    ),
}


@pytest.mark.parametrize("fault_name", FAULTS)
def test_a_faulty_engine_is_detected(fault_name):
    verify_engine(make_faulty_engine(), 64, CPU)
    with pytest.raises(CheckError, match="is off by"):
        verify_engine(FAULTS[fault_name], 64, CPU)


def test_a_wrong_momentum_is_caught(monkeypatch):
    monkeypatch.setattr(graph, "MOMENTUM", 0.8)
    with pytest.raises(CheckError, match="is off by"):
        verify_engine(GraphEngine, 64, CPU)
