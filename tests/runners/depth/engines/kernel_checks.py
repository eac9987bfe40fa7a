"""The Triton kernels against autograd. test_kernels.py runs this file, interpreted and on a GPU."""

import math
import os
from functools import partial

import pytest
import torch

from registry import InputError
from runners.depth.engines.cuda import supports_triton
from runners.depth.engines.fused import FusedEngine
from runners.depth.engines.stack import RunStack
from runners.depth.inference import tiled
from runners.depth.model import initialise_network
from tests.fake_cuda.interpreter import speed_up_interpreter
from tests.runners.depth.engines.cases import (
    UNALIGNED_WIDTHS,
    assert_matches_autograd,
    assert_same_bits,
    copy_run_state,
    make_epoch,
    make_examples,
    make_run,
)
from tests.runners.depth.engines.contract import EngineContract, assert_tf32_approximates_autograd
from tests.runners.depth.engines.out_of_memory import MemoryContract
from tests.runners.depth.inference.cases import compute_logits_per_image, make_inputs
from tests.runners.depth.training.test_snapshots import assert_resumes_exactly

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
if DEVICE == "cuda":
    usable = torch.cuda.is_available() and supports_triton(torch.device(DEVICE))
    pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not usable, reason="Triton cannot run on this GPU")]


@pytest.mark.parametrize(("factory", "device"), [(partial(FusedEngine, tf32=False), DEVICE)])
class TestFusedEngine(EngineContract):
    def test_a_mixed_cohort_matches_autograd(self, factory, device):
        recipes = ["plain", "unit_dropout", "sd_decreasing"]
        assert_matches_autograd(factory, recipes, [[[15, 15], [15, 15], [9, 6]]], device=device)

    def test_runs_that_exceed_the_memory_train_in_groups_with_identical_results(self, factory, device):
        recipes = ["sd_constant", "plain", "unit_dropout"]
        unlimited, limited = (
            factory(
                [make_run(recipe, device=device) for recipe in recipes],
                make_examples(device=device),
                memory=memory,
            )
            for memory in (None, 2.5 * 4 * RunStack.compute_row_size(UNALIGNED_WIDTHS))
        )
        assert [engine.max_resident_runs for engine in (unlimited, limited)] == [3, 2]
        for mask in (15, 3):
            epochs = [make_epoch(recipe, [mask]) for recipe in recipes]
            assert limited.train_epoch(epochs) == unlimited.train_epoch(epochs)
        assert_same_bits(
            [copy_run_state(limited, index) for index in range(3)],
            [copy_run_state(unlimited, index) for index in range(3)],
        )

    def test_runs_resume_exactly_from_a_snapshot(self, factory, device, tmp_path):
        assert_resumes_exactly(factory, device, tmp_path, runs=1, epochs=2, steps=1)

    def test_a_batch_too_large_for_the_kernels_is_rejected(self, factory, device):
        engine = factory([make_run("plain")], make_examples(device=device))
        with pytest.raises(InputError, match="at most 128, not 129"):
            engine.train_epoch([make_epoch("plain", [15], batch=129)])


if DEVICE == "cuda":

    def test_tf32_approximates_the_reference_step():
        assert_tf32_approximates_autograd(FusedEngine, DEVICE)

else:

    @pytest.fixture(autouse=True)
    def faster_interpreter():
        with speed_up_interpreter():
            yield

    class TestFusedEngineOnAFakeGpu(MemoryContract):
        RUNS, STEPS, SHARES = 3, 1, (0.98, 0.6)

        @pytest.fixture
        def factory(self):
            return partial(FusedEngine, memory=math.inf)  # as if it overestimated the free memory


@pytest.mark.parametrize(
    ("widths", "residual", "masks", "rows"),
    [
        (UNALIGNED_WIDTHS, True, [*range(16), 3, 3, 0], 100),
        (UNALIGNED_WIDTHS, False, [15, 0, 10, 5, 10], 3),
        ((33, 150, 131, 129, 40, 17, 20), True, [14, 1] + [9] * 129, 200),
    ],
)
def test_tiles_give_each_image_the_logits_of_its_assigned_mask(widths, residual, masks, rows, monkeypatch):
    monkeypatch.setattr(tiled, "ROWS", rows)
    network = initialise_network(widths, 1, residual=residual)
    inputs, masks = make_inputs(network, len(masks)), torch.tensor(masks)
    logits = tiled.TiledNetwork(network.copy(DEVICE)).compute_logits(inputs.to(DEVICE), masks.to(DEVICE))
    torch.testing.assert_close(logits.cpu(), compute_logits_per_image(network, inputs, masks))


def test_tiles_leave_nan_for_a_mask_that_does_not_exist():
    network = initialise_network(UNALIGNED_WIDTHS, 1).copy(DEVICE)
    inputs, masks = make_inputs(network, 3).to(DEVICE), torch.tensor([16, 0, -1], device=DEVICE)
    assert tiled.TiledNetwork(network).compute_logits(inputs, masks).isnan().all(1).tolist() == [
        True,
        False,
        True,
    ]
