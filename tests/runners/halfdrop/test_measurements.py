import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from runners.depth.training.recipes import get_recipe
from runners.depth.training.settings import Settings, Trial
from runners.depth.training.streams import RandomStreams
from runners.halfdrop.evaluation import compute_per_example_predictions
from runners.halfdrop.timing import build_warm_up_epochs, replay_first_steps, time_training_passes
from runners.halfdrop.training import compute_expected_mac_fraction


def test_details_match_a_hand_calculation():
    actual = compute_per_example_predictions(
        torch.tensor([[1.0, 2, 5], [1, 2, 5]]).log(), torch.tensor([2, 0])
    )
    assert actual["predictions"].tolist() == [2, 2]
    assert actual["probabilities"][0] == pytest.approx([1 / 8, 2 / 8, 5 / 8])
    assert actual["confidence"] == pytest.approx([5 / 8, 5 / 8])
    assert actual["ce"] == pytest.approx([math.log(8 / 5), math.log(8)])
    assert actual["top_two_margin"] == pytest.approx([math.log(5 / 2)] * 2)
    assert actual["true_margin"] == pytest.approx([math.log(5 / 2), -math.log(5)])


@pytest.mark.parametrize(("arm", "saved"), [("subset0", 0), ("subset1", 2_500_000), ("subset15", 5_000_000)])
def test_nominal_work_leaves_out_half_of_each_droppable_branch(arm, saved):
    widths = (784, 2500, 2000, 1500, 1000, 500, 10)
    assert compute_expected_mac_fraction(widths, get_recipe(arm).drop) == pytest.approx(
        1 - saved / 11_965_000
    )


def test_the_timed_steps_replay_the_runs_steps_across_epochs():
    settings = Settings(hidden=(2,) * 5, epochs=1, batch=4)
    steps = replay_first_steps(Trial(arm="subset9", seed=3, rate=0.1), settings, example_count=13, steps=5)
    streams = RandomStreams(3, examples=13, batch=4)
    first, second = (streams.sample_epoch_order_and_skips((0.5, 0, 0, 0.5)).steps for _ in range(2))
    assert steps.order.tolist() == first.order.tolist() + second.order[:2].tolist()
    assert steps.gains.tolist() == first.gains.tolist() + second.gains[:2].tolist()


@pytest.mark.parametrize("steps", [1, 7, 200])
def test_the_warm_up_runs_every_timed_gate_pattern_twice_with_the_timed_shape(steps):
    settings = Settings(hidden=(2,) * 5, epochs=1, batch=4)
    workloads = [
        replay_first_steps(Trial(arm=f"subset{n}", seed=3, rate=0.1), settings, 13, steps) for n in range(16)
    ]
    pattern_counts = Counter(
        tuple(gains) for epoch in build_warm_up_epochs(workloads) for gains in epoch.gains.tolist()
    )
    assert min(pattern_counts[tuple(gains)] for epoch in workloads for gains in epoch.gains.tolist()) >= 2
    assert {(epoch.order.shape, epoch.gains.shape) for epoch in build_warm_up_epochs(workloads)} == {
        ((steps, 4), (steps, 4))
    }


def test_timing_starts_each_pass_at_another_run():
    calls = []
    seconds = time_training_passes(SimpleNamespace(train_epoch=calls.extend), "abc", passes=3)
    assert "".join(calls) == "abc" + "bca" + "cab"
    assert [len(run_seconds) for run_seconds in seconds] == [3, 3, 3]
