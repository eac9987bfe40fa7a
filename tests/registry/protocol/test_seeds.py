from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import InputError, limits
from tests.registry import projects


@given(
    st.integers(0, 2**24),
    st.sampled_from([int, float, Decimal, np.uint64, np.float32, np.array, lambda n: np.array([n])]),
)
def test_a_whole_number_of_any_type_is_that_integer(number, kind):
    assert repr(limits.validate_integer("step", kind(number))) == repr(number)


@pytest.mark.parametrize(
    "value", [1.5, np.nan, np.inf, True, np.True_, "3", 3j, np.arange(2), 2**63, np.uint64(2**63), 1e30, None]
)
def test_a_value_that_is_not_a_64_bit_whole_number_is_refused(value):
    with pytest.raises(InputError, match="step must be a whole number"):
        limits.validate_integer("step", value)


def test_whole_seeds_and_steps_are_recorded(lab, inline_jobs):
    body = 'job.log({"loss": 1}, step=np.float32(4))\njob.checkpoint("final", {"w": [1]})'
    projects.write_project(lab, body, train_keys=f"grid.seed = [3.0, {2**63 - 1}]").ok("run", "p.toml")
    rows = lab.sql("SELECT seed, step FROM metrics WHERE name = 'loss' ORDER BY seed")
    assert rows == [{"seed": 3, "step": 4}, {"seed": 2**63 - 1, "step": 4}]
    assert lab.column("SELECT seed FROM checkpoints ORDER BY seed") == [3, 2**63 - 1]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (f"grid.seed = [1, {2**63}]", "too large"),
        (f"params.seed = {-(2**200)}", "too large"),
        ("params.seed = 1e30", "too large"),
        ("grid.seed = [3, 3.0]", "the seed 3 twice"),
    ],
)
def test_a_seed_that_rows_cannot_hold_is_refused_before_anything_runs(lab, keys, expected):
    result = projects.write_project(lab, train_keys=keys).call("run", "p.toml")
    assert (result.code, expected in result.err) == (2, True), result.text
    assert not (lab.directory / ".sealbook").exists()
