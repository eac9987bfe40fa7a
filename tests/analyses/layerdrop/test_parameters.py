from types import SimpleNamespace

import pytest

from analyses.layerdrop.stages.parameters import get_count_parameter, get_fraction_parameter
from registry import InputError


@pytest.mark.parametrize("patch", [0, 9, 2.5, True, "4"])
def test_a_count_out_of_range_is_refused_with_its_range(patch):
    with pytest.raises(InputError, match=r'"patch" cannot be .* from 1 to 8'):
        get_count_parameter(SimpleNamespace(params={"patch": patch}), "patch", maximum=8)


@pytest.mark.parametrize("tolerance", [-0.1, 2, "0.2%", float("nan")])
def test_a_tolerance_that_is_no_fraction_is_refused(tolerance):
    with pytest.raises(InputError, match='"tolerance" cannot be'):
        get_fraction_parameter(SimpleNamespace(params={"tolerance": tolerance}), "tolerance")
