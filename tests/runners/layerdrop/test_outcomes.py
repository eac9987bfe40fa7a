"""Agreement between two results of one computation on different GPUs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from registry import CheckError
from runners.layerdrop.outcomes import Outcomes, check_outcomes_match

LABELS = torch.tensor([0, 1])


def make_outcomes(first_image):
    return Outcomes.from_logits(torch.tensor([[first_image, [0.0, 3.0, 1.0]]]), LABELS)


def test_a_near_tie_is_tolerated_and_counted():
    actual, recorded = make_outcomes([9.00001, 9.0, 1.0]), make_outcomes([9.0, 9.00001, 1.0])
    assert check_outcomes_match(actual, actual, "A sweep") == 0
    assert check_outcomes_match(actual, Outcomes(recorded.predictions, recorded.ce), "A sweep") == 1
    assert check_outcomes_match(actual.select_masks(0), recorded.select_masks(0), "A sweep") == 1


@pytest.mark.parametrize(
    ("actual", "recorded"),
    [([9.01, 9.0, 1.0], [9.0, 9.01, 1.0]), ([9.00001, 9.0, 1.0], [1.0, 1.0, 9.0])],
    ids=["a clear lead", "a tie between other classes"],
)
def test_any_other_difference_is_refused(actual, recorded):
    with pytest.raises(CheckError, match="1 predictions differ by more than a near-tie"):
        check_outcomes_match(make_outcomes(actual), make_outcomes(recorded), "A sweep")


@given(st.integers(0, 999), st.sampled_from([0.01, 1, 30, 3000]))
def test_float32_rounding_never_fails_a_job_whatever_the_size_of_the_logits(seed, scale):
    generator = torch.Generator().manual_seed(seed)
    logits = scale * torch.randint(-3, 4, (2, 200, 10), generator=generator).float()  # full of ties
    labels = torch.randint(10, (200,), generator=generator)
    actual, recorded = (
        Outcomes.from_logits(logits + 2e-6 * scale * torch.randn(logits.shape, generator=generator), labels)
        for _ in range(2)
    )
    assert (
        check_outcomes_match(actual, recorded, "A sweep")
        == (actual.predictions != recorded.predictions).sum()
        > 0
    )
