import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.stats.outcomes import compute_mask_metrics

example = st.tuples(st.integers(0, 3), st.integers(-1, 3), st.integers(-1, 3), st.floats(0, 9))


def compute_reference_figures(examples):
    answered = [e for e in examples if e[1] >= 0]
    return {
        "n": len(examples),
        "coverage": len(answered) / len(examples),
        "accuracy": sum(y == p for y, p, _, _ in answered) / len(answered) if answered else None,
        "ce": sum(e[3] for e in answered) / len(answered) if answered else None,
        "harmed": sum(r == y != p for y, p, r, _ in examples),
        "repaired": sum(r != y == p for y, p, r, _ in examples),
    }


@given(st.lists(example, min_size=1, max_size=30))
def test_figures_match_a_count_by_hand(examples):
    labels, predictions, reference, ce = map(np.array, zip(*examples, strict=True))
    ce[predictions < 0] = np.nan
    arrays = {"masks": np.array([1]), "labels": labels, "predictions": predictions[None], "ce": ce[None]}
    (overall,), by_class = compute_mask_metrics(arrays | {"reference": reference}, "branches")
    mask_fields = {"mask": 1, "bits": "1000"}
    assert overall == pytest.approx(mask_fields | compute_reference_figures(examples))
    for row, label in zip(by_class, sorted(set(labels)), strict=True):
        assert row == pytest.approx(
            mask_fields | {"label": label} | compute_reference_figures([e for e in examples if e[0] == label])
        )
