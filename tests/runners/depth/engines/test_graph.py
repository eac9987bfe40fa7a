import pytest
import torch

from runners.depth.engines.graph import GraphEngine
from tests.runners.depth.engines.cases import assert_matches_autograd, make_epoch, make_examples, make_run
from tests.runners.depth.engines.contract import EngineContract, assert_tf32_approximates_autograd


class TestGraphEngine(EngineContract):
    @pytest.fixture(params=["cpu", "fake", pytest.param("cuda", marks=pytest.mark.cuda)])
    def device(self, request):
        if request.param == "fake":
            request.getfixturevalue("fake_gpu")
        return "cpu" if request.param == "cpu" else "cuda"

    @pytest.fixture
    def factory(self):
        return lambda runs, data: GraphEngine(runs, data, tf32=False)

    def test_replayed_steps_take_new_rows_gains_and_dropout(self, factory, device):
        schedule = [[[15, 6, 15, 6, 15, 6]] * 2] * 2
        assert_matches_autograd(factory, ["sd_constant", "unit_dropout"], schedule, device=device)

    def test_the_foreach_update_matches_autograd_too(self, device):
        def create_foreach_engine(runs, data):
            return GraphEngine(runs, data, tf32=False, fused=False)

        assert_matches_autograd(create_foreach_engine, ["sd_constant"], [[[15, 6, 15, 15]]], device=device)


@pytest.mark.cuda
def test_tf32_approximates_the_reference_step():
    assert_tf32_approximates_autograd(GraphEngine, "cuda")


def test_the_precision_setting_is_restored():
    before = torch.backends.cuda.matmul.fp32_precision
    GraphEngine([make_run("residual")], make_examples()).train_epoch([make_epoch("residual", [15])])
    assert torch.backends.cuda.matmul.fp32_precision == before != "tf32"
