"""Numbers in tables."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import Table
from registry.report.table_layout import lay_out_table


def format_column(values):
    return [cell.text for (cell,) in lay_out_table(Table("t", [{"v": value} for value in values])).body]


def test_a_column_lines_up_and_none_reads_undefined():
    assert format_column([97.963, 5.5, None]) == ["97.96", "5.50", "undefined"]
    assert format_column([1.0, 20.0, 20260909]) == ["1", "20", "20260909"]


@given(st.lists(st.floats(allow_nan=False, min_value=-1e300, max_value=1e300), min_size=1, max_size=5))
def test_no_value_is_rounded_to_zero_or_past_four_digits_of_the_largest(values):
    for text, value in zip(format_column(values), values, strict=True):
        displayed_value = float(text.replace(",", ""))
        assert (displayed_value == 0) == (value == 0)
        assert displayed_value == pytest.approx(value, abs=max(map(abs, values)) / 1000)
