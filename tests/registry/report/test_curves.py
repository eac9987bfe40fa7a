"""The curves of a saved page stay within their size limits, and each can be renamed, selected and hidden."""

from registry.report import curves
from registry.studies import lookup
from tests.browser import browser, has_horizontal_overflow, locate_chart, read_chart_data, visit_page  # noqa: F401
from tests.registry import toy
from tests.registry.report.conftest import write_report_page


def build_curve_parts(lab, body, settings=""):
    lab.ok("run", toy.write_one_stage(lab, body, settings))
    with lab.open_registry() as registry, registry.db.read() as connection:
        return list(curves.build_curve_parts(connection, lookup.resolve_version(connection, "one")))


def test_a_long_curve_is_thinned_and_keeps_both_ends_and_its_spike(any_lab, inline_jobs):
    body = "for step in range(1000): job.log({'loss': -5.0 if step == 333 else 2.0 * step}, step=step)"
    (series,) = build_curve_parts(any_lab, body)[0].charts[0].series
    assert len(series.x) <= 202 and {0, 333, 999} <= set(series.x)
    assert list(series.y) == [-5 if step == 333 else 2.0 * step for step in series.x]


def test_losses_lead_and_metrics_past_the_limit_are_counted(lab, inline_jobs):
    body = (
        "for step in (1, 2): job.log({f'a/{i}': 1 for i in range(30)} | {'rate': 1, 'val_ce': 1}, step=step)"
    )
    explorer, remark = build_curve_parts(lab, body)
    assert [chart.y_label for chart in explorer.charts[:3]] == ["val_ce", "rate", "a/0"]
    assert (len(explorer.charts), remark.split()[0]) == (24, "8")


def test_without_arms_the_grid_names_the_lines_and_seeds_share_a_name(lab, inline_jobs):
    body = "for step in (1, 2): job.log({'loss': 1}, step=step)"
    (explorer,) = build_curve_parts(
        lab, body, "grid = { width = [8, 16], seed = [1, 2] }\nparams = { epochs = 2 }"
    )
    assert sorted(series.label for series in explorer.charts[0].series) == ["width=16"] * 2 + ["width=8"] * 2


def test_the_best_of_120_runs_is_plotted_and_highlighted_although_one_diverged(lab, inline_jobs, browser):  # noqa: F811
    body = """
        k = job.params["k"]
        for step in range(3):
            job.log({"loss": 1e9 * step if k == 7 else 1 + (120 - k) / 100 - step / 10}, step=step)
        """
    lab.ok("run", toy.write_one_stage(lab, body, f"grid.k = {list(range(1, 121))}"))
    best = [1, 0.9, 0.8]
    with visit_page(browser, write_report_page(lab, "one"), width=390, scheme="dark") as page:
        chart = read_chart_data(page, "loss")
        colours = {tuple(mark["y"]): mark["colour"] for mark in chart["marks"]}
        assert len(chart["marks"]) == 100 and colours[tuple(best)] != colours[0, 1e9, 2e9]
        assert chart["box"][3] < 3 and "1 run goes off the chart" in locate_chart(page, "loss").inner_text()
        assert "50 runs that ended lowest" in page.inner_text("main") and not has_horizontal_overflow(page)

        page.get_by_label("Pick run 120").check()
        page.get_by_label("Name of run 120").fill("the winner")
        assert [mark["y"] for mark in read_chart_data(page, "loss")["marks"] if mark["alpha"] == 1] == [best]
        with page.expect_download() as download:
            page.get_by_label("Save loss as SVG").click()
        figure = download.value.path().read_text()
        assert "#120 the winner" in figure and ">loss by step<" in figure

        page.get_by_label("Hide run 120").click()
        assert best not in [mark["y"] for mark in read_chart_data(page, "loss")["marks"]]


def test_the_curve_styles_do_not_affect_other_elements(lab, inline_jobs, browser):  # noqa: F811
    lab.ok("run", toy.write_one_stage(lab, "for step in (1, 2): job.log({'loss': 1}, step=step)"))
    styles = """(name) => {
        const node = document.body.appendChild(sealbook.element("div", { class: name }));
        const { display, height, color, padding } = getComputedStyle(node);
        return [display, height, color, padding];
    }"""
    with visit_page(browser, write_report_page(lab, "one")) as page:
        for name in ("legend", "plot", "status", "toolbar", "empty", "swatch", "charts"):
            assert page.evaluate(styles, name) == page.evaluate(styles, "unknown"), name


def test_a_log_axis_has_ticks_along_its_whole_length(lab, inline_jobs, browser):  # noqa: F811
    lab.ok("run", toy.write_one_stage(lab, "job.log({'loss': 0.06}, step=1)\njob.log({'loss': 3}, step=2)"))
    with visit_page(browser, write_report_page(lab, "one")) as page:
        page.get_by_label("Log axis for loss").click()
        read_chart_data(page, "loss")
        ticks = page.evaluate("Bokeh.index.roots.find((view) => view.model.left).model.left[0].ticker.ticks")
        assert ticks == [0.05, 0.1, 0.2, 0.5, 1, 2]
        assert page.evaluate("sealbook._computeLogTicks(0.9e-3, 11)") == [0.001, 0.01, 0.1, 1, 10]
        assert page.evaluate("sealbook._computeLogTicks(10, 15)") == [10, 11, 12, 13, 14, 15]
