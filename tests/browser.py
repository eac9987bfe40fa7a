"""Helpers that open pages in headless Chromium, and fail on console messages and external requests."""

import contextlib
import importlib.util
from pathlib import Path
from urllib.parse import urljoin

import pytest

from benchmarks.browser import find_chromium, launch_chromium
from tests.conftest import skip_or_fail_in_ci

WIDE_WIDTH, NARROW_WIDTH = 1200, 360
_CHART_DATA_SCRIPT = """(card) => {
  const plot = Bokeh.index.roots.find((view) => view.model.renderers && card.contains(view.el)).model;
  const { x, y, colour, alpha } = plot.renderers["scatter" in card.dataset ? 1 : 0].data_source.data;
  const plain = (at) => (typeof at === "number" ? at : [...at].map((v) => (isNaN(v) ? null : v)));
  return {
    marks: [...x].map((_, i) => ({ x: plain(x[i]), y: plain(y[i]), colour: colour[i], alpha: alpha[i] })),
    box: [plot.x_range.start, plot.x_range.end, plot.y_range.start, plot.y_range.end],
    scale: plot.y_scale.type,
  };
}"""
_CONTRAST_SCRIPT = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const luminance = (colour) =>
    [0.2126, 0.7152, 0.0722].reduce((sum, weight, i) => sum + weight * linear(channels(colour)[i] / 255), 0);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return channels(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const shown = [...document.body.querySelectorAll(":not(title)")].filter((node) => node.checkVisibility());
  return shown.filter(hasText).map((node) => {
    const ink = getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"];
    const [darker, lighter] = [ink, behind(node)].map(luminance).sort((a, b) => a - b);
    return [node.textContent, (lighter + 0.05) / (darker + 0.05)];
  });
}"""


def launch_or_skip():
    if not find_chromium() or not importlib.util.find_spec("playwright"):
        skip_or_fail_in_ci("Chromium or playwright is not installed")
    return launch_chromium()


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, which other modules' tests must not inherit."""
    with launch_or_skip() as instance:
        yield instance


@contextlib.contextmanager
def visit_page(browser, target, width=WIDE_WIDTH, scheme="light"):
    """Yield a page for `target`: the path of a saved page, or a URL of the web app.

    On exit, fail if the page logged anything, or requested anything outside its file or server.
    """
    is_file = isinstance(target, Path)
    problems, address = [], target.resolve().as_uri() if is_file else target
    allowed_prefix = address if is_file else urljoin(address, "/")

    def check_request(request):
        if not request.url.startswith((allowed_prefix, "data:")):
            problems.append(f"requested {request.url}")

    viewport = {"width": width, "height": 900}
    with browser.new_context(viewport=viewport, offline=is_file, color_scheme=scheme) as context:
        page = context.new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", check_request)
        page.goto(address)
        yield page
        page.evaluate("new Promise(requestAnimationFrame)")
    assert not problems, problems


def matches_rounded(text, value):
    """Return whether `text` equals `value` rounded to the digits that `text` shows."""
    if value is None or text == "undefined":
        return value is None and text == "undefined"
    digits = text.replace(",", "").removesuffix("%")
    mantissa, _, exponent = digits.partition("e")
    last_digit_unit = 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
    return abs(float(digits) - value) <= last_digit_unit / 2 + 1e-6 * abs(value)


def all_match_rounded(texts, values):
    return all(matches_rounded(text, value) for text, value in zip(texts, values, strict=True))


def read_cells(table):
    return table.locator("tbody tr").evaluate_all(
        "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
    )


def read_tooltips(figure, series):
    """Return the tooltip of each mark in `series`, as (name, list of numbers as text)."""
    tooltips = []
    for tooltip in figure.locator(f'g[data-series="{series}"] > :not(path) > title').all_text_contents():
        name, _, numbers = tooltip.rpartition(": ")
        tooltips.append((name, numbers.translate(str.maketrans("", "", "[],")).split()))
    return tooltips


def locate_card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


def navigate_away_and_back(page):
    page.goto("about:blank")
    page.go_back()
    page.evaluate("new Promise(requestAnimationFrame)")


def measure_contrasts(page):
    """Return each visible text with its WCAG contrast ratio against its background."""
    return page.evaluate(_CONTRAST_SCRIPT)


def wait_until_idle(page):
    """Wait until nothing on the page is loading or being drawn."""
    page.locator('[aria-busy="true"]').first.wait_for(state="detached")


def read_chart_data(page, metric=None):
    """Return Bokeh's `marks`, `box` and `scale` for the curves of `metric`, or else for the scatter plot."""
    wait_until_idle(page)
    return locate_chart(page, metric).evaluate(_CHART_DATA_SCRIPT)


def locate_chart(page, metric=None):
    return page.locator(f'[data-metric="{metric}"]:visible' if metric else "[data-scatter]:visible")
