import re

import numpy as np
import pytest

from registry.errors import InputError
from sealbook import compare
from tests.registry.stats.reference_statistics import (
    SCORES,
    compute_crossed_interval,
    get_estimate_and_bounds,
)

OTHER_SCORES = SCORES[::-1] ** 2
GROUPS = list("aaabbccd")
CLASSES = [0, 1] * 4


class Column:
    """Like a pandas Series, it gives its values only through `__array__`, and text as objects."""

    def __init__(self, values):
        self._values = np.array(values, object if isinstance(values[0], str) else None)

    def __array__(self, dtype=None, copy=None):
        return self._values


CONVERTERS = {
    "lists": lambda table: table.tolist(),
    "a tuple of arrays": tuple,
    "a dict of arrays": lambda table: dict(enumerate(table)),
    "a dict of lists": lambda table: dict(zip("xyz", table.tolist(), strict=True)),
    "a dict of columns": lambda table: dict(enumerate(map(Column, table))),
    "column order": np.asfortranarray,
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_an_arm_may_be_any_of_these_containers(convert):
    assert get_estimate_and_bounds(compare(convert(SCORES), convert(OTHER_SCORES))) == pytest.approx(
        compute_crossed_interval(SCORES - OTHER_SCORES)
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16])
def test_scores_of_any_type_are_subtracted_as_reals(dtype):
    arm, versus = np.random.default_rng(0).integers(0, 2, (2, 3, 200))
    result = compare(arm.astype(dtype), versus.astype(dtype))
    assert get_estimate_and_bounds(result) == pytest.approx(compute_crossed_interval(arm - versus))


def test_dicts_pair_by_seed_and_not_by_order():
    versus = {seed: OTHER_SCORES[seed] for seed in (2, 0, 1)}
    assert get_estimate_and_bounds(compare(dict(enumerate(SCORES)), versus)) == pytest.approx(
        compute_crossed_interval(SCORES - OTHER_SCORES)
    )


def test_a_dict_with_one_seed_is_a_fixed_arm():
    result = compare(dict(enumerate(SCORES)), {99: OTHER_SCORES[0]})
    assert get_estimate_and_bounds(result) == pytest.approx(
        compute_crossed_interval(SCORES - OTHER_SCORES[0])
    )


def test_groups_may_be_a_column_of_text():
    result = compare(SCORES, groups=Column(GROUPS))
    assert (result.low, result.seeds, result.examples, result.groups) == (pytest.approx(0.1997593), 3, 8, 4)


def test_the_inputs_are_not_modified():
    arm, versus = SCORES.copy(), OTHER_SCORES.copy()
    arm.flags.writeable = versus.flags.writeable = False
    for options in ({}, {"groups": GROUPS}, {"statistic": "auc", "label": CLASSES}):
        compare(arm, versus, **options)


INVALID_CASES = [
    ([SCORES], {"statistic": "rsme"}, 'statistic cannot be "rsme". Did you mean "rmse"?'),
    ([SCORES], {"expect": "better"}, 'expect cannot be "better". Choose from: equivalent, higher, lower.'),
    ([SCORES], {"statistic": "auc"}, 'The statistic "auc" needs the true values. Pass them as label.'),
    ([SCORES], {"label": CLASSES}, "goes with the statistics rmse, auc, macro_f1 alone"),
    ([SCORES], {"alpha": 95}, "alpha must lie between 0 and 1"),
    ([SCORES], {"alpha": 0}, "alpha must lie between 0 and 1"),
    ([SCORES], {"margin": np.nan}, "margin must be finite"),
    ([SCORES], {"expect": "equivalent"}, 'above 0 for "equivalent"'),
    ([{1: SCORES[0], 2: SCORES[1]}, {1: SCORES[0], 3: SCORES[1]}], {}, "only one has the seed 2"),
    ([{1: 0.8, 2: 0.9}], {}, "arm has one score for each seed, and needs one for each example"),
    ([SCORES, SCORES[:2]], {}, "the same seeds and examples, not (3, 8) and (2, 8)"),
    ([SCORES, SCORES[:, :7]], {}, "the same seeds and examples, not (3, 8) and (3, 7)"),
    ([SCORES[None]], {}, "arm must have the shape [seeds, examples] or [examples], not (1, 3, 8)"),
    ([SCORES, 0.5], {}, "versus must have the shape"),
    ([{}], {}, "arm must have the shape"),
    ([[[1, 2], [1]]], {}, "arm is not an array"),
    ([[1, None]], {}, "arm must hold only real numbers, booleans or text"),
    ([[1, 2], [1, np.inf]], {}, "versus has scores that are not finite"),
    ([[1e308, -1e308]], {}, "too large to compute with"),
    ([GROUPS], {}, 'The scores are text, and the statistic "mean" needs numbers.'),
    ([[0.5]], {}, "at least two examples"),
    ([SCORES], {"groups": [7] * 8}, "at least two groups"),
    ([SCORES], {"groups": [1, 2]}, "groups needs one entry for each of 8 examples, not (2,)"),
    ([SCORES], {"groups": [1, np.nan] * 4}, "groups has entries that are NaN"),
    ([SCORES], {"statistic": "rmse", "label": [1, np.inf] * 4}, "true values are not finite"),
    ([SCORES], {"statistic": "rmse", "label": GROUPS}, "requires a numeric label; got text"),
    ([SCORES], {"statistic": "auc", "label": range(8)}, "label with exactly 2 distinct values"),
    ([SCORES], {"statistic": "auc", "label": [1] + [0] * 7}, "more examples, or groups, of the rarer class"),
    ([SCORES], {"statistic": "macro_f1", "label": CLASSES}, "predicted classes, not probabilities"),
    ([CLASSES], {"statistic": "macro_f1", "label": GROUPS}, "both numbers, or both text"),
]


@pytest.mark.parametrize(
    ("arms", "options", "message"), INVALID_CASES, ids=[case[2] for case in INVALID_CASES]
)
def test_an_invalid_argument_is_named_in_the_error(arms, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        compare(*arms, **options)
