"""Which runs the axes include, and that a saved chart is the chart on screen, in Chromium."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.browser import locate_chart, read_chart_data, visit_page, wait_until_idle
from tests.registry import toy
from tests.registry.web.app_server import build_url, serve_app
from tests.shared import shared_study

SVG = "{http://www.w3.org/2000/svg}"
RUN_COUNT, BEST, DIVERGED, NOT_FINITE = 9, 1, 2, 3  # the last three are job IDs
STAGE = """
index = job.params["repeat"] + 3 * ["adam", "lion", "sgd"].index(job.params["optimizer"])
for step in range(20):
    reward = (step + 1) * (50 if index == 0 else 1 + index / 10)
    loss = 1 + index / 10 + 1 / (step + 1)
    spiky_loss = (500 if step == 0 else 0.01) if index == 0 else loss
    loss = {2: 10.0**step, 3: float("nan")}.get(index + 1, loss)
    metrics = {"loss": loss, "spiky_loss": spiky_loss, "reward": reward, "episode_return": reward}
    job.log(metrics | {"negative_loss": -reward}, step=step)
"""


@shared_study
def run_outlier_sweep(lab):
    grid = 'grid.optimizer = ["adam", "lion", "sgd"]\ngrid.repeat = [0, 1, 2]'
    lab.ok("run", toy.write_one_stage(lab, STAGE, grid))


@pytest.fixture(scope="module")
def page(tmp_path_factory, browser):
    with (
        serve_app(run_outlier_sweep(tmp_path_factory)) as client,
        visit_page(browser, build_url(client, "/studies/one/runs"), 1400) as runs_page,
    ):
        wait_until_idle(runs_page)
        yield runs_page


def save_svg(page, metric=None):
    wait_until_idle(page)
    with page.expect_download() as download:
        locate_chart(page, metric).get_by_role("button", name=re.compile("as SVG")).click()
    return ElementTree.parse(download.value.path()).getroot()


def select_scatter(page, parameter, metric):
    page.get_by_label("Parameter to plot").select_option(parameter)
    page.get_by_label("Metric to plot").select_option(metric)


def get_series(svg):
    """Return each run's group by job ID."""
    return {int(group.get("data-series").split()[0][1:]): group for group in svg.iter(f"{SVG}g")}


def get_marked_runs(svg):
    return {job for job, group in get_series(svg).items() if group.find("*[@class='overflow']") is not None}


def get_text(svg, class_name):
    return ["".join(text.itertext()) for text in svg.findall(f"*[@class='{class_name}']")]


def get_center(group):
    (marker,) = group
    if marker.tag == f"{SVG}circle":
        return float(marker.get("cx")), float(marker.get("cy"))
    corners = np.array([corner.split(",") for corner in marker.get("points").split()], dtype=float)
    return (corners.min(axis=0) + corners.max(axis=0)) / 2


@pytest.mark.parametrize("metric", ["reward", "episode_return", "negative_loss", "spiky_loss"])
def test_the_best_run_is_never_cut_off(page, metric):
    select_scatter(page, "repeat", metric)
    for chart in (read_chart_data(page, metric), read_chart_data(page)):
        values = np.array([mark["y"] for mark in chart["marks"]])
        assert len(values) == RUN_COUNT
        assert chart["box"][2] < values.min() and values.max() < chart["box"][3]
    svg = save_svg(page, metric)
    assert get_series(svg)[BEST][0].get("d").count("L") == 19
    assert (get_marked_runs(svg), get_text(svg, "caption")) == (set(), [])


def test_a_saved_curve_runs_to_the_edge_and_is_marked_there(page):
    assert read_chart_data(page, "loss")["box"][3] < 3
    svg = save_svg(page, "loss")
    assert len(get_series(svg)) == RUN_COUNT and get_marked_runs(svg) == {DIVERGED, NOT_FINITE}
    (caption,) = get_text(svg, "caption")
    assert re.match(rf"Off the axes.*: #{DIVERGED}\. No finite value.*: #{NOT_FINITE}\.", caption)
    top = min(float(line.get("y1")) for line in svg.findall(f"{SVG}line") if line.get("x1") == line.get("x2"))
    path = get_series(svg)[DIVERGED][0].get("d")
    assert path.count("L") == 1 and float(path.rpartition(",")[2]) == pytest.approx(top)


def test_a_saved_scatter_marks_diverged_runs_at_the_edge(page):
    select_scatter(page, "repeat", "loss")
    assert (
        read_chart_data(page)["box"][3] < 3
        and f"No finite value: #{NOT_FINITE}." in locate_chart(page).inner_text()
    )
    svg = save_svg(page)
    assert [len(group) for group in get_series(svg).values()] == [1] * RUN_COUNT
    assert get_marked_runs(svg) == {DIVERGED, NOT_FINITE}


def test_a_zoomed_scatter_marks_each_run_outside_the_view(page):
    select_scatter(page, "repeat", "spiky_loss")
    for _ in range(2):
        locate_chart(page).locator(".plot").press("+")
    chart, svg = read_chart_data(page), save_svg(page)
    locate_chart(page).locator(".plot").press("0")
    x0, x1, y0, y1 = chart["box"]
    outside_count = sum(not (x0 <= mark["x"] <= x1 and y0 <= mark["y"] <= y1) for mark in chart["marks"])
    assert len(get_marked_runs(svg)) == outside_count > 0
    assert [len(group) for group in get_series(svg).values()] == [1] * RUN_COUNT


def test_a_saved_scatter_over_a_text_parameter_is_the_chart_on_screen(page):
    select_scatter(page, "optimizer", "spiky_loss")
    marks, svg = read_chart_data(page)["marks"], save_svg(page)
    assert get_text(svg, "tick") == ["adam", "lion", "sgd"]
    tick_positions = [float(tick.get("x")) for tick in svg.findall("*[@class='tick']")]
    centers = np.array([get_center(group) for group in get_series(svg).values()])
    assert centers[:, 0] == pytest.approx([tick_positions[mark["x"]] for mark in marks])
    assert np.corrcoef(centers[:, 1], [mark["y"] for mark in marks])[0, 1] == pytest.approx(-1, abs=1e-4)
