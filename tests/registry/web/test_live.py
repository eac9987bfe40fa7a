"""A running study, watched in Chromium."""

import contextlib

from tests.browser import locate_chart, read_cells, read_chart_data, visit_page
from tests.lab import wait_until
from tests.registry import toy
from tests.registry.web.app_server import build_url, serve_app

BODY = """
    for step in range(4):
        while job.params["k"] == 2 and not pathlib.Path(f"step{step}").exists():
            time.sleep(0.05)
        job.log({"loss": job.params["k"] / (step + 1)}, step=step)
        if job.params["k"] == 3:
            job.log({"late": step}, step=step)
        print("step", step, flush=True)
    """


@contextlib.contextmanager
def serve_paused_study(lab):
    """Yield a client once job 2 of 3 has logged two steps. Each further step waits for a file `stepN`."""
    lab.write("step0", ""), lab.write("step1", "")
    with lab.spawn("run", toy.write_one_stage(lab, BODY, "grid.k = [1, 2, 3]"), "--max-jobs", 1) as process:
        try:
            wait_until(lambda: lab.call("runs", "one", "--format", "csv").out.count("running,,2,1.0"))
            with serve_app(lab) as client:
                yield client
        finally:
            lab.write("step2", ""), lab.write("step3", "")
    assert process.returncode == 0


def get_loss_curves(page):
    return sorted(mark["y"] for mark in read_chart_data(page, "loss")["marks"])


def test_new_points_and_runs_appear_and_the_zoom_the_picks_and_the_focus_stay(any_lab, browser):
    with (
        serve_paused_study(any_lab) as client,
        visit_page(browser, build_url(client, "/studies/one/runs")) as page,
    ):
        assert get_loss_curves(page)[1] == [2, 1]
        locate_chart(page, "loss").locator(".plot").press("+")
        pick = page.get_by_label("Pick run 2", exact=True)
        pick.check()
        zoom = read_chart_data(page, "loss")["box"]
        page.evaluate("window.isTheSamePage = true")
        assert page.inner_text("#pulse") == "1 running"

        any_lab.write("step2", "")
        wait_until(lambda: get_loss_curves(page)[1] == [2, 1, 2 / 3])
        assert ["#2", "running", "0.66667"] in [row[:3] for row in read_cells(page.locator(".runs"))]

        any_lab.write("step3", "")
        wait_until(lambda: get_loss_curves(page) == [[k / step for step in (1, 2, 3, 4)] for k in (1, 2, 3)])
        locate_chart(page, "late").wait_for()
        assert (
            read_chart_data(page, "loss")["box"] == zoom
            and pick.is_checked()
            and page.evaluate("isTheSamePage")
        )
        assert pick.evaluate("box => box === document.activeElement")


def test_a_job_page_and_the_overview_update_and_a_stopped_app_is_reported(lab, browser):
    with serve_paused_study(lab) as client, visit_page(browser, build_url(client, "/jobs/2")) as page:
        overview = page.context.new_page()
        overview.goto(build_url(client, "/studies/one"))
        assert "1 done, 1 running, 1 pending" in overview.inner_text("#jobs")
        lab.write("step2", "")
        page.get_by_label("Output").filter(has_text="step 2").wait_for()
        wait_until(lambda: get_loss_curves(page) == [[2, 1, 2 / 3]])
        lab.write("step3", "")
        page.locator(".job-title .done").wait_for()
        overview.get_by_text("3 done").wait_for()

        overview.route("**/api/pulse*", lambda route: route.abort())
        overview.get_by_text("Not updating").wait_for()
        overview.unroute("**/api/pulse*")
        overview.get_by_text("Not updating").wait_for(state="detached")


def test_the_heading_above_the_runs_updates_for_a_new_version(lab, inline_jobs, browser):
    lab.ok("run", toy.write_one_stage(lab, "job.log({'loss': 1})"))
    with serve_app(lab) as client, visit_page(browser, build_url(client, "/studies/one/runs")) as page:
        page.wait_for_selector(".runs tbody tr")
        lab.ok("run", toy.write_one_stage(lab, "job.log({'loss': 2})"))
        wait_until(lambda: page.locator(".versions a").all_inner_texts() == ["v1", "v2"])
