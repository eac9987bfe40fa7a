"""A chart that is saved from the page or with `--figures` is self-contained, for use in a paper."""

import itertools
from xml.etree import ElementTree

import pytest
from PIL import Image

from registry import Chart, Series
from registry.report.figures import draw_figure, save_figures
from tests.browser import NARROW_WIDTH, browser, locate_card, visit_page
from tests.registry.report.conftest import write_section_page

__all__ = ["browser"]

LABEL_PREFIX = (
    "optimizer=adamw schedule=cosine_with_warm_restarts augmentation=random_crop_and_flip width=1024 " * 2
)
LABELS = [f"{LABEL_PREFIX}k={k}" for k in range(3)] + [f"run {k}" for k in range(37)] + ["x" * 150 + "y"]
CURVES = Chart(
    "Loss by run",
    "step",
    "cross-entropy on the validation split, averaged over the last five batches of each epoch",
    [
        Series(label, range(20), [i + 1 / (x + 1) for x in range(20)], "line")
        for i, label in enumerate(LABELS)
    ],
    view="train: loss",
)
ROWS = Chart("gain", "gain", "recipe", [Series("", [1, 2, 3], LABELS[:3], low=[0, 1, 2], high=[2, 3, 4])])


def remove_whitespace(text):
    return "".join(text.split())


def list_expected_labels(chart):
    names = [chart.title, chart.view, chart.x_label, chart.y_label, *chart.rows]
    return [remove_whitespace(name) for name in [*names, *(series.label for series in chart.series)] if name]


def download_chart(page, chart, directory, extension):
    with page.expect_download() as download:
        locate_card(page, chart.title).get_by_role("button", name=f"Save as {extension.upper()}").click()
    download.value.save_as(directory / f"saved.{extension}")
    return directory / f"saved.{extension}"


@pytest.mark.parametrize("chart", [CURVES, ROWS], ids=["curves", "rows"])
def test_a_downloaded_chart_has_every_label_and_a_white_background_in_any_theme_and_width(
    browser, tmp_path, chart
):
    path = write_section_page(tmp_path, chart)
    with visit_page(browser, path) as page:
        light_svg = download_chart(page, chart, tmp_path, "svg").read_text()
    with visit_page(browser, path, NARROW_WIDTH, "dark") as page:
        svg, png = (download_chart(page, chart, tmp_path, kind) for kind in ("svg", "png"))
    assert svg.read_text() == light_svg
    assert "var(" not in light_svg
    texts = [
        remove_whitespace("".join(text.itertext())) for text in ElementTree.parse(svg).findall("{*}text")
    ]
    assert sorted(text for text in texts if text in list_expected_labels(chart)) == sorted(
        list_expected_labels(chart)
    )
    with Image.open(png) as image:
        assert image.convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 255)
    with visit_page(browser, svg) as page:
        boxes = page.locator("text").evaluate_all(
            "all => all.map(text => text.getBoundingClientRect().toJSON())"
        )
        svg_box = page.locator("svg").bounding_box()
    assert all(
        0 <= b["left"] <= b["right"] <= svg_box["width"] and b["bottom"] <= svg_box["height"] for b in boxes
    )
    for a, b in itertools.combinations(boxes, 2):
        x_overlap = min(a["right"], b["right"]) - max(a["left"], b["left"])
        y_overlap = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(x_overlap, y_overlap) <= 1


@pytest.mark.parametrize("chart", [CURVES, ROWS], ids=["curves", "rows"])
def test_a_figure_has_every_label_inside_its_bounds(tmp_path, chart):
    (name,) = save_figures([chart], tmp_path)
    text = remove_whitespace("".join(ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext()))
    assert [name for name in list_expected_labels(chart) if name not in text] == []
    figure = draw_figure(chart)
    figure.draw_without_rendering()
    bounds, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert 0 <= bounds.x0 < bounds.x1 <= width
    assert 0 <= bounds.y0 < bounds.y1 <= height
    assert figure.axes[0].get_position().width * width > 3.5


def test_forty_lines_have_forty_styles(browser, tmp_path):
    with visit_page(browser, write_section_page(tmp_path, CURVES)) as page:
        styles = page.locator("path").evaluate_all(
            "all => all.map(getComputedStyle).map(style => style.stroke + style.strokeDasharray)"
        )
        assert len(set(styles)) == page.locator(".legend").count() == len(LABELS)
