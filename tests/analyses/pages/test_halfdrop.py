"""The halfdrop explorer, against SQL and the stored arrays."""

import json
import math
import re
from collections import defaultdict
from itertools import combinations, pairwise, product

import numpy as np
import pytest
from scipy import stats

import registry
from analyses.pages.halfdrop import section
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
from tests.registry.inline import run_jobs_inline
from tests.runners.halfdrop.test_study import (
    SHORT_SETTINGS,
    build_set_options,
    get_finished_study,
    read_run_logits,
)
from tests.shared import copy_lab

__all__ = ["browser"]

SEEDS = (201, 202)
FINAL = "split = 'test' AND endpoint = 'final'"
PATH_3142 = [0, 4, 5, 13, 15]
STEPS = [(a, b) for a, b in combinations(range(16), 2) if (a ^ b).bit_count() == 1]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return get_finished_study(tmp_path_factory)


@pytest.fixture(scope="module")
def page_path(study, tmp_path_factory):
    return write_study_page(study, "halfdrop-digits", tmp_path_factory.mktemp("page"))


@pytest.fixture
def page(browser, page_path):
    with visit_page(browser, page_path) as report_page:
        report_page.select_option("[name=endpoint]", "final")
        yield report_page


def select_options(page, **controls):
    for name, value in controls.items():
        page.select_option(f"[name={name}]", value)


def query_subset_means(study, column):
    rows = study.sql(f"SELECT arm, avg({column}) AS mean FROM mask_outcomes WHERE {FINAL} GROUP BY 1")
    return {int(row["arm"].removeprefix("subset")): row["mean"] for row in rows}


def load_test_outputs(study, subset, seed=202):
    """Return the test labels, whether each prediction is correct, and the predicted probabilities."""
    (outcome,) = study.column(f"SELECT arrays_sha256 FROM mask_outcomes WHERE {FINAL} LIMIT 1")
    (saved,) = study.column(f"SELECT sha256 FROM artifacts WHERE name = 'subset{subset}_{seed}_final'")
    with registry.connect(study.db) as reader:
        labels, details = reader.arrays(outcome)["labels"], reader.arrays(saved)
    return labels, details["predictions"] == labels, details["probabilities"]


def select_first_per_class(labels, is_candidate, count):
    return {
        i for label in range(10) for i in np.flatnonzero(is_candidate & (labels == label))[:count].tolist()
    }


def compute_flips(study, subset, reference, seed):
    """Return the labels, and flags for the images that `subset` harms and repairs against `reference`."""
    (labels, before, _), (_, after, _) = (
        load_test_outputs(study, reference, seed),
        load_test_outputs(study, subset, seed),
    )
    return labels, {"harmed": before & ~after, "repaired": ~before & after}


def build_expected_gallery(labels, flags, is_available=True):
    picked = dict.fromkeys(select_first_per_class(labels, flags & is_available, 2), "picked by outcome")
    return picked | {
        index: "fixed panel" for index in select_first_per_class(labels, True, 10) if flags[index]
    }


def compute_mean_and_interval(values):
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return [np.mean(values), np.mean(values) - half_width, np.mean(values) + half_width]


def match_with_tolerance(texts, values):
    """Return whether `texts` display `values`, allowing a residue such as 1e-15 where terms cancel."""
    return all(
        matches_rounded(text, v) or abs(float(text) - v) < 1e-9 for text, v in zip(texts, values, strict=True)
    )


def get_gallery_badges(page):
    return dict(
        page.locator(".viewer li").evaluate_all(
            "all => all.map(li => [+li.dataset.index, li.querySelector('.badge').textContent])"
        )
    )


def test_the_plot_holds_each_subset_the_means_and_any_order(study, page):
    figure, accuracy = page.locator("#count-chart"), query_subset_means(study, "100 * accuracy")
    subsets = dict(read_tooltips(figure, "each subset"))
    for subset in range(16):
        x, y = subsets[f"each subset, subset{subset}"]
        assert (round(float(x)), matches_rounded(y, accuracy[subset])) == (subset.bit_count(), True)
    query = """SELECT CAST(labels ->> 'count' AS integer), 100 * estimate, 100 * low, 100 * high FROM results
        WHERE name = 'count_accuracy' AND labels ->> 'endpoint' = 'final' ORDER BY 1"""
    for (_, displayed), row in zip(
        read_tooltips(figure, "mean, 95% interval"), study.sql(query), strict=True
    ):
        assert all_match_rounded(displayed, row.values())

    (spec,) = study.column("SELECT spec FROM policies WHERE name = 'order'")
    frozen = "".join(map(str, json.loads(spec)["order"]))
    orders = page.locator("[name=order] option").all_text_contents()
    assert len(set(orders)) == 24
    assert [order for order in orders if "frozen" in order] == [" → ".join(frozen) + " (frozen)"]

    order, path = ("3142", PATH_3142) if frozen != "3142" else ("1234", [0, 1, 3, 7, 15])
    select_options(page, order=order, measure="ce")
    ce = query_subset_means(study, "ce")
    assert all_match_rounded(
        [y for _, (_, y) in read_tooltips(figure, f"order {order}")], [ce[subset] for subset in path]
    )
    assert len(read_tooltips(figure, f"frozen order {frozen}")) == 5


def test_the_class_table_is_the_chosen_steps(study, page):
    select_options(page, order="3142")
    page.press("[name=step]", "ArrowDown")
    expected = study.sql(
        "SELECT label, 100 * avg(accuracy), avg(100.0 * harmed / n), avg(100.0 * repaired / n), "
        f"avg(100.0 * (repaired - harmed) / n) FROM class_outcomes WHERE {FINAL} AND arm = 'subset13' "
        "GROUP BY 1 ORDER BY 1"
    )
    for displayed, row in zip(read_cells(page.locator("#classes")), expected, strict=True):
        assert all_match_rounded(displayed[:5], row.values())


@pytest.mark.parametrize(("against", "reference"), [("baseline", 0), ("previous", 5)])
def test_the_numbers_chart_classes_and_digits_show_one_comparison(study, page, against, reference):
    select_options(page, order="3142", step="3", measure="accuracy_change_pp", against=against, seed="202")
    name = f"subset13 against subset{reference}"
    assert all(name in page.inner_text(part) for part in ("#shown", "#classes-title", "#gallery-title"))
    labels = load_test_outputs(study, 0)[0]
    before, after = (
        np.array([load_test_outputs(study, s, seed)[1] for seed in SEEDS]) for s in (reference, 13)
    )
    rates = 100 * np.array([after, before & ~after, ~before & after])  # [3, seed, image]
    change = rates[2] - rates[1]

    tiles = [page.inner_text(f"[data-score={score}]") for score in ("accuracy", "harm_rate", "repair_rate")]
    assert all_match_rounded(tiles, rates.mean(axis=(1, 2)))
    assert matches_rounded(page.inner_text("[data-score=accuracy_change_pp]"), change.mean())
    ((_, highlighted),) = read_tooltips(page.locator("#count-chart"), name)
    assert match_with_tolerance(highlighted, [3, change.mean()])
    for label, (*displayed, ends) in zip(range(10), read_cells(page.locator("#classes")), strict=True):
        is_in_class = labels == label
        expected = [
            label,
            *rates[:, :, is_in_class].mean(axis=(1, 2)),
            *compute_mean_and_interval(change[:, is_in_class].mean(axis=1)),
        ]
        assert all_match_rounded([*displayed, *ends.strip("[]").split(", ")], expected)

    expected_changed = {}
    for category, flags in compute_flips(study, 13, reference, 202)[1].items():
        select_options(page, category=category)
        expected = build_expected_gallery(labels, flags)
        assert get_gallery_badges(page) == expected
        assert page.inner_text("[name=category] :checked").endswith(f"({len(expected)} of {flags.sum()})")
        expected_changed |= expected
    select_options(page, category="changed")
    assert get_gallery_badges(page) == expected_changed
    assert set(expected_changed.values()) == {"picked by outcome", "fixed panel"}
    index = max(expected_changed)
    for subset in (reference, 13):
        bars = page.locator(f'.viewer [data-index="{index}"] [data-subset="{subset}"] .probabilities')
        shares = [pair.partition(": ")[2] for pair in bars.get_attribute("aria-label").split(", ")]
        assert all_match_rounded(shares, 100 * load_test_outputs(study, subset)[2][index])

    select_options(page, measure="ce")
    ce = query_subset_means(study, "ce")
    highlighted = [y for _, (_, y) in read_tooltips(page.locator("#count-chart"), name)]
    assert all_match_rounded(highlighted, [ce[reference], ce[13]])


def test_the_chart_of_steps_holds_each_step_their_means_and_any_order(study, page):
    rows = study.sql(f"SELECT arm, seed, 100 * accuracy AS y FROM mask_outcomes WHERE {FINAL}")
    accuracy_by_run = {(row["arm"], row["seed"]): row["y"] for row in rows}
    accuracy = np.array(
        [[accuracy_by_run[f"subset{subset}", seed] for seed in SEEDS] for subset in range(16)]
    )
    steps = {(b, a): accuracy[b] - accuracy[a] for a, b in STEPS}
    select_options(page, measure="accuracy_change_pp", against="previous")
    figure = page.locator("#count-chart")
    displayed = dict(read_tooltips(figure, "each step"))
    assert len(displayed) == len(steps) == 32
    for (after, before), change in steps.items():
        x, y = displayed[f"each step, subset{after} against subset{before}"]
        assert (int(float(x)), match_with_tolerance([y], [change.mean()])) == (after.bit_count(), True)
    for count, (_, point) in zip((1, 2, 3, 4), read_tooltips(figure, "mean, 95% interval"), strict=True):
        step_changes = [change for (after, _), change in steps.items() if after.bit_count() == count]
        assert match_with_tolerance(point, [count, *compute_mean_and_interval(np.mean(step_changes, axis=0))])
    frozen = page.input_value("[name=order]")
    for order in (frozen, frozen[::-1]):
        select_options(page, order=order)
        path = np.cumsum([0, *(2 ** (int(branch) - 1) for branch in order)]).tolist()
        line = read_tooltips(figure, f"{'frozen ' * (order == frozen)}order {order}")
        assert match_with_tolerance(
            [y for _, (_, y) in line], [steps[b, a].mean() for a, b in pairwise(path)]
        )


def test_every_step_has_digits_if_any_seed_has_one_that_changed(study, page):
    is_correct = {(s, seed): load_test_outputs(study, s, seed)[1] for s in range(16) for seed in SEEDS}
    labels, sources = load_test_outputs(study, 0)[0], {}
    select_options(page, against="previous", category="repaired")
    for before, after in STEPS:
        order = sorted(range(4), key=lambda bit: -(before >> bit & 1) - (after >> bit & 1))
        select_options(page, order="".join(str(bit + 1) for bit in order), step=str(after.bit_count()))
        galleries = [
            build_expected_gallery(labels, ~is_correct[before, seed] & is_correct[after, seed])
            for seed in SEEDS
        ]
        assert get_gallery_badges(page) == next(filter(None, galleries), {})
        sources |= page.locator(".viewer li").evaluate_all(
            "all => Object.fromEntries(all.map(li => [li.dataset.index, li.querySelector('img').src]))"
        )
    with registry.connect(study.db) as reader:
        images = reader.arrays(study.column("SELECT sha256 FROM splits WHERE split = 'test'")[0])["image"]
    assert {int(index) for index in sources} - set(load_stored_indices(study).tolist())
    assert all(np.array_equal(decode_digit_image(src), images[int(index)]) for index, src in sources.items())


def test_the_gallery_skips_a_seed_with_no_changed_digit(study, browser, page_path, tmp_path):
    """Barely trained networks always differ, so the test edits the page's data to make two agree."""
    html = page_path.read_text()
    (data_json,) = re.findall(r'>(\{[^<]*"galleries"[^<]*)</script>', html)
    edited, empty_gallery = json.loads(data_json), {"shown": [], "total": 0}
    edited["data"]["galleries"]["final"][0]["changes"]["13 5"] = {
        "harmed": empty_gallery,
        "repaired": empty_gallery,
    }
    (tmp_path / "page.html").write_text(html.replace(data_json, json.dumps(edited)))
    labels, flags = compute_flips(study, 13, 5, 202)
    with visit_page(browser, tmp_path / "page.html") as page:
        select_options(page, endpoint="final", order="3142", step="3", against="previous")
        assert page.inner_text("#gallery-title").endswith("seed 202")
        assert get_gallery_badges(page) == build_expected_gallery(
            labels, flags["harmed"]
        ) | build_expected_gallery(labels, flags["repaired"])
        select_options(page, seed="201")
        assert not get_gallery_badges(page)
        assert page.inner_text("#picked").endswith("none is newly wrong or correct. Choose seed 202.")


def load_stored_indices(study):
    with registry.connect(study.db) as reader:
        return reader.arrays(study.column("SELECT sha256 FROM artifacts WHERE name = 'images'")[0])["index"]


def test_without_the_split_a_step_is_illustrated_from_the_stored_images(study, browser, tmp_path):
    labels, flags = compute_flips(study, 13, 5, 202)
    stored = np.isin(np.arange(len(labels)), load_stored_indices(study))
    with visit_page(browser, write_imported_page(study, "halfdrop-digits", tmp_path)) as page:
        select_options(page, endpoint="final", order="3142", step="3", against="previous", seed="202")
        assert "The split cannot be read" in page.inner_text("#picked")
        expected = build_expected_gallery(labels, flags["harmed"], stored) | build_expected_gallery(
            labels, flags["repaired"], stored
        )
        assert get_gallery_badges(page) == expected != {}


def test_a_narrow_screen_does_not_scroll_sideways(browser, page_path):
    with visit_page(browser, page_path, NARROW_WIDTH) as page:
        assert not has_horizontal_overflow(page)
        page.set_viewport_size({"width": 390, "height": 900})
        assert not list_overflowing_tables(page)


def test_before_the_opening_there_are_only_the_choices_and_the_time(study, tmp_path):
    html = write_sealed_page(study, "halfdrop-digits", tmp_path).read_text()
    assert "The 24 orders on validation" in html
    assert "Frozen temperatures" in html
    held_out = (
        "test accuracy",
        '"data:image/png',
        "count_accuracy",
        "harm_rate",
        "Reliability",
        "test cross-",
    )
    assert not [held_out_text for held_out_text in held_out if held_out_text in html]


def test_the_reliability_diagram_pools_the_seeds_in_each_bin(study, page):
    figure = locate_card(page, "Reliability diagram")
    for scaling, arm in product(("before", "after"), ("subset0", "subset15")):
        figure.locator("select").select_option(label=f"final, {scaling} scaling")
        bins = defaultdict(list)
        for seed in SEEDS:
            logits, labels, temperature = read_run_logits(study, "test", arm, seed, "final")
            confidence, answer = (logits / (temperature if scaling == "after" else 1)).softmax(1).max(1)
            for probability, is_correct in zip(confidence.tolist(), (answer == labels).tolist(), strict=True):
                bins[math.ceil(15 * probability)].append([100 * probability, 100 * is_correct])
        displayed = [(name, point) for name, point in read_tooltips(figure, arm) if "n = " in name]
        for (name, point), (_, bin_points) in zip(displayed, sorted(bins.items()), strict=True):
            assert name == f"{arm}, n = {len(bin_points)}"
            assert all_match_rounded(point, np.mean(bin_points, axis=0))


def test_the_statement_and_the_chart_give_the_recorded_gap(study, page):
    statement = page.locator("p", has_text="At final, subset15 minus subset0").inner_text()
    figures = re.findall(r"(\S+) \[(\S+), (\S+)\] (?:before|after)", statement)
    chart = locate_card(page, "Cross-entropy before and after scaling")
    names = {"before": "subset_ce_change", "after": "ce_change_scaled"}
    for (scaling, name), stated_numbers in zip(names.items(), figures, strict=True):
        (row,) = study.sql(
            f"SELECT estimate, low, high FROM results WHERE name = '{name}' "
            "AND labels ->> 'arm' = 'subset15' AND labels ->> 'endpoint' = 'final'"
        )
        assert all_match_rounded(stated_numbers, row.values())
        assert all_match_rounded(
            dict(read_tooltips(chart, f"{scaling} scaling"))[f"{scaling} scaling, subset15"], row.values()
        )


CUSTOM_VALIDATE = """
from runners.halfdrop.evaluation import validate

def without_logits(job):
    job.save = lambda name, arrays: None
    validate(job)

def with_one_run_far_too_sure(job):
    save, factors = job.save, {"logits_subset15_201_final": 1e4}
    job.save = lambda name, own: save(name, {"logits": own["logits"] * factors.get(name, 1)})
    validate(job)
"""
VARIANT = """
name = "variant"
extends = "halfdrop-digits"
without = ["time", "cost", "gallery"]

[[stage]]
name = "validate"
run = "own.py:{}"
"""


def run_variant(study, directory, validate):
    """Rerun one seed with the custom `validate` function. Return the harness, output and section."""
    lab = copy_lab(study, directory)
    lab.write("own.py", CUSTOM_VALIDATE)
    protocol = lab.write("variant.toml", VARIANT.format(validate))
    with run_jobs_inline():
        output = lab.ok("run", protocol, *build_set_options(SHORT_SETTINGS[0], "train.seed=[201]"), "--open")
    with registry.connect(lab.db) as reader:
        return lab, output, section(reader, "variant")


def test_a_temperature_at_a_bound_is_counted_marked_and_noted(study, tmp_path):
    lab, output, page_section = run_variant(study, tmp_path, "with_one_run_far_too_sure")
    note = "temperature at a bound: subset15, seed 201, T = 20"
    assert note in output
    paragraphs = [part for part in page_section.parts if isinstance(part, str)]
    warnings = [text for text in paragraphs if "at a bound" in text]
    assert len(warnings) == 2
    assert warnings[0].startswith("At `final`") and "1 stopped at a bound" in warnings[1]
    marked = [(c.view, s.x, s.y) for c in page_section.charts for s in c.series if s.label == "at a bound"]
    assert marked == [("final", [20], ["subset15"])]
    result_names = lab.column(
        f"SELECT name FROM results WHERE study = 'variant' AND note = '{note}' ORDER BY 1"
    )
    assert result_names == [
        "ce_change_scaled",
        "subset_brier",
        "subset_ce_scaled",
        "subset_ece",
        "subset_temperature",
    ]


def test_a_study_with_no_temperatures_keeps_its_other_results_and_its_section(study, tmp_path):
    lab, _, page_section = run_variant(study, tmp_path, "without_logits")
    names = lab.column("SELECT name FROM results WHERE study = 'variant'")
    assert "ce_change" in names and "ce_change_scaled" not in names
    titles = {chart.title for chart in page_section.charts}
    assert titles == {"Droppable branches", "The 24 orders on validation"}
