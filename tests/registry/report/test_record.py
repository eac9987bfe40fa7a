"""What a page says of amendments, splits, frozen choices and jobs that have not finished."""

import json

import pytest

from registry.db.studies.versions import list_version_names
from registry.views.timeline import (
    FrozenChoice,
    build_timeline,
    list_labelled_frozen_policies,
    list_split_states,
)
from registry.views.unfinished import load_unfinished_jobs
from tests.browser import (
    NARROW_WIDTH,
    all_match_rounded,
    browser,
    has_horizontal_overflow,
    locate_card,
    read_cells,
    visit_page,
)
from tests.registry import toy
from tests.registry.report.conftest import write_report_page

__all__ = ["browser"]

LONG_QUESTION = "Does the wide arm win, when both are trained for as long and judged on the same examples"
CLAIM = """
[[claim]]
name = "right"
says = "It is mostly right"
score = "correct"
expect = "higher"
margin = 0.5
"""
SCORING_BODY = """
    test = job.split("test")
    job.scores("test", {"correct": (test["x"][:, 0] > 110) == test["y"]}, seed=1)
    """


def read_view(lab, view, study):
    with lab.open_registry() as registry, registry.db.read() as connection:
        return view(connection, next(name for name in list_version_names(connection) if name.study == study))


def get_split_states(lab, study):
    return {split.name: split.state for split in read_view(lab, list_split_states, study)}


def test_an_amendment_shows_its_changes_and_the_earlier_results(toy_lab, browser):
    toy_lab.edit("toy.toml", "Does the wide arm win?", f"{LONG_QUESTION}?")
    toy_lab.ok("run", "toy.toml", "--open")
    (gain,) = toy_lab.sql("SELECT * FROM results WHERE name = 'gain'")
    toy_lab.edit("toy.toml", f"{LONG_QUESTION}?", f"{LONG_QUESTION}, or lose?")
    toy_lab.edit("toy.toml", '["gain"]', '["accuracy"]')
    toy_lab.ok("run", "toy.toml", "--amend", "tidy up")
    changes = [
        f'question: "{LONG_QUESTION}?" -> "{LONG_QUESTION}, or lose?"',
        'primary: ["gain"] -> ["accuracy"]',
    ]
    with visit_page(browser, write_report_page(toy_lab, "toy"), NARROW_WIDTH) as page:
        assert "Amended after the opening" in page.inner_text("header")
        assert "tidy up" in page.inner_text(".amendment")
        for selector in (".amendment", "[data-version='2']"):
            assert page.locator(f"{selector} .changes li").all_inner_texts() == changes
        finding = page.locator("[data-version='1'] .findings li")
        assert finding.inner_text().startswith("gain: ")
        figures = finding.locator(".value").inner_text().translate(str.maketrans("", "", "[],")).split()
        assert all_match_rounded(figures, [gain["estimate"], gain["low"], gain["high"]])
        assert finding.locator(".badge").all_inner_texts() == [gain["verdict"], "confirmatory"]
        assert read_cells(locate_card(page, "Data"))[-1] == ["test", "60", "held out, opened by version 1"]
        assert page.locator("#sealed, .awaited, #unopened").count() == 0
        assert not has_horizontal_overflow(page)


def test_an_amendment_that_awaits_its_opening_says_so_and_names_the_choice_that_changed(toy_lab, browser):
    toy_lab.ok("run", "toy.toml", "--open")
    toy_lab.edit("choose.py", "max(scores", "min(scores")
    toy_lab.ok("run", "toy.toml", "--amend", "the other arm")
    with visit_page(browser, write_report_page(toy_lab, "toy")) as page:
        changes = page.locator("[data-version='2'] .changes li").all_inner_texts()
        assert changes == ["source choose.py changed", 'policy "best" changed']
        assert page.locator(".awaited strong").all_inner_texts() == ["Opened v2"]
        assert "2 held-out jobs waiting for this version's opening" in page.inner_text("#unopened")
        assert "sealed" not in page.inner_text("body").lower()
        assert page.inner_text("[data-policy=best] code") == 'arm = "narrow"'
    assert [choice.spec for choice in read_view(toy_lab, list_labelled_frozen_policies, "toy@1")] == [
        {"arm": "wide"}
    ]


def test_a_withdrawn_claim_keeps_its_verdict_in_the_timeline(any_lab, inline_jobs):
    name = toy.write_one_stage(any_lab, SCORING_BODY, 'opens = ["test"]', data=True, more=CLAIM)
    any_lab.ok("run", name, "--open")
    (verdict,) = any_lab.column("SELECT verdict FROM claims")
    any_lab.edit(name, 'name = "right"', 'name = "other"')
    any_lab.ok("run", name, "--amend", "renamed")
    entries = {entry.title: entry for entry in read_view(any_lab, build_timeline, "one")}
    assert entries["Registered v2"].changes == ['claim "other" added', 'claim "right" removed']
    (finding,) = entries["Opened v1"].findings
    assert (finding.name, finding.verdict, finding.standing) == (
        "right: It is mostly right",
        verdict,
        "confirmatory",
    )
    assert entries["Opened v1"].study.study == "one@1"
    assert read_view(any_lab, list_labelled_frozen_policies, "one") == []
    assert read_view(any_lab, load_unfinished_jobs, "one").to_open == {}


def test_a_split_is_known_by_its_data_across_versions_and_studies(lab, inline_jobs):
    name = toy.write_one_stage(lab, "job.split('test')", 'opens = ["test"]', data=True)
    lab.ok("run", name)
    assert get_split_states(lab, "one")["test"] == "held out, sealed"
    lab.edit("one.py", "job.split('test')", "job.split('test')['y']")
    lab.ok("run", name, "--open")
    assert get_split_states(lab, "one")["test"] == "held out, opened"
    assert get_split_states(lab, "one@1")["test"] == "held out, opened by version 2"
    assert [entry.title for entry in read_view(lab, build_timeline, "one@1")] == ["Registered", "Frozen"]
    assert "Still sealed" not in write_report_page(lab, "one@1").read_text()

    lab.ok("run", name, "--as", "twin")
    assert (
        get_split_states(lab, "twin")["test"]
        == "held out, sealed, but another study has opened the same data"
    )

    lab.edit("data.py", '"test": slice(100, 160)', '"test": slice(100, 150), "old": slice(100, 160)')
    lab.edit(name, 'held_out = ["test"]', 'held_out = ["test", "fresh"]')
    lab.edit(name, 'opens = ["test"]', 'opens = ["test", "fresh"]')
    lab.ok("run", name, "--amend", "other data")
    assert get_split_states(lab, "one") == {
        "train": "development",
        "validation": "development",
        "old": "development, opened by version 2",
        "fresh": "held out, used for development by versions 1 and 2",
        "test": "held out, sealed, but version 2 opened other data under this name",
    }


def test_frozen_policies_are_shown_and_large_ones_are_collapsed(lab, inline_jobs, browser):
    body = """
        job.policy("cut", {"at": job.params["k"] / 4, "note": "<b>"})
        job.policy("router", {"kind": "tree", "weights": list(range(100 * job.params["k"] ** 4))}, seed=1)
        """
    lab.ok("run", toy.write_one_stage(lab, body, "grid = { k = [1, 2] }"))
    with visit_page(browser, write_report_page(lab, "one"), NARROW_WIDTH) as page:
        assert page.locator(".choice").evaluate_all("all => all.map(c => c.dataset.policy)") == [
            "cut",
            "router",
        ]
        assert page.locator("[data-policy=cut] li").all_inner_texts() == [
            'k=1\nat = 0.25, note = "<b>"',
            'k=2\nat = 0.5, note = "<b>"',
        ]
        small, large = page.locator("[data-policy=router] li").all()
        assert small.inner_text() == 'seed=1 k=1\nkind = "tree", weights = 100 items'
        for item in (small, large):
            item.locator("summary").click()
        assert json.loads(small.locator("pre").inner_text()) == {"kind": "tree", "weights": list(range(100))}
        assert "The view policies has it whole" in large.inner_text()
        assert not has_horizontal_overflow(page)


@pytest.mark.parametrize("spec", [None, 3, "a", [], {}, {"a": [{"b": "x" * 90}, [1] * 90], "c": {"d": {}}}])
def test_a_spec_in_full_is_its_json(spec):
    choice = FrozenChoice("name", "stage", 1, "", spec)
    assert json.loads(choice.spec_json) == spec
    assert 0 < len(choice.summary) < 100


def test_a_failed_held_out_job_is_at_the_top_without_held_out_values(toy_lab, browser):
    failing_code = '    raise ValueError(f"saw {7 * 1234567}\\nlabel_{7 * 1234567}")\n    best = '
    toy_lab.edit("evaluate.py", "    best = ", failing_code)
    assert toy_lab.call("run", "toy.toml", "--open").code == 1
    (job_id,) = toy_lab.column("SELECT job_id FROM jobs WHERE status = 'failed'")
    path = write_report_page(toy_lab, "toy")
    with visit_page(browser, path, NARROW_WIDTH) as page:
        assert page.locator("header .badge").first.inner_text() == "1 job failed"
        assert page.locator("main > :visible").first.get_attribute("id") == "failures"
        assert page.inner_text("#failures li") == (
            f"The held-out job {job_id} of evaluate raised ValueError. See sealbook logs {job_id}"
        )
        assert "1 job still to finish (1 of summary)" in page.inner_text("#unfinished")
        assert "follow the opening" not in page.inner_text("#primary")
    assert str(7 * 1234567) not in path.read_text()
    assert str(toy_lab.directory) not in path.read_text()

    toy_lab.ok("run", "toy", "--as", "twin")
    with visit_page(browser, write_report_page(toy_lab, "twin")) as page:
        assert "ValueError" not in page.inner_text("main")
        assert page.locator("#failures, #unfinished").count() == 0


def test_failed_development_jobs_are_at_the_top_too(toy_lab, browser):
    toy_lab.edit("train.py", "    validation = ", '    1 / (job.params["seed"] - 2)\n    validation = ')
    assert toy_lab.call("run", "toy.toml").code == 1
    assert "2 jobs failed" in toy_lab.ok("report", "toy")
    with visit_page(browser, toy_lab.directory / "toy.html") as page:
        first, second = page.locator("#failures li").all_inner_texts()
        assert "development job 2 of train (arm=narrow epochs=3 seed=2) raised ZeroDivisionError" in first
        assert "arm=wide" in second
        assert page.locator(".awaited strong").all_inner_texts() == ["Frozen", "Opened"]
        assert page.locator("#choices").count() == 0
