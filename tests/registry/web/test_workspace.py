"""The table of runs and its charts, in Chromium."""

import pytest

from tests.browser import (
    all_match_rounded,
    locate_chart,
    read_cells,
    read_chart_data,
    visit_page,
    wait_until_idle,
)
from tests.registry import toy
from tests.registry.views import sweep
from tests.registry.web.app_server import build_url, serve_app


@pytest.fixture
def page(app, browser):
    with visit_page(browser, build_url(app, "/studies/sweep/runs"), 1400) as runs_page:
        wait_until_idle(runs_page)
        yield runs_page


def get_table_job_ids(page):
    return [int(row[0].split()[0][1:]) for row in read_cells(page.locator(".runs"))]


def get_curves(page, metric="val/loss"):
    return [mark["y"] for mark in read_chart_data(page, metric)["marks"]]


def test_it_opens_with_the_best_run_first_and_the_numbers_of_sql(page, sqlite_sweep):
    expected = sweep.query_last_values(sqlite_sweep, "val/loss")
    headings = page.locator(".runs thead th").all_inner_texts()
    assert headings == ["run", "status", "val/loss", "kind", "lr", "val/acc", "train/loss", "seconds"]
    assert get_table_job_ids(page) == [*expected, sweep.FAILED]
    assert all_match_rounded([row[2] for row in read_cells(page.locator(".runs"))[:-1]], expected.values())
    for metric in ("val/loss", "val/acc", "train/loss"):
        assert sorted(get_curves(page, metric), key=str) == sorted(
            sweep.query_curves(sqlite_sweep, metric).values(), key=str
        )


def test_any_column_sorts_either_way_as_the_command_does(page, sqlite_sweep):
    for label in ("lr", "val/acc", "kind"):
        for options in ([], ["--descending"])[:: -1 if label == "val/acc" else 1]:  # the best comes first
            page.get_by_label(f"Sort by {label}").click()
            assert get_table_job_ids(page) == [
                row["job_id"] for row in sqlite_sweep.json("runs", "sweep", "--sort", label, *options)
            ]


@pytest.mark.parametrize(
    ("filter_text", "jobs"),
    [
        ("lr<=0.001 kind=plain", {2, 4}),
        ("LR = 1e-2", {7, 8}),
        ("status!=done", {sweep.FAILED}),
        ("#2 #5", {2, 5}),
        ('"val/loss" > 1', {sweep.DIVERGED, sweep.FAILED}),
        ("#1", {1}),
        ("onerror lr>0.05", {11, 13}),
    ],
)
def test_a_filter_narrows_the_table_and_the_charts(page, sqlite_sweep, filter_text, jobs):
    page.get_by_label("Filter").fill(filter_text)
    assert set(get_table_job_ids(page)) == jobs
    assert sorted(get_curves(page)) == sorted(
        sweep.query_curves(sqlite_sweep, "val/loss")[job] for job in jobs
    )


def test_a_filter_says_why_it_finds_nothing(page):
    page.get_by_label("Filter").fill("epochs=20")
    assert 'No column is named "epochs"' in page.inner_text(".problem")
    page.get_by_label("Filter").fill("lr>99")
    assert page.get_by_text("No run passes the filter.").is_visible() and get_curves(page) == []


def test_the_axes_exclude_a_diverged_run_until_show_all_is_clicked(page):
    assert read_chart_data(page, "val/loss")["box"][3] < 2 and read_chart_data(page)["box"][3] < 1
    page.get_by_label("Show all of val/loss").click()
    assert read_chart_data(page, "val/loss")["box"][3] > 2 ** (sweep.STEPS - 1)


def test_colour_smoothing_and_the_log_axis(page, sqlite_sweep):
    page.get_by_label("Colour by").select_option("kind")
    assert len({mark["colour"] for mark in read_chart_data(page, "val/loss")["marks"]}) == 2
    assert page.locator(".colour-key > span").all_inner_texts()[:2] == [sweep.MARKUP, "plain"]

    page.get_by_label("Filter").fill(f"#{sweep.FAILED}")
    page.get_by_label("Smoothing").fill("0.5")
    raw, smooth = get_curves(page)
    assert raw == [1, 2, 4, 8, 16] and smooth[:3] == pytest.approx([1, 2.5 / 1.5, 5.25 / 1.75])
    page.get_by_label("Log axis for val/loss").click()
    assert [read_chart_data(page, name)["scale"] for name in ("val/loss", "val/acc")] == [
        "LogScale",
        "LinearScale",
    ]


def test_a_parameter_is_plotted_against_a_metric(page, sqlite_sweep):
    page.get_by_label("Parameter to plot").select_option("lr")
    page.get_by_label("Metric to plot").select_option("val/acc")
    rows = sqlite_sweep.json("runs", "sweep", "--stage", "train")
    assert {(mark["x"], mark["y"]) for mark in read_chart_data(page)["marks"]} == {
        (r["lr"], r["val/acc"]) for r in rows
    }
    with page.expect_download() as download:
        page.get_by_label("Save a metric by a parameter as SVG").click()
    assert "lr (log scale)" in download.value.path().read_text()


def test_pointing_at_a_curve_names_it_and_a_click_picks_it(page):
    page.get_by_label("Filter").fill(f"#{sweep.DIVERGED}")
    wait_until_idle(page)
    plot = locate_chart(page, "val/loss").locator(".plot")
    plot.hover(position={"x": 120, "y": 205})
    assert f"#{sweep.DIVERGED} kind={sweep.MARKUP} lr=10" in plot.locator(".plot-tip").inner_text()
    assert page.locator(".runs .lit").get_attribute("data-run") == str(sweep.DIVERGED)
    plot.click(position={"x": 120, "y": 205})
    assert page.get_by_label(f"Pick run {sweep.DIVERGED}", exact=True).is_checked()


def test_the_keyboard_picks_runs_and_compares_them(page, sqlite_sweep):
    first, second = list(sweep.query_last_values(sqlite_sweep, "val/loss").items())[:2]
    page.get_by_label(f"Pick run {first[0]}", exact=True).focus()
    for key in ("Space", "ArrowDown", "Space"):
        page.keyboard.press(key)
    page.locator(".pick-bar").get_by_role("link", name="Compare").press("Enter")
    page.wait_for_selector(".sides")
    assert page.locator(".sides thead th").all_inner_texts() == [f"#{first[0]}", f"#{second[0]}"]
    row = page.locator("tr", has=page.get_by_role("rowheader", name="val/loss"))
    assert all_match_rounded(row.locator("td").all_inner_texts(), [first[1], second[1]])
    page.get_by_role("link", name="Their curves").click()
    page.wait_for_selector(".runs tbody tr")
    assert page.locator(".runs :checked").count() == 2
    assert page.get_by_label("Colour by").locator(":checked").inner_text() == "picked runs"


def test_a_small_tick_of_a_log_axis_is_not_labelled_zero(page):
    page.get_by_label("Parameter to plot").select_option("lr")
    wait_until_idle(page)
    labels = page.evaluate(
        """Bokeh.index.roots.map((view) => view.model.below?.[0]).filter((axis) => axis?.ticker.ticks)
            .flatMap(({ formatter, ticker }) => formatter.doFormat(ticker.ticks))"""
    )
    assert labels == ["0.0001", "0.01", "1"]


def test_a_saved_figure_tells_picked_runs_of_one_colour_apart_and_says_that_it_is_smoothed(page):
    page.get_by_label("Colour by").select_option("lr")
    page.get_by_label("Smoothing").fill("0.5")
    for job_id in (sweep.DIVERGED, sweep.FAILED):
        page.get_by_label(f"Pick run {job_id}", exact=True).check()
    wait_until_idle(page)
    with page.expect_download() as download:
        page.get_by_label("Save val/acc as SVG").click()
    figure = download.value.path().read_text()
    assert "weight of 0.5" in figure and 'stroke-dasharray="6 4"' in figure


def test_the_url_restores_the_complete_view(page):
    def get_view_state():
        charts = [read_chart_data(page, name) for name in ("val/loss", "val/acc", None)]
        return charts, page.inner_text("#workspace"), page.get_by_label("Name of run 3").input_value()

    page.get_by_label("Filter").fill("lr<1")
    page.get_by_label("Sort by lr").click()
    page.get_by_label("Sort by lr").click()
    page.get_by_label("Pick run 3", exact=True).check()
    page.get_by_label("Name of run 3").fill("a: b, c&d")
    page.get_by_label("Hide run 5").click()
    page.get_by_label("Colour by").select_option("lr")
    page.get_by_label("Smoothing").fill("0.3")
    page.get_by_label("Log axis for val/acc").click()
    page.get_by_label("Parameter to plot").select_option("lr")
    page.get_by_text("Metrics", exact=True).click()
    page.get_by_role("checkbox", name="train/loss").uncheck()
    page.keyboard.press("Escape")
    unzoomed_box = read_chart_data(page, "val/loss")["box"]
    corner = locate_chart(page, "val/loss").locator(".plot").bounding_box()
    page.mouse.move(corner["x"] + 100, corner["y"] + 60)
    page.mouse.down()
    page.mouse.move(corner["x"] + 220, corner["y"] + 180, steps=4)
    page.mouse.up()
    page.wait_for_url("**zoom=**")
    before = get_view_state()
    assert unzoomed_box[0] < before[0][0]["box"][0] < before[0][0]["box"][1] < unzoomed_box[1]
    assert not locate_chart(page, "train/loss").count()
    page.reload()
    assert get_view_state() == before


def test_zooming_into_a_thinned_curve_brings_back_its_points(lab, inline_jobs, browser):
    lab.ok("run", toy.write_one_stage(lab, "for step in range(3000): job.log({'loss': step % 7}, step=step)"))
    with serve_app(lab) as client, visit_page(browser, build_url(client, "/studies/one/runs")) as page:
        assert len(get_curves(page, "loss")[0]) < 700 and "thinned" in locate_chart(page, "loss").inner_text()
        for _ in range(6):
            locate_chart(page, "loss").locator(".plot").press("+")
        (mark,) = read_chart_data(page, "loss")["marks"]
        assert mark["x"] == list(range(mark["x"][0], mark["x"][-1] + 1))
        assert mark["y"] == [step % 7 for step in mark["x"]]
        page.keyboard.press("0")
        assert read_chart_data(page, "loss")["marks"][0]["x"][-1] == 2999
