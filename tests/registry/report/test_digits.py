"""An estimate has as many digits as its interval needs, wherever it is written."""

import re
import statistics
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from registry import Chart, Series
from registry.display import format_estimate, format_interval, format_number
from registry.report.figures import draw_figure
from tests.browser import browser, locate_card, read_cells, read_tooltips, visit_page
from tests.registry import toy
from tests.registry.report.conftest import write_report_page, write_section_page

__all__ = ["browser"]

NARROW_INTERVAL = (0.999962, 0.999935, 0.999989)
CLAIM = '[[claim]]\nname = "near"\nscore = "fit"\nexpect = "higher"\nmargin = 0.9999\n'
TABLE = "[[table]]\ntitle = 'Own'\nsql = \"SELECT estimate, low, high FROM results WHERE name = 'close'\"\n"


@st.composite
def generate_intervals(draw):
    scale = 10.0 ** draw(st.integers(-9, 18))
    estimate = scale * draw(st.floats(0.1, 1)) * draw(st.sampled_from([-1, 1]))
    half_width = scale * draw(st.floats(1, 10)) * 10.0 ** draw(st.integers(-11, 0))
    return estimate, estimate - half_width, estimate + half_width * draw(st.floats(0.1, 10))


def format_with_interval(estimate, low, high, digits=3):
    return f"{format_estimate(estimate, low, high, digits)} {format_interval(low, high, estimate, digits)}"


def parse_numbers(text):
    return [Decimal(word) for word in re.sub(r"[\[\],]", "", text).split()]


@given(generate_intervals(), st.sampled_from([3, 4]))
def test_the_three_numbers_stay_distinct_and_close_to_their_values(values, digits):
    estimate, low, high = values
    numbers = parse_numbers(format_with_interval(*values, digits))
    assert numbers[1] < numbers[0] < numbers[2]
    half_width = min(estimate - low, high - estimate)
    assert all(
        abs(float(text) - value) <= 0.26 * half_width for text, value in zip(numbers, values, strict=True)
    )


@given(st.floats(-100, 100), st.floats(0.05, 3))
def test_a_wide_interval_is_written_with_the_usual_digits(estimate, share):
    low, high = estimate - share * abs(estimate), estimate + share * abs(estimate)
    assert (
        format_with_interval(estimate, low, high)
        == f"{format_number(estimate, 3)} [{format_number(low, 3)}, {format_number(high, 3)}]"
    )


@given(st.floats(), st.floats(), st.floats())
def test_any_three_floats_can_be_written(estimate, low, high):
    assert re.fullmatch(r"\S+ \[\S+, \S+\]", format_with_interval(estimate, low, high))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (NARROW_INTERVAL, "0.999962 [0.999935, 0.999989]"),
        ((0.9123, 0.9051, 0.9195), "0.912 [0.905, 0.919]"),
        ((1.0, 0.99997, 1.00003), "1.000000 [0.999970, 1.000030]"),
        ((12345.67, 12345.41, 12345.93), "12,345.67 [12,345.41, 12,345.93]"),
        ((2.00002e-7, 2.00001e-7, 2.00003e-7), "2.000020e-07 [2.000010e-07, 2.000030e-07]"),
        ((0.3, 0.3, 0.1 + 0.2), "0.3 [0.3, 0.3]"),
    ],
)
def test_formatting_matches_worked_examples(values, expected):
    assert format_with_interval(*values) == expected


def test_the_script_follows_the_same_rule(browser, tmp_path):
    with visit_page(browser, write_section_page(tmp_path, "Words.")) as page:

        @given(generate_intervals())
        @example(NARROW_INTERVAL)
        def assert_formats_agree(values):
            script_numbers, python_numbers = (
                parse_numbers(page.evaluate("v => sealbook.estimate(...v)", values)),
                parse_numbers(format_with_interval(*values, 4)),
            )
            # The two languages round an exact tie differently.
            assert all(
                abs(a - b) <= Decimal(1).scaleb(b.as_tuple().exponent)
                for a, b in zip(script_numbers, python_numbers, strict=True)
            )
            assert script_numbers[1] < script_numbers[0] < script_numbers[2]

        assert_formats_agree()
        assert (
            page.evaluate("v => sealbook.estimate(...v)", NARROW_INTERVAL) == "0.999962 [0.999935, 0.999989]"
        )


def test_a_narrow_interval_keeps_its_digits_in_the_terminal_a_paper_and_the_page(lab, inline_jobs, browser):
    seeds = {1: 0.999951, 2: 0.999962, 3: 0.999973}
    body = f"""
        job.result("close", {seeds})
        for seed, value in {seeds}.items():
            job.scores("test", {{"fit": value + 1e-9 * job.split("test")["x"][:, 0]}}, seed=seed)
        """
    name = toy.write_one_stage(lab, body, 'opens = ["test"]', data=True, more=CLAIM + TABLE)
    lab.edit(name, 'name = "one"', 'name = "one"\nprimary = ["close"]')
    lab.ok("run", name, "--open")
    assert 4.303 * statistics.stdev(seeds.values()) / 3**0.5 == pytest.approx(0.000027, abs=5e-7)
    figures, interval = ["0.999962", "0.999935", "0.999989"], "[0.999935, 0.999989]"

    (result_id,) = lab.column("SELECT result_id FROM results WHERE name = 'close'")
    assert f"= 0.999962 {interval}" in lab.ok("why", result_id)
    terminal = " ".join(lab.ok("results", "one").split())
    for text in (f"close 0.999962 {interval}", f"is 0.999962 (95% interval {interval}", " ".join(figures)):
        assert text in terminal
    assert "0.999900 0.999989" in terminal  # the ends of the forest plot's axis
    assert lab.ok("results", "one", "--format", "markdown").count(r"0.999962 | \[0.999935, 0.999989\]") == 2
    assert lab.ok("results", "one", "--format", "latex").count("0.999962 & {[}0.999935, 0.999989{]}") == 2

    with visit_page(browser, write_report_page(lab, "one")) as page:
        result = page.locator("[data-name=close]")
        assert result.locator(".estimate, .interval").all_inner_texts() == ["0.999962", interval]
        assert [numbers for _, numbers in read_tooltips(result, "")] == [
            *([str(v)] for v in seeds.values()),
            figures,
        ]
        ticks = [float(tick) for tick in result.locator(".tick").all_text_contents()]
        assert len(ticks) > 1
        assert ticks == sorted(set(ticks))
        assert read_cells(page.locator("#results"))[0][2:4] == ["0.999962", interval]
        assert read_cells(locate_card(page, "Own")) == [figures]
        (claim_id,) = lab.column("SELECT result_id FROM claims")
        page.get_by_label("Words in the name").fill(f"#{claim_id}")
        assert f"#{claim_id} is the claim near" in page.inner_text("[role=status]")


def test_the_ticks_of_a_very_narrow_axis_differ(browser, tmp_path):
    chart = Chart("t", "x", "", [Series("a", [1 - 2e-10], ["row"], low=[1 - 3e-10], high=[1 - 1e-10])])
    with visit_page(browser, write_section_page(tmp_path, chart), 390) as page:
        page_ticks = page.locator(".tick").all_text_contents()
        assert read_tooltips(page, "a")[0][1] == ["0.99999999980", "0.99999999970", "0.99999999990"]
    figure = draw_figure(chart)
    figure.draw_without_rendering()
    for ticks in (page_ticks, [label.get_text() for label in figure.axes[0].get_xticklabels()]):
        assert len(set(ticks)) == len(ticks) > 1
