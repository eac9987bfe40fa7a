"""The layerdrop explorer, against SQL."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import registry
from analyses.pages.layerdrop_results import build_learning_rate_tables
from tests.analyses.pages.page_helpers import (
    decode_digit_image,
    list_overflowing_tables,
    write_imported_page,
    write_sealed_page,
    write_study_page,
)
from tests.browser import (
    NARROW_WIDTH,
    all_match_rounded,
    browser,
    has_horizontal_overflow,
    locate_card,
    matches_rounded,
    read_cells,
    read_tooltips,
    visit_page,
)
from tests.runners.layerdrop.test_study import get_finished_study

__all__ = ["browser"]

STATE = "arm = 'sd_decreasing' AND endpoint = 'final' AND split = 'test'"
H2, H3, H5 = "H2: resilience by digit", "H3: direction beyond size", "H5: the router against its comparators"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return get_finished_study(tmp_path_factory)


@pytest.fixture(scope="module")
def page_path(study, tmp_path_factory):
    return write_study_page(study, "toy", tmp_path_factory.mktemp("page"))


@pytest.fixture
def page(browser, page_path):
    with visit_page(browser, page_path) as report_page:
        report_page.select_option("[name=arm]", "sd_decreasing")
        report_page.select_option("[name=endpoint]", "final")
        yield report_page


def get_displayed_scores(page, *names):
    return [page.inner_text(f"[data-score={name}]") for name in names]


def toggle_layers(page, *layers, selector="#kept"):
    for layer in layers:
        page.locator(selector).get_by_label(layer).press("Space")


def get_policy_table(page):
    return {name: numbers for name, *numbers in read_cells(page.locator("#policies"))}


def query_result(study, name, **labels):
    expected_labels = {"arm": "sd_decreasing", "endpoint": "final"} | labels
    rows = study.sql("SELECT * FROM results WHERE name = :name", name=name)
    (row,) = (row for row in rows if json.loads(row["labels"]) == expected_labels)
    return row


@pytest.mark.parametrize(
    ("seed", "off", "bits"), [("mean", ["branch 1", "branch 3"], "101011"), ("2", ["stem"], "011111")]
)
def test_switching_layers_gives_the_rows_of_that_mask(study, page, seed, off, bits):
    page.select_option("[name=seed]", seed)
    toggle_layers(page, *off)
    where = f"{STATE} AND bits = '{bits}' AND '{seed}' IN ('mean', CAST(seed AS text))"
    means = "100 * avg(accuracy), avg(ce), avg(harmed), avg(repaired)"
    (row,) = study.sql(f"SELECT {means}, 100 * avg(coverage), avg(macs) FROM mask_outcomes WHERE {where}")
    assert all_match_rounded(
        get_displayed_scores(page, "accuracy", "ce", "harmed", "repaired", "coverage", "macs"), row.values()
    )
    classes = study.sql(
        f"SELECT label, max(n), {means} FROM class_outcomes WHERE {where} GROUP BY 1 ORDER BY 1"
    )
    for displayed, expected in zip(read_cells(page.locator("#classes")), classes, strict=True):
        assert all_match_rounded(displayed, expected.values())


def test_the_digits_come_from_the_split_with_the_stored_predictions(study, page):
    page.select_option("[name=seed]", "3")
    toggle_layers(page, "stem", "branch 2")
    (row,) = study.sql(f"SELECT * FROM mask_outcomes WHERE {STATE} AND seed = 3 AND bits = '010111'")
    with registry.connect(study.db) as reader:
        predictions = reader.arrays(row["arrays_sha256"])["predictions"][row["mask"]]
        split = reader.arrays(study.column("SELECT sha256 FROM splits WHERE split = 'test'")[0])
    displayed = page.locator(".digits li").evaluate_all(
        "all => all.map(li => [+li.dataset.index, +li.textContent, li.firstChild.src])"
    )
    assert len(displayed) == 40
    for index, answer, src in displayed:
        assert answer == predictions[index]
        assert np.array_equal(decode_digit_image(src), split["image"][index])


def test_without_the_head_accuracy_reads_undefined(page):
    toggle_layers(page, "head")
    assert get_displayed_scores(page, "coverage", "accuracy", "ce", "macs") == [
        "0.00%",
        "undefined",
        "undefined",
        "0",
    ]
    assert {row[2] for row in read_cells(page.locator("#classes"))} == {"undefined"}


@pytest.mark.parametrize(("eligible", "extra_layers"), [("branches", []), ("all", ["stem", "head"])])
def test_random_dropping_gives_the_studys_exact_expectation(study, page, eligible, extra_layers):
    page.select_option("[name=mode]", "random")
    toggle_layers(page, *extra_layers, selector="#eligible")
    page.fill("[name=probability]", "0.49")
    page.press("[name=probability]", "ArrowRight")
    names = {"coverage": 100, "accuracy": 100, "ce": 1, "macs": 1}
    expected = [
        factor * query_result(study, f"random_drop_{name}", eligible=eligible, probability=0.5)["estimate"]
        for name, factor in names.items()
    ]
    assert all_match_rounded(get_displayed_scores(page, *names), expected)
    ((_, point),) = read_tooltips(page.locator("#layer-chart"), "p = 0.50")
    assert all_match_rounded(point, [0.5, expected[1]])
    assert matches_rounded(get_policy_table(page)["random, p = 0.50"][0], expected[1])
    page.press("[name=probability]", "End")
    assert (get_displayed_scores(page, "accuracy") == ["undefined"]) == ("head" in extra_layers)


def test_a_draw_drops_the_eligible_layers_whose_uniform_is_below_p(study, page):
    page.select_option("[name=mode]", "random")
    page.evaluate("() => { const draws = [0.1, 0.9, 0.2, 0.3]; Math.random = () => draws.shift(); }")
    page.press("[name=draw]", "Enter")
    drawn, _, accuracy = page.inner_text("#drawn").partition(": accuracy ")
    assert drawn == "Drew 101011"
    query = f"SELECT 100 * avg(accuracy) FROM mask_outcomes WHERE {STATE} AND bits = '101011'"
    (expected,) = study.column(query)
    assert matches_rounded(accuracy, expected)
    assert all_match_rounded(
        read_tooltips(page.locator("#layer-chart"), "drawn mask 101011")[0][1], [0.25, expected]
    )
    assert matches_rounded(get_policy_table(page)["drawn mask 101011"][0], expected)


@pytest.mark.parametrize(
    ("arm", "endpoint", "seed"),
    [("sd_decreasing", "final", "mean"), ("sd_decreasing", "final", "2"), ("residual", "selected", "3")],
)
def test_the_cost_chart_and_the_policies_table_follow_every_control(study, page, arm, endpoint, seed):
    for name, value in (("arm", arm), ("endpoint", endpoint), ("seed", seed)):
        page.select_option(f"[name={name}]", value)
    toggle_layers(page, "branch 2")
    where = f"arm = '{arm}' AND endpoint = '{endpoint}' AND '{seed}' IN ('mean', CAST(seed AS text))"
    means = "100 * avg(accuracy) AS y, avg(harmed) AS harmed, avg(repaired) AS repaired"
    masks = study.sql(
        f"SELECT bits, macs, {means} FROM mask_outcomes WHERE {where} AND split = 'test' "
        "AND scope = 'branches' GROUP BY 1, 2 ORDER BY bits"
    )
    masks = {row["bits"]: row | {"x": 100 * row["macs"] / masks[-1]["macs"]} for row in masks}
    figure = page.locator("#layer-chart")
    for (name, point), row in zip(
        sorted(read_tooltips(figure, "16 branch masks")), masks.values(), strict=True
    ):
        assert name.endswith(row["bits"])
        assert all_match_rounded(point, [row["x"], row["y"]])

    query = f"SELECT name, 100 * avg(cost) AS x, {means} FROM policy_outcomes WHERE {where} GROUP BY 1"
    expected = {row["name"]: row for row in study.sql(query)} | {"mask 110111": masks["1011"]}
    table = get_policy_table(page)
    assert list(table)[:2] == ["router", "static"]
    assert table.keys() == expected.keys() > {"router_certified", "shuffled", "full"}
    for name, row in expected.items():
        gain = row["y"] - expected["static"]["y"]
        assert all_match_rounded(table[name], [row["y"], gain, row["x"], row["harmed"], row["repaired"]])
        assert name == "full" or all_match_rounded(read_tooltips(figure, name)[0][1], [row["x"], row["y"]])
    view = f"{arm}, {endpoint}, {'mean of 3 seeds' if seed == 'mean' else f'seed {seed}'}"
    assert page.inner_text("#policies-title").endswith(view)
    assert figure.get_by_role("img", name=view).count() == 1


def test_the_latency_is_the_measured_one(study, page):
    router = query_result(study, "latency_seconds", endpoint="selected", policy="router")
    displayed = dict(read_tooltips(locate_card(page, "Measured latency"), "sd_decreasing"))[
        "sd_decreasing, router"
    ]
    assert all_match_rounded(displayed, [1000 * router[column] for column in ("estimate", "low", "high")])


def test_the_charts_show_the_recorded_results(study, page):
    cases = [
        (
            "Measured latency of one image",
            "sd_decreasing",
            "router",
            1e6,
            "single_image_seconds",
            {"policy": "router"},
        ),
        (H3, "sd_decreasing", "direction beyond size", 1, "direction_beyond_size", {"on": "signed"}),
        (H5, "sd_decreasing", "the mean of all shuffles", 100, "router_minus_expected", {}),
        (H2, "raw", "digit 4", 100, "resilience_by_digit", {"digit": 4, "quantity": "raw"}),
    ]
    locate_card(page, H2).locator("select").select_option(label="sd_decreasing, selected")
    for title, series, row, factor, name, labels in cases:
        result_row = query_result(study, name, endpoint="selected", **labels)
        (numbers,) = (
            tip_numbers
            for tip, tip_numbers in read_tooltips(locate_card(page, title), series)
            if tip.split(", ")[1] == row
        )
        assert all_match_rounded(
            numbers, [factor * result_row[column] for column in ("estimate", "low", "high")]
        )
    assert len(read_cells(locate_card(page, "Counterexamples"))) == 7


def choose_state(page):
    for name, value in (("arm", "sd_decreasing"), ("endpoint", "final"), ("seed", "3")):
        page.select_option(f"[name=state-{name}]", value)


def test_the_gallery_has_the_first_two_correct_images_of_each_digit_and_kind(study, page):
    choose_state(page)
    (row,) = study.sql(f"SELECT * FROM mask_outcomes WHERE {STATE} AND seed = 3 AND bits = '1111'")
    with registry.connect(study.db) as reader:
        predictions = reader.arrays(row["arrays_sha256"])["predictions"]
        split = reader.arrays(study.column("SELECT sha256 FROM splits WHERE split = 'test'")[0])
    is_correct = predictions == split["label"]
    survived = is_correct[[3, 5, 6, 9, 10, 12]].sum(axis=0)
    kinds = [is_correct[15] & np.isin(survived, counts) for counts in ([6], range(1, 6), [0])]
    displayed = page.locator("#survivors tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].slice(1).map(cell => [...cell.querySelectorAll('figure')]"
        ".map(figure => [+figure.dataset.index, figure.textContent, figure.firstChild.src])))"
    )
    for digit, by_kind in zip(range(10), displayed, strict=True):
        for images, kind in zip(by_kind, kinds, strict=True):
            assert [image[0] for image in images] == np.flatnonzero(kind & (split["label"] == digit))[
                :2
            ].tolist()
            for index, caption, src in images:
                assert caption == f"{survived[index]}/6"
                assert np.array_equal(decode_digit_image(src), split["image"][index])
    names = ("robust", "in between", "fragile")
    counted = [f"{name} ({kind.sum()})" for name, kind in zip(names, kinds, strict=True)]
    assert page.locator("#survivors th").all_text_contents()[1:] == counted


def test_the_bins_and_the_coverage_are_the_chosen_states(study, page):
    def get_seed_value(name, **labels):
        return json.loads(query_result(study, name, **labels)["by_seed"])["3"]

    choose_state(page)
    rows = read_cells(page.locator("#bins"))
    assert [row[0] for row in rows] == [
        f"{side} {get_seed_value('margin_bin_upper_edge', bin=0):.2f}" for side in ("below", "from")
    ]
    for index, (_, weight, *digits) in enumerate(rows):
        expected = get_seed_value("margin_bin_weight", bin=index)
        assert weight == (f"{expected:.1%}" if expected else "left out")
        for digit, text in zip((1, 4, 9), digits, strict=True):
            raw, images = (
                get_seed_value("resilience_by_bin", bin=index, digit=digit, quantity=q)
                for q in ("raw", "images")
            )
            assert (
                all_match_rounded(text.rstrip(")").split(" ("), [100 * raw, images])
                if images
                else text == "none"
            )
    total = sum(get_seed_value("resilience_by_digit", digit=digit, quantity="images") for digit in (1, 4, 9))
    coverage = get_seed_value("resilience_coverage")
    assert f"{coverage:.1%} ({coverage * total:.0f} of {total:.0f})" in page.inner_text("#coverage")


def test_the_table_of_rates_has_a_column_for_each_rate_and_names_a_divergence():
    recorded = {
        "tuned_rate": [{"arm": "plain", "estimate": 0.03}],
        "tuning_ce": [
            {"arm": "plain", "rate": rate, "estimate": ce} for rate, ce in ((0.1, None), (0.03, 0.08))
        ],
    }
    (table,) = build_learning_rate_tables(SimpleNamespace(query_results=recorded.get))
    assert [[*row.items()] for row in table.rows] == [
        [("recipe", "plain"), ("chosen rate", "0.03"), ("CE at 0.03", 0.08), ("CE at 0.1", "diverged")]
    ]


def test_the_page_needs_no_torch_and_comes_out_the_same(study, page_path, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from registry.cli.app import main; main()"
    command = [sys.executable, "-c", code, "report", "toy"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | study.env, check=True)
    assert (tmp_path / "toy.html").read_bytes() == page_path.read_bytes()


def test_a_narrow_screen_does_not_scroll_sideways(browser, page_path):
    with visit_page(browser, page_path, NARROW_WIDTH) as page:
        for mode in ("mask", "random"):
            page.select_option("[name=mode]", mode)
            assert not has_horizontal_overflow(page)
        page.set_viewport_size({"width": 390, "height": 900})
        assert not list_overflowing_tables(page)


def test_before_the_opening_there_is_only_validation(study, browser, tmp_path):
    sealed = write_sealed_page(study, "toy", tmp_path)
    with visit_page(browser, sealed) as page:
        assert page.locator("#bins th").all_text_contents() == ["margin", "weight"]
        assert page.is_hidden("#survivors")
    html = sealed.read_text()
    assert "validation accuracy, %" in html
    assert not [
        held_out_text
        for held_out_text in ("test accuracy", '"data:image/png', "policy_accuracy", "latency_seconds")
        if held_out_text in html
    ]


def test_an_imported_registry_without_its_data_keeps_the_switches(study, browser, tmp_path):
    with visit_page(browser, write_imported_page(study, "toy", tmp_path)) as page:
        assert "left out of the archive" in page.inner_text("#examples-note")
        assert get_displayed_scores(page, "coverage") == ["100.00%"]
        assert page.inner_text("#survivors figure").startswith("#")
