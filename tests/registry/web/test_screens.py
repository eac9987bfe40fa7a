"""Each screen in Chromium. `visit` fails on any console message, and on any request beyond the app."""

import pytest

from tests.browser import (
    all_match_rounded,
    has_horizontal_overflow,
    locate_card,
    matches_rounded,
    measure_contrasts,
    read_cells,
    read_chart_data,
    visit_page,
    wait_until_idle,
)
from tests.lab import Lab
from tests.registry import toy
from tests.registry.conftest import populate_registry
from tests.registry.inline import run_jobs_inline
from tests.registry.views import sweep
from tests.registry.web.app_server import build_url, serve_app

SCREENS = [
    "/",
    "/studies/sweep",
    "/studies/sweep/runs?pick=7,8",
    "/studies/sweep/runs?stage=evaluate",
    f"/studies/sweep/jobs/{sweep.BEST - 1}",
    f"/studies/sweep/jobs/{sweep.FAILED}",
    "/studies/sweep/jobs/15",
    "/studies/sweep/compare",
    f"/studies/sweep/compare?of=1+2+{sweep.FAILED}",
    "/studies/sweep/timeline",
    "/studies/sweep/audit",
    "/audit",
    "/budget",
    "/sql?q=SELECT+*+FROM+jobs",
]


@pytest.fixture(scope="module")
def amended_app(tmp_path_factory):
    """The toy study with a budget, opened, and then amended."""
    lab = populate_registry(Lab(tmp_path_factory.mktemp("amended")))
    lab.edit("summary.py", 'note="a fraction"', 'note="a share"')
    with run_jobs_inline():
        lab.ok("run", "toy", "--amend", "a better word", "--open")
    lab.ok("note", "toy", sweep.MARKUP)
    with serve_app(lab) as client:
        yield lab, client


@pytest.mark.parametrize(("width", "scheme"), [(1400, "light"), (390, "dark")])
def test_every_screen_fits_can_be_read_and_keeps_users_text_as_text(app, browser, width, scheme):
    with visit_page(browser, build_url(app, "/"), width, scheme) as page:
        for path in SCREENS:
            page.goto(build_url(app, path))
            wait_until_idle(page)
            assert not has_horizontal_overflow(page), path
            assert not [pair for pair in measure_contrasts(page) if pair[1] < 4.5], path
            assert page.locator("h1").count() == 1 and not page.locator('img[src="x"]').count(), path
            assert sweep.MARKUP in page.inner_text("body") or "sweep" not in path, path


def test_the_studies_have_their_state_claims_and_counts(app, browser):
    with visit_page(browser, build_url(app, "/")) as page:
        study_text = page.locator('[data-study="sweep"]').inner_text()
        for expected in (
            "sealed",
            "awaits the opening",
            f"It is right {sweep.MARKUP}",
            "13 done, 1 failed, 1 pending",
        ):
            assert expected in study_text
        page.get_by_role("link", name="sweep", exact=True).click()
        page.get_by_role("link", name=f"why job {sweep.FAILED} failed").click()
        assert page.locator(".job-title").inner_text().split() == [
            "Job",
            f"#{sweep.FAILED}",
            "train",
            "failed",
        ]


def test_a_failed_job_has_its_traceback_and_its_curve(app, browser, sqlite_sweep):
    with visit_page(browser, build_url(app, f"/jobs/{sweep.FAILED}")) as page:
        (reason,) = sqlite_sweep.column("SELECT reason FROM jobs WHERE status = 'failed'")
        assert (
            locate_card(page, "Why it failed").locator("pre").text_content() == reason
            and "train.py" in reason
        )
        assert read_cells(locate_card(page, "Parameters")) == [
            ["epochs", "20"],
            ["kind", "plain"],
            ["lr", "10.0"],
        ]
        (mark,) = read_chart_data(page, "train/loss")["marks"]
        assert (
            mark["y"]
            == sweep.query_curves(sqlite_sweep, "train/loss")[sweep.FAILED]
            == [0.5, 1, 2, 4, 8, None]
        )


def test_a_job_shows_its_images_and_a_stored_svg_runs_no_script(app, browser, sqlite_sweep):
    with visit_page(browser, build_url(app, f"/jobs/{sweep.BEST}")) as page:
        values = dict(read_cells(locate_card(page, "Last values")))
        assert matches_rounded(
            values["val/loss"], sweep.query_last_values(sqlite_sweep, "val/loss")[sweep.BEST]
        )
        page.locator(".gallery").scroll_into_view_if_needed()
        widths = page.locator(".gallery img").evaluate_all(
            "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
        )
        assert widths == [9, 12] and page.evaluate("window.ran") is None
        hashes = sqlite_sweep.column("SELECT sha256 FROM files WHERE job_id = :job", job=sweep.BEST)
        assert {row[2] for row in read_cells(locate_card(page, "Files"))} == {
            sha256[:12] for sha256 in hashes
        }
        address = page.get_by_role("link", name="drawing.svg").first.evaluate("link => link.href")
    # A separate page, since the browser logs the blocked script to the console.
    with browser.new_page() as svg_page:
        svg_page.goto(build_url(app, address))
        assert svg_page.evaluate("[document.documentElement.localName, window.ran]") == ["svg", None]


def test_a_job_has_its_output_and_lineage(lab, browser):
    later = '[[stage]]\nname = "later"\nrun = "one.py:work"\nneeds = ["work"]\nparams.n = 1'
    lab.ok(
        "run", toy.write_one_stage(lab, f"job.split('train'); print({sweep.MARKUP!r})", data=True, more=later)
    )
    with serve_app(lab) as client, visit_page(browser, build_url(client, "/jobs/1")) as page:
        assert page.get_by_label("Output").text_content() == sweep.MARKUP
        (split,) = lab.column("SELECT sha256 FROM splits WHERE split = 'train'")
        assert ["split", "train", split[:12]] in read_cells(locate_card(page, "What it ran and read"))
        locate_card(page, "It is needed by").get_by_role("link", name="#2").click()
        assert read_cells(locate_card(page, "It needs"))[0][:3] == ["#1", "work", "done"]


def test_an_opened_study_has_the_results_of_sql_and_its_notes(amended_app, browser):
    lab, client = amended_app
    with visit_page(browser, build_url(client, "/studies/toy")) as page:
        (row,) = lab.sql("SELECT * FROM results WHERE study = 'toy' AND name = 'gain'")
        result = page.locator('.primary[data-name="gain"]')
        numbers = [
            result.locator(".estimate").inner_text(),
            *result.locator(".interval").inner_text()[1:-1].split(", "),
        ]
        assert all_match_rounded(numbers, [row["estimate"], row["low"], row["high"]])
        assert result.locator(".standing").inner_text() == row["standing"] == "exploratory"
        assert result.locator("svg").count() == 1 and sweep.MARKUP in page.inner_text("#notes")
        page.get_by_role("link", name="v1").click()
        assert result.locator(".standing").inner_text() == "confirmatory"


def test_a_claim_has_the_verdict_of_sql(lab, inline_jobs, browser):
    sweep.write_sweep(lab).ok("run", "sweep.toml", "--set", "train.lr=0.01", "--open")
    (row,) = lab.sql("SELECT verdict, standing, estimate FROM claims")
    with serve_app(lab) as client, visit_page(browser, build_url(client, "/")) as page:
        assert page.locator(".brief .badge").all_inner_texts() == [row["verdict"], row["standing"]]
        page.goto(build_url(client, "/studies/sweep"))
        assert f"and is {row['estimate']:.3g} " in page.inner_text(".claim")


def test_the_timeline_has_the_freeze_the_opening_and_the_amendment(amended_app, browser):
    lab, client = amended_app
    with visit_page(browser, build_url(client, "/studies/toy/timeline")) as page:
        (first,) = lab.sql("SELECT registered_at, frozen_at, opened_at FROM studies WHERE version = 1")
        times = page.locator('[data-version="1"] time').evaluate_all("all => all.map(time => time.dateTime)")
        assert times == list(first.values())
        assert "a better word" in page.inner_text('[data-version="2"]')
        assert '"wide"' in page.inner_text('[data-policy="best"]')


def test_versions_stand_side_by_side_with_a_diff(amended_app, browser):
    with visit_page(browser, build_url(amended_app[1], "/studies/toy/compare")) as page:
        page.get_by_role("link", name="Compare version 1 with version 2").click()
        assert page.locator(".sides thead th").all_inner_texts() == ["toy@1", "toy@2"]
        assert "a fraction" in page.inner_text(".removed") and "a share" in page.inner_text(".added")


def test_the_budget_is_that_of_sql(amended_app, browser):
    lab, client = amended_app
    (row,) = lab.sql("SELECT reserved, cap, metered FROM spend WHERE budget = 'cloud'")
    with visit_page(browser, build_url(client, "/budget")) as page:
        budget_card = page.locator('[data-budget="cloud"]')
        assert budget_card.locator("meter").evaluate("meter => [meter.value, meter.max]") == [
            row["reserved"],
            row["cap"],
        ]
        assert (
            matches_rounded(budget_card.locator(".estimate").inner_text()[1:], row["reserved"])
            and "$1.50" in budget_card.inner_text()
        )


def test_the_audit_has_the_ledgers_head_and_finds_damage(lab, inline_jobs, browser):
    lab.ok("run", toy.write_one_stage(lab, "job.save('a', {'x': [1]})"))
    with serve_app(lab) as client, visit_page(browser, build_url(client, "/studies/one/audit")) as page:
        assert page.inner_text("#head") == lab.column("SELECT sha256 FROM events ORDER BY event_id")[-1]
        assert page.inner_text("h2") == "Audit: clean"
        (sha256,) = lab.column("SELECT sha256 FROM artifacts")
        next(lab.store.rglob(f"*{sha256[-20:]}*")).unlink()
        page.reload()
        assert page.inner_text("h2") == "Audit: 1 problem" and sha256[:12] in page.inner_text(
            ".notice.damaged"
        )


def test_the_sql_box_works_by_keyboard_and_keeps_the_query_in_the_address(app, browser, sqlite_sweep):
    query = "SELECT job_id, value, step FROM metrics WHERE name = 'val/loss' ORDER BY value LIMIT 3"
    with visit_page(browser, build_url(app, "/sql")) as page:
        assert "attempt_metrics" in page.inner_text(".views") and "study_job" not in page.inner_text(".views")
        page.get_by_label("One SELECT").fill(query)
        page.keyboard.press("Control+Enter")
        page.wait_for_selector("#found")
        page.reload()
        assert read_cells(page.locator("#found")) == [
            list(map(str, row.values())) for row in sqlite_sweep.sql(query)
        ]
        assert page.get_by_label("One SELECT").input_value() == query


def test_an_empty_registry_says_how_to_start_and_the_theme_is_remembered(lab, browser):
    with serve_app(lab) as client, visit_page(browser, build_url(client, "/")) as page:
        assert "sealbook new" in page.inner_text(".empty")
        background_script = "getComputedStyle(document.body).backgroundColor"
        light_background = page.evaluate(background_script)
        page.get_by_label("Switch between light and dark").press("Enter")
        page.goto(build_url(client, "/budget"))
        assert page.evaluate(
            background_script
        ) != light_background and "Nothing has been reserved" in page.inner_text(".empty")
