import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runners.depth.engines.explicit import ExplicitEngine
from runners.depth.engines.interface import Examples
from tests.runners.depth.engines.cases import (
    RECIPES,
    assert_matches_autograd,
    make_epoch,
    make_examples,
    make_run,
)
from tests.runners.depth.engines.contract import EngineContract


@pytest.mark.parametrize(("factory", "device"), [(ExplicitEngine, "cpu")])
class TestExplicitEngine(EngineContract):
    pass


@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from(list(RECIPES)),
    st.lists(st.integers(1, 40), min_size=7, max_size=7),
    st.lists(st.integers(0, 15), min_size=1, max_size=4),
    st.integers(1, 20),
)
def test_any_widths_match_autograd(recipe, sizes, masks, batch):
    widths = (sizes[0], *sorted(sizes[1:6], reverse=True), sizes[6])
    assert_matches_autograd(ExplicitEngine, [recipe], [[masks]], widths, batch=batch)


def test_momentum_with_no_gradient_ends_at_zero_instead_of_a_denormal():
    data = make_examples()
    inputs = data.inputs.clone()
    inputs[:100, 0] = 0
    engine = ExplicitEngine([make_run("residual")], Examples(inputs, data.labels))
    engine.train_epoch([make_epoch("residual", [15])])
    assert engine.get_momentum(0)[0].weight[:, 0].any()
    engine.train_epoch([make_epoch("residual", [0] * 1000, n=100)])
    assert not engine.get_momentum(0)[0].weight[:, 0].any()
    assert torch.isfinite(engine.get_network(0).layers[0].weight).all()
