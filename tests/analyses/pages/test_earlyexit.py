"""The earlyexit section, against SQL."""

import json
import re

import numpy as np
import pytest

import registry
from analyses.pages.earlyexit_candidates import build_candidate_charts
from analyses.pages.study import StudyReader
from tests.analyses.pages.page_helpers import write_sealed_page, write_study_page
from tests.browser import (
    NARROW_WIDTH,
    all_match_rounded,
    browser,
    has_horizontal_overflow,
    locate_card,
    read_cells,
    read_tooltips,
    visit_page,
)
from tests.runners.earlyexit.samples import CANARY
from tests.runners.earlyexit.test_study import get_finished_study, get_result

__all__ = ["browser"]

OUTCOMES = "SELECT * FROM policy_outcomes WHERE stage = 'evaluate' AND arm = 'mlp'"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return get_finished_study(tmp_path_factory)


@pytest.fixture(scope="module")
def page_path(study, tmp_path_factory):
    return write_study_page(study, "tiny", tmp_path_factory.mktemp("page"))


@pytest.fixture
def page(browser, page_path):
    with visit_page(browser, page_path, NARROW_WIDTH) as report_page:
        yield report_page
        assert not has_horizontal_overflow(report_page)


def select_test_view(page, title):
    locate_card(page, title).get_by_role("combobox").select_option(label="mlp head, test")
    return locate_card(page, title)


def get_series_labels(figure):
    return figure.locator("g[data-series]").evaluate_all("all => all.map(g => g.dataset.series)")


def test_every_rule_is_plotted_at_its_errors_and_depth_skipped(study, page):
    figure, displayed = select_test_view(page, "Errors against depth skipped"), {}
    for label in get_series_labels(figure):
        displayed |= {rule.split()[0]: read_tooltips(figure, label)[0][1] for rule in label.split(" = ")}
    rows = study.sql(OUTCOMES)
    assert displayed.keys() == {row["name"] for row in rows}
    for row in rows:
        wrong = row["n"] * row["coverage"] * (1 - (row["accuracy"] or 0))
        assert all_match_rounded(displayed[row["name"]], [100 * (1 - row["cost"]), wrong])


def test_exits_by_depth_count_the_stored_depths(study, page):
    figure = select_test_view(page, "Exits by depth")
    with registry.connect(study.db) as reader:
        depths = {row["name"]: reader.arrays(row["arrays_sha256"])["depth"] for row in study.sql(OUTCOMES)}
    for depth in np.unique(list(depths.values())):
        label = f"after block {depth}"
        expected = {
            f"{label}, {name}": [str(np.sum(exit_depths == depth))] for name, exit_depths in depths.items()
        }
        assert dict(read_tooltips(figure, label)) == expected


def test_every_chart_opens_on_the_timed_head_with_the_timed_rule_first(study, page):
    timed = json.loads(*study.column("SELECT spec FROM policies WHERE name = 'timed'"))
    assert (timed["head"], timed["policy"]) == ("mlp", "certified_asymmetric")
    titles = ("Errors against depth skipped", "Exits by depth", "The candidates")
    errors, exits, candidates = (locate_card(page, title) for title in titles)
    initial_views = [
        figure.locator("option:checked").text_content() for figure in (errors, exits, candidates)
    ]
    assert initial_views == ["mlp head, test", "mlp head, test", "mlp head, asymmetric (timed), calibration"]
    assert get_series_labels(errors)[0].startswith("certified_asymmetric (timed)")
    assert read_tooltips(exits, get_series_labels(exits)[0])[0][0].endswith(", certified_asymmetric")


def iter_expected_candidates(study, head):
    """Yield each candidate's policy, plotted point and eligibility, from its calibration decisions."""
    query = "SELECT sha256 FROM artifacts WHERE stage = 'calibration_sweep' AND arm = :head"
    with registry.connect(study.db) as reader:
        sweep = reader.arrays(*study.column(query, head=head))
    policies, labels = [json.loads(text) for text in sweep["policy"]], sweep["label"]
    full = sweep["prediction"][[policy["rule"] for policy in policies].index("full")]
    for policy, prediction, depth in zip(policies, sweep["prediction"], sweep["depth"], strict=True):
        answered, wrong = prediction >= 0, prediction == 1 - labels
        added = wrong & (full == labels)
        if policy["rule"] == "review":
            point = [100 * answered.mean(), 100 * wrong[answered].mean()] if answered.any() else None
            eligible = point is not None and point[0] >= 20 and point[1] <= 5
        else:
            point = [100 * (1 - depth.mean() / sweep["exits"][-1]), added.sum()]
            eligible = added.mean() <= 0.01 and not added[labels == 1].any()
        yield {**policy, "point": point, "eligible": eligible}


def get_parameter_labels(candidate):
    labels = [f"{name}={value}" for name, value in candidate["parameters"].items()]
    return frozenset(labels or [candidate["rule"]])


def assert_marks(figure, label, candidates):
    """Check the plotted points. A tooltip has the label, the parameters and optionally a miss count."""
    displayed = {
        frozenset(name.removeprefix(f"{label}, ").partition(",")[0].split()): point
        for name, point in read_tooltips(figure, label)
    }
    expected = {
        get_parameter_labels(candidate): candidate["point"] for candidate in candidates if candidate["point"]
    }
    assert displayed.keys() == expected.keys()
    assert all(all_match_rounded(displayed[key], point) for key, point in expected.items())


@pytest.mark.parametrize("head", ["mlp", "linear"])
def test_the_eligible_chosen_and_certified_candidates_are_marked(study, page, head):
    figure, candidates = locate_card(page, "The candidates"), list(iter_expected_candidates(study, head))
    rows = study.sql("SELECT name, spec FROM policies WHERE arm = :head", head=head)
    specs = {row["name"]: json.loads(row["spec"]) for row in rows}
    rules = ("asymmetric", "agreement", "learned", "review")
    for rule in (*rules, "fixed depths"):
        is_timed = (head, rule) == ("mlp", "asymmetric")
        view = f"{head} head, {rule}{' (timed)' * is_timed}, calibration"
        figure.get_by_role("combobox").select_option(label=view)
        rule_candidates = [
            c for c in candidates if (c["rule"] if c["rule"] in rules else "fixed depths") == rule
        ]
        assert_marks(figure, "eligible", [c for c in rule_candidates if c["eligible"]])
        assert_marks(figure, "not eligible", [c for c in rule_candidates if not c["eligible"]])
        assert (
            f"Eligible: {sum(c['eligible'] for c in rule_candidates)} of {len(rule_candidates)}."
            in figure.inner_text()
        )
        assert ("added errors, of 128" in figure.locator("svg").text_content()) == (rule != "review")
        if rule in rules:
            for label, name in (("chosen", rule), ("certified" + ", timed" * is_timed, f"certified_{rule}")):
                matching_candidates = [c for c in candidates if c["exits"] == specs[name]["exits"]]
                assert_marks(
                    figure,
                    label,
                    [
                        c
                        for c in matching_candidates
                        if get_parameter_labels(c) == get_parameter_labels(specs[name])
                    ],
                )


def test_a_gate_that_certifies_both_risks_is_drawn_and_states_both_limits(page):
    assert "certified_both_asymmetric" in " ".join(
        get_series_labels(locate_card(page, "Errors against depth skipped"))
    )
    figure = locate_card(page, "The candidates")
    figure.get_by_role("combobox").select_option(label="mlp head, asymmetric (timed), calibration")
    assert "both certified" in get_series_labels(figure)
    assert "limits of 10% added errors and 15% of toxic messages newly missed" in figure.inner_text()


def test_a_certified_rule_that_fell_back_says_so(study, page):
    assert study.column("SELECT choice FROM certificates WHERE name = 'certified_review'") == [None, None]
    figure = locate_card(page, "The candidates")
    figure.get_by_role("combobox").select_option(label="mlp head, review, calibration")
    assert "Certified: none passed, under its own limit of 1%, so it reviews every" in figure.inner_text()


@pytest.mark.parametrize(
    ("policy", "rule", "label"),
    [("learned", "learned", "chosen, timed"), ("fixed_4", "fixed depths", "timed")],
)
def test_any_policy_of_either_head_comes_first_if_it_is_timed(study, policy, rule, label):
    with registry.connect(study.db) as reader:
        first = next(build_candidate_charts(StudyReader(reader, "tiny"), {"linear": policy}))
    assert first.view == f"linear head, {rule} (timed), calibration"
    series = {chart_series.label: chart_series for chart_series in first.series}
    query = """SELECT estimate FROM results WHERE stage = 'choose' AND arm = 'linear' AND name = :name
        AND labels ->> 'policy' = :policy AND labels ->> 'split' = 'calibration'"""
    skipped, added = (
        study.column(query, name=n, policy=policy) for n in ("projected_skipped", "added_errors")
    )
    assert (series[label].x, series[label].y) == (pytest.approx([100 * skipped[0]]), added)
    assert series["limit"].y[0] == pytest.approx(0.01 * 128)


def test_measured_time_is_the_mean_of_the_raw_passes(study, page):
    rows = study.sql(
        "SELECT labels, 1000 * avg(seconds / items) AS ms FROM timings WHERE stage = 'timing' GROUP BY 1"
    )
    assert len(rows) == 4
    for row in rows:
        labels = json.loads(row["labels"])
        series = f"{labels['path']} path"
        displayed = dict(read_tooltips(locate_card(page, "Measured time"), series))[
            f"{series}, batch {labels['batch']}"
        ]
        assert all_match_rounded(displayed[:1], [row["ms"]])


def test_the_baselines_are_shown_with_their_counts_times_and_paired_intervals(study, page):
    displayed = {row[0]: row[1:] for row in read_cells(locate_card(page, "Baselines and heads, test"))}
    assert len(displayed) == 2 + 3
    times = """SELECT 1000 * avg(seconds / items) FROM timings WHERE name = :name
        GROUP BY labels ORDER BY labels ->> 'batch'"""
    for label, name, timed in (
        ("TF-IDF", "tfidf", "tfidf"),
        ("The model's own answer", "own_answer", "full"),
    ):
        measures = ("correct", "missed_toxic", "false_blocks")
        counts = [get_result(study, f"baseline_{measure}", baseline=name)["estimate"] for measure in measures]
        assert all_match_rounded(displayed[label], counts + study.column(times, name=timed))
    labels = {"baseline": "tfidf", "arm": "linear", "policy": "full"}
    gap = [
        100 * get_result(study, f"baseline_gap{end}", **labels)["estimate"] for end in ("", "_low", "_high")
    ]
    statement = page.get_by_text(re.compile("^TF-IDF .* on these 30 messages")).inner_text()
    assert "{:+.1f} [{:+.1f}, {:+.1f}] against the linear head at full depth".format(*gap) in statement
    marks = dict(read_tooltips(locate_card(page, "Baselines against the heads"), "TF-IDF"))
    assert all_match_rounded(marks["TF-IDF, the linear head at full depth"], gap)


def test_the_cascades_are_shown_as_the_registry_counted_them(study, page):
    displayed = {
        (row[0], f"cascade_{row[1]}"): row[2:] for row in read_cells(locate_card(page, "Cascades, test"))
    }
    rows = study.sql("SELECT * FROM policy_outcomes WHERE stage = 'evaluate_cascade'")
    assert len(displayed) == len(rows) == 6
    for row in rows:
        coverage, accuracy, _, depth, _ = displayed[row["arm"], row["name"]]
        assert all_match_rounded(
            [coverage, accuracy, depth], [row["coverage"], row["accuracy"], 8 * row["cost"]]
        )


def test_no_message_reaches_the_page_or_the_export(study, page_path):
    with registry.connect(study.db) as reader:
        messages = reader.arrays(study.column("SELECT sha256 FROM splits WHERE split = 'test'")[0])["text"]
    assert all(CANARY in message for message in messages)
    study.ok("examples", "tiny", "-o", page_path.with_suffix(".csv"))
    assert CANARY not in page_path.read_text() + page_path.with_suffix(".csv").read_text()


def test_before_the_opening_there_is_only_development_data(study, tmp_path):
    html = write_sealed_page(study, "tiny", tmp_path).read_text()
    assert "mlp head, calibration" in html
    assert "Cascades, calibration" in html
    assert "mlp head, asymmetric (timed), calibration" in html
    assert not [
        held_out_text
        for held_out_text in (
            "head, test",
            "split=test",
            "Measured time",
            "Cascades, test",
            "Baselines and heads",
        )
        if held_out_text in html
    ]
