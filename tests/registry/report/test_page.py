"""The page that every study gets, in a browser."""

import math
import re
from xml.etree import ElementTree

import pytest
from PIL import Image

from tests.browser import (
    NARROW_WIDTH,
    all_match_rounded,
    browser,
    has_horizontal_overflow,
    locate_card,
    locate_chart,
    matches_rounded,
    read_cells,
    read_chart_data,
    read_tooltips,
    visit_page,
)
from tests.registry import toy
from tests.registry.report.conftest import write_report_page

__all__ = ["browser"]

MARKUP_TEXT = "</script><script>alert(1)</script> [bold] =1+1 $\\x$ {{7*7}} <img src=//x.invalid/a>"


def test_the_page_shows_what_sql_finds(populated_registry, browser, tmp_path):
    populated_registry.ok("report", "toy", "-o", tmp_path / "toy.html")
    (gain,) = populated_registry.sql("SELECT * FROM results WHERE name = 'gain'")
    (study,) = populated_registry.sql("SELECT * FROM studies")
    with visit_page(browser, tmp_path / "toy.html") as page:
        assert page.inner_text("h1") == "Does the wide arm win?"
        claim = page.locator("[data-name=gain]")
        assert matches_rounded(claim.locator(".estimate").inner_text(), gain["estimate"])
        assert claim.locator(".badge").all_inner_texts() == ["confirmatory", gain["verdict"]]
        *seeds, (_, plotted) = read_tooltips(claim, "")
        assert all_match_rounded(plotted, [gain["estimate"], gain["low"], gain["high"]])
        assert [name for name, _ in seeds] == ["seed 1", "seed 2"]

        times = [study[f"{moment}_at"] for moment in ("registered", "frozen", "opened")]
        assert page.locator("time").evaluate_all("all => all.map(t => t.dateTime)") == times
        assert page.inner_text("#audit h2") == "Audit: clean"
        assert (
            page.inner_text("#head")
            == populated_registry.column("SELECT sha256 FROM events ORDER BY event_id")[-1]
        )

        ((budget, attempts, _, reserved, metered, cap),) = read_cells(locate_card(page, "Cost"))
        assert (budget, metered, cap) == ("cloud", "$1.50", "$30.00")
        assert int(attempts) == populated_registry.column("SELECT count(*) FROM attempts")[0]
        assert matches_rounded(
            reserved.removeprefix("$"), populated_registry.column("SELECT reserved FROM spend")[0]
        )

        losses = populated_registry.column(
            "SELECT value FROM metrics WHERE arm = 'wide' AND name = 'loss' ORDER BY seed, step"
        )
        page.get_by_label("Filter").fill("arm=wide")
        assert [y for mark in read_chart_data(page, "loss")["marks"] for y in mark["y"]] == pytest.approx(
            losses
        )

        page.get_by_label("Words in the name").press_sequentially("ACCURACY wide")
        ((name, _, estimate, *_, standing),) = read_cells(page.locator("#results"))
        assert (name, standing) == ("accuracy", "prespecified")
        assert matches_rounded(
            estimate, populated_registry.column("SELECT estimate FROM results WHERE name = 'accuracy'")[0]
        )


def test_a_sealed_study_shows_nothing_held_out_though_its_twin_was_opened(toy_lab, browser):
    toy_lab.ok("run", "toy.toml", "--open")
    toy_lab.ok("run", "toy", "--as", "twin")
    with visit_page(browser, write_report_page(toy_lab, "twin")) as page:
        assert "Still sealed: test" in page.inner_text("#sealed")
        assert "Not computed yet" in page.inner_text("[data-name=gain]")
        assert [row[0] for row in read_cells(page.locator("#results"))] == ["validation_accuracy"]
        assert page.locator(".awaited strong").all_inner_texts() == ["Opened"]


def test_a_rehearsal_is_named_as_one(toy_lab):
    toy_lab.ok("run", "toy.toml", "--rehearse", "test=validation")
    html = write_report_page(toy_lab, "toy").read_text()
    assert "rehearsed on a stand-in split" in html
    assert re.findall(r'badge standing (\w+)"', html) == ["development"]


def test_an_amended_study_gives_its_reasons_and_its_earlier_version_keeps_its_page(toy_lab, browser):
    toy_lab.ok("run", "toy.toml", "--open")
    toy_lab.ok("run", "toy", "--set", "train.epochs=4", "--amend", "trained longer", "--open")
    (reasons,) = toy_lab.column("SELECT reasons FROM results WHERE study = 'toy' AND name = 'gain'")
    with visit_page(browser, write_report_page(toy_lab, "toy")) as page:
        assert page.inner_text("#primary .reasons") == f"Exploratory: {reasons}"
        moments = [f"{moment} v{n}" for n in (1, 2) for moment in ("Registered", "Frozen", "Opened")]
        assert page.locator(".timeline strong").all_inner_texts() == moments
        assert "amended: trained longer" in page.inner_text("[data-version='2'] .timeline")
    assert "badge standing confirmatory" in write_report_page(toy_lab, "toy@1").read_text()


def test_a_damaged_registry_gets_a_page_without_results(toy_lab):
    toy_lab.ok("run", "toy.toml", "--open")
    digest = toy_lab.column("SELECT sha256 FROM checkpoints")[0]
    next(toy_lab.store.rglob(f"*{digest[-20:]}*")).unlink()
    result = toy_lab.call("report", "toy")
    html = (toy_lab.directory / "toy.html").read_text()
    assert (result.code, "sealbook audit toy" in result.err) == (1, True)
    assert "Audit: 1 problem" in html
    assert 'class="estimate"' not in html


def test_users_text_stays_text_in_the_page_and_the_figures(lab, inline_jobs, browser):
    body = """
        words = job.params["arm"]
        for step in range(3):
            job.log({words: step}, step=step)
        job.result(words, {1: 1.0, 2: 2.0}, {words: words}, note=words)
        job.result(words, {1: 3.0}, {"bell": "\\a"})
        """
    table = f"[[table]]\ntitle = '{MARKUP_TEXT}'\nsql = 'SELECT arm FROM jobs'"
    name = toy.write_one_stage(lab, body, f"params = {{ arm = '{MARKUP_TEXT}' }}", more=table)
    lab.edit(name, 'name = "one"', f"name = 'one'\nquestion = '{MARKUP_TEXT}'\nprimary = ['{MARKUP_TEXT}']")
    assert MARKUP_TEXT in lab.ok("run", name)
    with visit_page(browser, write_report_page(lab, "one", "--figures", "figures"), NARROW_WIDTH) as page:
        assert page.text_content("h1") == page.text_content(".primary h3") == MARKUP_TEXT
        assert read_cells(locate_card(page, MARKUP_TEXT).filter(has=page.locator("table")).first) == [
            [MARKUP_TEXT]
        ]
        labels = [row[:2] for row in read_cells(page.locator("#results"))]
        assert labels == [[MARKUP_TEXT, f"{MARKUP_TEXT}={MARKUP_TEXT}"], [MARKUP_TEXT, "bell=\\x07"]]
        assert page.text_content("[data-metric] h3") == MARKUP_TEXT
        assert page.locator("img").count() == 0
        assert not has_horizontal_overflow(page)
    figures = [
        "".join(ElementTree.parse(file).getroot().itertext()) for file in lab.directory.glob("figures/*.svg")
    ]
    assert len(figures) == 2
    assert all("".join(MARKUP_TEXT.split()) in "".join(text.split()) for text in figures)


def test_results_of_one_grid_are_told_apart_by_their_parameters(lab, inline_jobs, browser):
    name = toy.write_one_stage(
        lab, "job.result('score', {1: job.params['width']})", "grid = { width = [8, 16] }"
    )
    lab.edit(name, 'name = "one"', 'name = "one"\nprimary = ["score"]')
    lab.ok("run", name)
    with visit_page(browser, write_report_page(lab, "one")) as page:
        plotted = dict(read_tooltips(page.locator("[data-name=score]"), ""))
        assert (plotted["width=8"], plotted["width=16"]) == (["8"], ["16"])


def test_non_finite_and_extreme_values_are_drawn_or_shown_as_undefined(lab, inline_jobs, browser):
    body = """
        for step, value in enumerate([1.0, float("nan"), 0.5, float("inf"), None]):
            job.log({"loss": value, "never": None, "flat": 0.0, "huge": 1e300 * step}, step=step)
        job.result("nothing", {1: None, 2: None})
        job.result("half", {1: None, 2: 4.0})
        """
    name = toy.write_one_stage(lab, body)
    lab.edit(name, 'name = "one"', 'name = "one"\nprimary = ["nothing", "half"]')
    lab.ok("run", name)
    with visit_page(browser, write_report_page(lab, "one", "--figures", "figures")) as page:
        assert page.locator(".estimate").all_inner_texts() == ["undefined", "4"]
        assert "n = 1 of 2" in page.inner_text("[data-name=half]")
        marks = {
            metric: sum(
                y is not None and math.isfinite(y)
                for mark in read_chart_data(page, metric)["marks"]
                for y in mark["y"]
            )
            for metric in ("loss", "never", "flat", "huge")
        }
        assert marks == {"loss": 2, "never": 0, "flat": 5, "huge": 5}


def test_a_chart_saves_from_the_page_by_keyboard(toy_lab, browser):
    toy_lab.ok("run", "toy.toml")
    with visit_page(browser, write_report_page(toy_lab, "toy")) as page:
        assert read_chart_data(page, "loss")["marks"]
        locate_chart(page, "loss").get_by_label("Log axis for loss").focus()
        for kind in ("svg", "png"):
            page.keyboard.press("Tab")
            with page.expect_download() as download:
                page.keyboard.press("Enter")
            assert download.value.suggested_filename == f"loss-by-step.{kind}"
            download.value.save_as(toy_lab.directory / f"saved.{kind}")
    svg = ElementTree.parse(toy_lab.directory / "saved.svg").getroot()
    assert {"arm=narrow", "arm=wide", "loss"} <= set(svg.itertext())
    with Image.open(toy_lab.directory / "saved.png") as image:
        assert image.width == 3 * int(svg.get("width"))
        assert (0xE8, 0x76, 0x2C) in {colour for _, colour in image.convert("RGB").getcolors(2**24)}


def test_bad_destinations_are_explained_and_nothing_is_overwritten(toy_lab):
    toy_lab.ok("run", "toy.toml")
    (toy_lab.directory / "folder.html").mkdir()
    for arguments, cause in [
        (["toy", "-o", toy_lab.db], "End its name in .html"),
        (["toy", "-o", "toy.toml/page.html"], "Cannot write"),
        (["toy", "-o", "folder.html"], "Cannot write"),
        (["toy", "--figures", "toy.toml"], "Cannot write"),
        (["toi"], 'Did you mean "toy"?'),
    ]:
        result = toy_lab.call("report", *arguments)
        assert (result.code, cause in result.err) == (2, True), result.text
    assert not list(toy_lab.directory.glob(".partial-*"))
    toy_lab.ok("audit")
