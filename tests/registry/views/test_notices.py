"""Reasons and remarks are shown wherever a result is: each once, with what to do about it."""

import csv
import io

import pytest

from registry.db.seal.caveats import record_caveats
from registry.export.tracker_runs import build_tracker_runs
from registry.model.caveats import Caveat, Reason, Remark
from registry.studies import lookup
from tests.browser import NARROW_WIDTH, browser, has_horizontal_overflow, read_cells, visit_page
from tests.lab import Lab
from tests.registry import toy
from tests.registry.inline import run_jobs_inline

__all__ = ["browser"]

MARKUP_TEXT = "[bold]a[/] `pilot` <img src=x> =1+1"
SEEN = Caveat.from_facts(Reason.SEEN_BEFORE, how=MARKUP_TEXT)
REPEATED = Caveat.from_facts(Remark.REPEATED, stages=['"evaluate"'], n=2)
TABLE = '[[table]]\ntitle = "Scores"\nsql = "SELECT max(accuracy) AS best FROM mask_outcomes"\n'


def run_with_retry(lab, *, seen_before=False):
    """Run the toy study so that its evaluation crashes once, retry it, and return the retry's output."""
    toy.write_study(lab)
    if seen_before:
        lab.edit("toy.toml", "[data]", f"[data]\nseen_before = '{MARKUP_TEXT}'")
    lab.edit("evaluate.py", "    best =", '    __import__("os").environ["TOY_READY"]\n    best =')
    with run_jobs_inline():
        assert lab.call("run", "toy.toml", "--open").code == 1
        lab.env["TOY_READY"] = "yes"
        return lab.ok("run", "toy", "--open", "--retry")


@pytest.fixture(scope="module")
def lab_with_remark(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("remarked"))
    run_with_retry(lab)
    return lab


@pytest.fixture(scope="module")
def exploratory_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("exploratory"))
    run_with_retry(lab, seen_before=True)
    return lab


def add_held_out_caveats(lab, study, *caveats):
    jobs = lab.column("SELECT job_id FROM jobs WHERE held_out = 1")
    with lab.open_registry() as registry, registry.db.write() as connection:
        record_caveats(
            connection,
            study,
            lookup.resolve_version(connection, study).version_id,
            dict.fromkeys(jobs, caveats),
        )


def test_run_gives_each_piece_of_advice_once(any_lab):
    listing, _, summary = run_with_retry(any_lab, seen_before=True).partition("Audit of toy")
    assert listing.count(f"#2, #3: Exploratory: {SEEN.text}") == 1
    assert listing.count(f"#2, #3: Remark: {REPEATED.text}") == 1
    for caveat in (SEEN, REPEATED):
        assert (listing.count(caveat.format_advice("toy")), summary.count(caveat.format_advice("toy"))) == (
            1,
            0,
        )
        assert summary.count(caveat.text) == 1


@pytest.mark.parametrize(
    "command", [("results", "toy"), ("why", "2"), ("audit", "toy"), ("audit",)], ids=" ".join
)
def test_each_command_says_what_to_do(exploratory_lab, command):
    output = exploratory_lab.ok(*command)
    for caveat in (SEEN, REPEATED):
        assert caveat.text in output
        assert output.count(caveat.format_advice("toy")) == 1


def test_a_development_result_has_no_notice(exploratory_lab):
    for output in (
        exploratory_lab.ok("results", "toy", "--name", "validation"),
        exploratory_lab.ok("why", "1"),
    ):
        assert "validation_accuracy" in output
        assert SEEN.text not in output and REPEATED.text not in output


def test_a_remark_does_not_read_as_a_lowered_standing(lab_with_remark):
    for command in (("results", "toy"), ("why", "2"), ("audit", "toy")):
        output = lab_with_remark.ok(*command)
        assert "confirmatory" in output and REPEATED.text in output
        assert "exploratory" not in output.lower()


def test_csv_and_json_have_the_remarks(lab_with_remark):
    table = csv.DictReader(io.StringIO(lab_with_remark.ok("results", "toy", "--format", "csv")))
    assert [row["remarks"] for row in table] == [REPEATED.text, "", REPEATED.text]
    assert lab_with_remark.json("results", "toy")[0]["remarks"] == REPEATED.text


def test_the_mirror_has_the_remarks_and_the_advice(lab_with_remark):
    with lab_with_remark.open_registry() as registry, registry.db.read() as connection:
        *_, results = build_tracker_runs(registry, lookup.resolve_version(connection, "toy"))
    assert results.summary["gain"]["remarks"] == REPEATED.text
    assert "remarks" not in results.summary["validation_accuracy"]
    assert results.summary["sealbook/advice"] == [f"Remark: {REPEATED.text}. {REPEATED.format_advice('toy')}"]


def test_several_reasons_share_a_line_as_in_the_view(study):
    study.edit("toy.toml", "[data]", '[data]\nseen_before = "a pilot"')
    study.ok("run", "toy.toml", "--open")
    revealed = Caveat.from_facts(Reason.REVEALED, stages=['"evaluate"'])
    add_held_out_caveats(study, "toy", revealed)
    (reasons,) = study.column("SELECT reasons FROM results WHERE name = 'gain'")
    output = study.ok("results", "toy", "--name", "gain")
    assert f"\nExploratory: {reasons}\n" in output
    assert revealed.format_advice("toy") in output and SEEN.format_advice("toy") in output


@pytest.mark.parametrize("results", [0, 30])
def test_a_study_that_shows_only_its_tables_still_gives_its_reasons(lab, inline_jobs, results):
    body = f"job.split('test')\nfor i in range({results}):\n    job.result(f'score_{{i}}', {{1: i}})"
    name = toy.write_one_stage(lab, body, 'opens = ["test"]', data=True, more=TABLE)
    lab.edit(name, "[data]", '[data]\nseen_before = "a pilot"')
    lab.ok("run", name, "--open")
    output = lab.ok("results", "one")
    assert "Scores" in output and "score_1" not in output
    assert output.count("Exploratory: declared seen_before: a pilot") == 1
    lab.ok("report", "one")
    assert (lab.directory / "one.html").read_text().count("Exploratory: declared seen_before: a pilot") == 1


def test_the_page_numbers_its_notes_and_keeps_users_text_as_text(exploratory_lab, browser, tmp_path):
    exploratory_lab.ok("report", "toy", "-o", tmp_path / "toy.html")
    with visit_page(browser, tmp_path / "toy.html", NARROW_WIDTH) as page:
        assert page.inner_text("[data-name=gain] .result .note").endswith("see notes 1, 2")
        assert [row[-2:] for row in read_cells(page.locator("#results"))] == [
            ["exploratory", "1, 2"],
            ["development", ""],
            ["exploratory", "1, 2"],
        ]
        for listing in (page.locator("#primary"), page.locator(".explorer")):
            assert listing.locator(".reasons").all_inner_texts() == [f"Exploratory: {SEEN.text}"]
            assert listing.locator(".remark").all_inner_texts() == [f"Remark: {REPEATED.text}"]
            advice = [caveat.format_advice("toy").replace("`", "") for caveat in (SEEN, REPEATED)]
            assert listing.locator(".advice").all_inner_texts() == advice
        assert page.locator("img").count() == 0
        assert not has_horizontal_overflow(page)
