import pytest
import torch

from registry import InputError
from runners.depth.training.recipes import compute_branch_gains, get_recipe
from runners.depth.training.settings import Settings, Trial
from runners.depth.training.streams import RandomStreams, create_unit_dropout


@pytest.mark.parametrize(
    ("arm", "epoch", "expected"),
    [
        ("plain", 1, (0, 0, 0, 0)),
        ("residual", 1, (0, 0, 0, 0)),
        ("unit_dropout", 1, (0, 0, 0, 0)),
        ("sd_constant", 100, (0.1, 0.2, 0.3, 0.4)),
        ("sd_decreasing", 1, (0.2, 0.4, 0.6, 0.8)),
        ("sd_decreasing", 34, (0.4 / 3, 0.8 / 3, 0.4, 1.6 / 3)),
        ("sd_decreasing", 100, (0, 0, 0, 0)),
        ("subset1", 50, (0.5, 0, 0, 0)),
        ("subset14", 50, (0, 0.5, 0.5, 0.5)),
    ],
)
def test_drop_probabilities_follow_the_schedule(arm, epoch, expected):
    assert get_recipe(arm).get_drop_probabilities(epoch, 100) == pytest.approx(expected)


def test_a_single_epoch_of_decreasing_depth_is_the_first():
    assert get_recipe("sd_decreasing").get_drop_probabilities(1, 1) == pytest.approx((0.2, 0.4, 0.6, 0.8))


def test_a_branch_runs_when_its_draw_reaches_the_probability():
    gains = compute_branch_gains(torch.tensor([[0.0, 0.5, 0.49, 0.9]]), (0.0, 0.5, 0.5, 0.75))
    assert gains.tolist() == [[1, 2, 0, 4]]


def test_the_incomplete_last_batch_is_left_out():
    draws = RandomStreams(1, examples=11, batch=4).sample_epoch_order_and_skips((0, 0, 0, 0))
    assert draws.steps.order.flatten().tolist() == draws.permutation[:8].tolist()
    assert draws.steps.gains.shape == (2, 4)


def test_unit_dropout_zeroes_a_fifth_and_keeps_the_mean():
    stream = create_unit_dropout(get_recipe("unit_dropout").unit_dropout, 101, torch.device("cpu"))
    assert stream.generator.initial_seed() == 300_101
    scales = torch.cat(stream.sample_dropout_multipliers(200, [50] * 5))
    assert scales.unique().tolist() == [0, 1.25]
    assert scales.mean().item() == pytest.approx(1, abs=0.01)


def test_validation_follows_the_first_epoch_every_fifth_and_the_last():
    settings = Settings.from_params({"hidden": [5, 4, 3, 2, 2], "epochs": 17})
    assert [epoch for epoch in range(1, 18) if settings.should_validate_after(epoch)] == [1, 5, 10, 15, 17]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": [4, 4, 4]}, '"hidden" cannot be .* five widths'),
        ({"hidden": [4, 8, 4, 4, 4]}, "no width may exceed the one before"),
        ({"hidden": [10**9, 4, 4, 4, 4]}, "16384"),
        ({"epochs": 0}, '"epochs" cannot be 0'),
        ({"epochs": "ten"}, "\"epochs\" cannot be 'ten'"),
        ({"rate": float("nan")}, '"rate" cannot be nan'),
        ({"seed": -1}, '"seed" cannot be -1'),
        ({"arm": "resnet"}, "no arm 'resnet'. Use plain, residual"),
    ],
)
def test_a_bad_parameter_is_named(change, message):
    params = {"hidden": [4] * 5, "epochs": 1, "arm": "plain", "seed": 1, "rate": 1} | change
    with pytest.raises(InputError, match=message):
        _ = Settings.from_params(params), Trial.from_params(params).recipe


def test_a_missing_parameter_is_named():
    with pytest.raises(InputError, match='"hidden" is missing'):
        Settings.from_params({"epochs": 1})
