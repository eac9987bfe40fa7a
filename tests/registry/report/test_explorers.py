"""The script functions that explorers use, the Back button, and light and dark."""

import re
from importlib.resources import files

import pytest

from registry import Chart, Explorer, Series
from registry.report import palette
from tests.browser import (
    browser,
    locate_card,
    measure_contrasts,
    navigate_away_and_back,
    read_cells,
    read_tooltips,
    visit_page,
    wait_until_idle,
)
from tests.registry.report.conftest import write_report_page, write_section_page

__all__ = ["browser"]

# An explorer as the manual of 0.1.0 described it, with the idioms of that release. Do not update it.
RELEASE_1 = Explorer(
    "Layers",
    """
    <div class="controls">
      <label>Recipe <select name="arm"></select></label>
      <label>Seed <select name="seed"></select></label>
      <label>Scale <input type="range" name="scale" min="1" max="9" value="1"></label>
      <label>Note <textarea name="note"></textarea></label>
    </div>
    <fieldset id="kept"></fieldset>
    <p class="note" id="shown"></p>
    <h4 id="chart-title"></h4><figure id="chart"></figure>
    <div class="scroll"><table id="rows"></table></div>
    """,
    """
    "use strict";
    sealbook.explorer((root, data, charts) => {
      const { element, number } = sealbook;
      const find = (selector) => root.querySelector(selector);
      const control = (name) => find(`[name=${name}]`);
      const boxes = [0, 1].map((bit) => element("input", { type: "checkbox", ...(bit && { checked: "" }) }));
      find("#kept").append(...boxes.map((box, bit) => element("label", {}, box, ` branch ${bit}`)));

      function show() {
        const own = data.states.filter(({ arm }) => arm === control("arm").value);
        sealbook.options(control("seed"), own.map(({ seed }) => [seed, `${seed}`]));
        const state = own.find(({ seed }) => `${seed}` === control("seed").value);
        const mask = boxes.reduce((bits, box, bit) => bits | (box.checked << bit), 0);
        const value = state.accuracy * control("scale").value;
        find("#shown").textContent = [state.arm, state.seed, mask, number(value), control("note").value];
        const rows = own.map((each) => [`${each.seed}`, number(each.accuracy, 2), number(each.macs)]);
        sealbook.table(find("#rows"), ["seed", "accuracy", "MACs"], rows);
        const here = { label: "here", x: [mask], y: [value], ring: true };
        find("#chart-title").textContent = charts[0].title;
        sealbook.chart(find("#chart"), { ...charts[0], series: [...charts[0].series, here] });
      }
      sealbook.options(control("arm"), ["plain", "residual"].map((arm) => [arm, arm]));
      root.addEventListener("input", show);
      show();
    });
    """,
    {
        "states": [
            {"arm": "plain", "seed": 1, "accuracy": 0.123456, "macs": 1234567.0},
            {"arm": "residual", "seed": 1, "accuracy": 0.5, "macs": 0.00001234},
            {"arm": "residual", "seed": 2, "accuracy": 0.75, "macs": None},
        ]
    },
    "#shown { color: #222; } #kept label { border: 1px solid var(--line); background: var(--tint); }",
    [
        Chart(
            "Cost", "mask", "accuracy", [Series("masks", [0, 3], [0.1, 0.9], low=[0.05, 0.8], high=[0.2, 1])]
        )
    ],
)
VIEWS = [Chart("Views", "x", "y", [Series("a", [1], [y])], view=f"view {y}") for y in (1, 2)]


def set_controls(page):
    page.select_option("[name=arm]", "residual")
    page.select_option("[name=seed]", "2")
    page.get_by_label("branch 0").check()
    page.fill("[name=scale]", "2")
    page.fill("[name=note]", "mine")


def get_background_color(locator):
    return locator.evaluate("node => getComputedStyle(node).backgroundColor")


def test_an_explorer_written_for_release_1_works_unchanged(browser, tmp_path):
    with visit_page(browser, write_section_page(tmp_path, RELEASE_1)) as page:
        assert page.inner_text("#shown") == "plain,1,2,0.1235,"
        assert read_cells(page.locator("#rows")) == [["1", "0.12", "1,234,567"]]
        set_controls(page)
        assert page.inner_text("#shown") == "residual,2,3,1.5,mine"
        assert read_cells(page.locator("#rows")) == [["1", "0.50", "1.234e-5"], ["2", "0.75", "undefined"]]
        assert read_tooltips(page.locator("#chart"), "here") == [("here", ["3", "1.5"])]
        assert read_tooltips(page.locator("#chart"), "masks")[0] == ("masks", ["0", "0.1", "0.05", "0.2"])


def test_after_back_an_explorers_controls_and_a_menu_of_views_agree_with_the_numbers(browser, tmp_path):
    with visit_page(browser, write_section_page(tmp_path, RELEASE_1, *VIEWS)) as page:
        set_controls(page)
        menu = page.get_by_label("View of Views")
        menu.select_option(label="view 2")
        navigate_away_and_back(page)
        arm, seed, scale, note = (page.input_value(f"[name={n}]") for n in ("arm", "seed", "scale", "note"))
        mask = sum(page.get_by_label(f"branch {bit}").is_checked() << bit for bit in (0, 1))
        assert page.inner_text("#shown") == f"{arm},{seed},{mask},0.1235,{note}"
        assert (scale, menu.input_value()) == ("1", "0")
        assert read_tooltips(locate_card(page, "Views"), "a") == [("a", ["1", "1"])]


def test_after_back_the_search_box_agrees_with_its_rows(populated_registry, browser, tmp_path):
    populated_registry.ok("report", "toy", "-o", tmp_path / "toy.html")
    with visit_page(browser, tmp_path / "toy.html") as page:
        all_rows = read_cells(page.locator("#results"))
        page.get_by_label("Words in the name").press_sequentially("gain")
        navigate_away_and_back(page)
        assert (
            page.get_by_label("Words in the name").input_value(),
            read_cells(page.locator("#results")),
        ) == (
            "",
            all_rows,
        )


def test_charts_that_arrive_later_are_mounted_once(browser, tmp_path):
    with visit_page(browser, write_section_page(tmp_path, *VIEWS)) as page:
        page.evaluate("""() => {
            const data = document.querySelector("[data-charts] > script").cloneNode(true);
            document.body.append(sealbook.element("div", { id: "later", "data-charts": "" }, data));
            sealbook.mount(document.querySelector("#later"));
            sealbook.mount(document.body);
        }""")
        assert page.locator("figure").count() == 2
        assert read_tooltips(page.locator("#later"), "a") == [("a", ["1", "1"])]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_is_legible_in_either_theme(toy_lab, browser, scheme):
    toy_lab.ok("run", "toy.toml", "--open")
    toy_lab.ok("run", "toy", "--set", "train.epochs=4", "--amend", "trained longer", "--open")
    with visit_page(browser, write_report_page(toy_lab, "toy"), scheme=scheme) as page:
        wait_until_idle(page)
        assert (get_background_color(page.locator(".explorer").last) == "rgb(255, 255, 255)") == (
            scheme == "light"
        )
        contrast_ratios = measure_contrasts(page)
        assert len(contrast_ratios) > 100
        assert [text for text, ratio in contrast_ratios if ratio < 4.5] == []


def test_an_explorer_stays_light_unless_it_asks_to_follow_the_theme_and_printing_is_light(browser, tmp_path):
    themed_explorer = Explorer("Willing", "<p>Words</p>", "", style=".mine { color-scheme: inherit; }")
    with visit_page(browser, write_section_page(tmp_path, RELEASE_1, themed_explorer), scheme="dark") as page:
        assert get_background_color(locate_card(page, "Layers")) == "rgb(255, 255, 255)"
        assert get_background_color(locate_card(page, "Willing")) == "rgb(23, 28, 36)"
        assert [text for text, ratio in measure_contrasts(page) if ratio < 4.5] == []
        page.emulate_media(media="print")
        assert get_background_color(locate_card(page, "Willing")) == "rgb(255, 255, 255)"


def test_the_light_colours_of_charts_are_those_of_the_figures():
    theme = files("registry.report.assets").joinpath("theme.css").read_text()
    assert re.findall(r"--(?:faint|series-\d): light-dark\((#\w+)", theme) == [
        palette.FAINT_COLOUR,
        *palette.COLOURS,
    ]
