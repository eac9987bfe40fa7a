"""The engines' memory use on a fake GPU. kernel_checks.py has the same tests for the cohort kernels."""

import pytest
import torch

from runners.depth.engines.graph import GraphEngine
from runners.depth.engines.memory import is_out_of_memory
from runners.depth.engines.reference import ReferenceEngine
from runners.depth.model import count_mask_macs
from tests.runners.depth.engines.cases import (
    assert_same_bits,
    copy_run_state,
    make_epoch,
    make_examples,
    make_run,
)
from tests.runners.depth.engines.out_of_memory import MemoryContract
from tests.runners.depth.training.cohorts import train_cohort


@pytest.mark.parametrize("factory", [GraphEngine, ReferenceEngine])
class TestSerialEngines(MemoryContract):
    pass


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_the_out_of_memory_message_of_each_library_is_recognized(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


def test_halfdrops_runs_share_their_graphs_and_the_memory_for_gradients(fake_gpu):
    widths, subsets = (196, 625, 500, 375, 250, 125, 10), [f"subset{n}" for n in range(16)]
    engine = train_cohort(GraphEngine, "cuda", 32, epochs=1, arms=subsets, widths=widths, steps=6).engine
    assert 16 < fake_gpu.graphs_captured <= 3**4  # a branch is skipped, plain or scaled
    # Each run keeps its weights, momentum and last gradient. A gradient for each graph would take twice that.
    assert engine.max_resident_runs == 32
    assert fake_gpu.peak < (3 * 32 + 12) * 4 * count_mask_macs(widths)


def test_dropping_one_engines_graphs_does_not_invalidate_anothers(fake_gpu):
    retaining, dropping, baseline = (
        GraphEngine([make_run("residual")], make_examples(device="cuda")) for _ in range(3)
    )
    epochs = [make_epoch("residual", [15, 5])]
    for engine in (baseline, baseline, retaining, dropping):
        engine.train_epoch(epochs)
    dropping.train_epoch([make_epoch("residual", [15])])  # another shape, for which it drops its graphs
    retaining.train_epoch(epochs)
    assert_same_bits(copy_run_state(retaining, 0), copy_run_state(baseline, 0))


def test_a_capture_that_runs_out_of_memory_discards_the_other_graphs(fake_gpu, monkeypatch):
    limited, unlimited = (
        GraphEngine([make_run("residual")] * 2, make_examples(device="cuda")) for _ in range(2)
    )
    first, second = ([make_epoch("residual", masks)] * 2 for masks in ([15, 15], [15, 5]))
    for engine, epochs in ((unlimited, first), (unlimited, second), (limited, first)):
        engine.train_epoch(epochs)

    allocate, failures = fake_gpu.allocate, [torch.OutOfMemoryError("CUDA out of memory.")]

    def fail_once_in_a_capture(size, owner):
        if fake_gpu.capture and failures:
            raise failures.pop()
        allocate(size, owner)

    monkeypatch.setattr(fake_gpu, "allocate", fail_once_in_a_capture)
    limited.train_epoch(second)
    assert limited.max_resident_runs == 1
    assert_same_bits(copy_run_state(limited, 0), copy_run_state(unlimited, 0))
