"""A `job` method raises `InputError` for a value, or the job commits with it."""

import json
import math
from decimal import Decimal

import numpy as np
import pytest

from registry import InputError, limits
from registry.job.values import to_optional_float
from tests.registry import toy

pytestmark = pytest.mark.usefixtures("inline_jobs")

# Each call is made with each value. `name` differs between calls, so that no row is a repeat.
EXTREME_CALLS = r"""
values = [
    1.7976931348623157e308, -1.7976931348623157e308, 8e307, 5e-324, float("nan"), float("inf"), None, True,
    2**63 - 1, 2**63, -(2**63), 10**400, 10**5000, np.uint64(2**64 - 1), np.ma.masked, np.float16(1),
    "", "a\0b", "\ud800", "\\u0000", "\U0001f600" * 200, "x" * 201, "x" * 10001, b"a", ["a"], {"a": "\0"},
]
outcome = {"labels": [0, 1], "predictions": [0, 1]}
calls = [
    lambda name, value: job.log({name: value}),
    lambda name, value: job.log({name: 1.0}, step=value),
    lambda name, value: job.log({value: 1.0}) if isinstance(value, str) else None,
    lambda name, value: job.result(name, {0: 21.0, 1: 23.0, 2: value}, predicted="positive"),
    lambda name, value: job.result(name, {0: -1.7e308, 1: value}, predicted="positive"),
    lambda name, value: job.result(name, {0: value, 1: value}, predicted="positive"),
    lambda name, value: job.result(name, {0: 1.0}, {"label": value}),
    lambda name, value: job.result(name, {0: 1.0}, note=value),
    lambda name, value: job.result(value, {0: 1.0}),
    lambda name, value: job.trial({"key": value}, {name: 1.0}),
    lambda name, value: job.trial({}, {name: value}),
    lambda name, value: job.save(name, {"x": value}),
    lambda name, value: job.save(value, {"x": 1}),
    lambda name, value: job.checkpoint(name, {"x": 1}, epoch=value),
    lambda name, value: job.checkpoint(name, {"x": 1}, seed=value),
    lambda name, value: job.checkpoint(name, {"x": 1}, arm=value),
    lambda name, value: job.file(value, b""),
    lambda name, value: job.policy(name, value),
    lambda name, value: job.scores("train", {name: [value] * 60}),
    lambda name, value: job.policy_outcome(name, "train", **outcome, cost=value),
    lambda name, value: job.policy_outcome(name, "train", **outcome, ce=[value] * 2),
    lambda name, value: job.policy_outcome(name, "train", **outcome, extra=value),
    lambda name, value: job.policy_outcome(name, value, **outcome),
    lambda name, value: job.mask_outcomes(
        "train", masks=[1], labels=[value], predictions=[[0]], macs=[value], arm=name
    ),
    lambda name, value: job.timing(name, [value], items=value),
    lambda name, value: job.timing(name, value),
    lambda name, value: job.engine(value),
    lambda name, value: job.progress(value),
    lambda name, value: job.split(value),
    lambda name, value: job.inputs(value),
]
job.checkpoint("final", {"x": 1})
for call_index, call in enumerate(calls):
    for value_index, value in enumerate(values):
        try:
            call(f"{call_index}-{value_index}", value)
        except registry.InputError:
            pass
"""


@pytest.mark.backend_specific
def test_no_value_that_a_call_accepted_fails_the_commit(any_lab):
    any_lab.ok("run", toy.write_one_stage(any_lab, EXTREME_CALLS, "timed = true", data=True))
    assert any_lab.sql("SELECT 1 FROM checkpoints WHERE endpoint = 'final'")
    assert any_lab.column("SELECT estimate FROM results WHERE name = '5-3'") == [5e-324]
    any_lab.ok("audit")


def test_a_result_whose_interval_overflows_keeps_its_values_and_has_no_bounds(lab):
    body = 'job.result("perplexity", {0: 21.0, 1: 23.0, 2: 1.5e308}, predicted="positive")'
    lab.ok("run", toy.write_one_stage(lab, body))
    (row,) = lab.sql("SELECT estimate, low, high, verdict, by_seed FROM results")
    assert json.loads(row.pop("by_seed")) == {"0": 21, "1": 23, "2": 1.5e308}
    assert row == {"estimate": 5e307, "low": None, "high": None, "verdict": "unresolved"}
    lab.ok("audit")
    lab.ok("report", "one")


def test_an_input_that_is_read_by_a_number_or_by_none_does_not_fail_the_commit(lab):
    reader = """
        import pytest, sealbook

        def read(job):
            job.input("work").weights(3)
            with pytest.raises(sealbook.InputError, match="must be text"):
                job.input("work").weights(None)
        """
    lab.write("read.py", reader)
    stage = '[[stage]]\nname = "read"\nrun = "read.py:read"\nneeds = ["work"]'
    lab.ok("run", toy.write_one_stage(lab, 'job.checkpoint("3", {"x": 1})', more=stage))
    lab.ok("audit")


def test_a_claim_on_huge_scores_does_not_fail_the_run(lab):
    body = 'job.scores("test", {"loss": [1.7e308, 1e308, 0.0] * 20})'
    claim = '[[claim]]\nname = "high"\nscore = "loss"\nexpect = "higher"'
    lab.ok("run", toy.write_one_stage(lab, body, 'opens = ["test"]', data=True, more=claim), "--open")
    assert lab.column("SELECT verdict FROM claims") == ["incomplete"]
    lab.ok("audit")


@pytest.mark.parametrize("masked", [np.ma.masked, np.ma.array([7], mask=[True])])
def test_a_masked_scalar_is_nan_as_a_metric_and_is_refused_as_a_step(masked):
    assert math.isnan(to_optional_float("loss", masked))
    with pytest.raises(InputError, match="step must be a whole number"):
        limits.validate_integer("step", masked)
    assert (
        to_optional_float("loss", np.ma.array([7])) == limits.validate_integer("step", np.ma.array([7])) == 7
    )


@pytest.mark.parametrize(
    "value", [np.timedelta64(5, "ns"), np.datetime64(5, "ns"), np.array("1.5"), Decimal("1e400")]
)
def test_a_metric_that_float_conversion_would_alter_is_refused(value):
    with pytest.raises(InputError, match="loss must be one number"):
        to_optional_float("loss", value)
