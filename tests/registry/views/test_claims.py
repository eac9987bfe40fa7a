"""Claims and seeds-only results, wherever they are shown."""

import json
import re

import pytest

from tests.browser import (
    NARROW_WIDTH,
    all_match_rounded,
    browser,
    has_horizontal_overflow,
    read_tooltips,
    visit_page,
)
from tests.registry import toy
from tests.registry.claims import duel
from tests.registry.claims.duel import RECORD_SCORES, format_claim, open_and_read_verdicts

__all__ = ["browser"]

pytestmark = pytest.mark.usefixtures("inline_jobs")

MARKUP_TEXT = "[bold]50% of a_b | c & <img src=x> $1 {x} ~^ #2 *"
BODY_WITH_RESULT = f'{RECORD_SCORES}\nif (arm, seed) == ("tree", 1): job.result("gain", {{1: 1.0, 2: 3.0}})'


def normalize_whitespace(output):
    return " ".join(output.replace("│", " ").split())


def format_claim_sentence(row):
    return (
        f'The mean "mark" (forest minus tree) was claimed to be above 0, and is {row["estimate"]:.3g} '
        f"(95% interval [{row['low']:.3g}, {row['high']:.3g}] over 3 seeds and 240 examples, "
        f"adjusted p = {row['p_adjusted']:.3f})."
    )


def test_claims_lead_in_run_results_and_audit(lab):
    duel.write_study(lab, format_claim(says=MARKUP_TEXT), body=BODY_WITH_RESULT, top='primary = ["gain"]')
    run_output = lab.ok("run", "duel.toml", "--open")
    row = duel.read_verdicts(lab)["wins"]
    for output in (run_output, lab.ok("results", "duel"), lab.ok("audit", "duel"), lab.ok("audit")):
        assert (
            f"wins: {MARKUP_TEXT} {format_claim_sentence(row)} Verdict: supported, confirmatory."
            in normalize_whitespace(output)
        )
        assert output.index("wins") < output.index("gain")
        assert re.search(r"wins +│ +─+●─+ +supported", output)
    assert "Primary results, with intervals over seeds only" in run_output


def test_json_has_claims_first_and_says_what_each_interval_covers(lab):
    row = open_and_read_verdicts(lab, body=BODY_WITH_RESULT)["wins"]
    first, second = lab.json("results", "duel")
    assert [first[key] for key in ("name", "p_adjusted", "n", "examples")] == [
        "wins",
        row["p_adjusted"],
        3,
        240,
    ]
    assert (first["interval_over"], second["interval_over"]) == ("seeds and examples", "seeds")
    assert [record["name"] for record in lab.json("results", "duel", "--name", "WIN")] == ["wins"]


def test_why_traces_a_claim_to_every_job_that_scored(lab):
    row = open_and_read_verdicts(lab)["wins"]
    assert len(lab.json("why", row["result_id"])) == 6
    output = lab.ok("why", row["result_id"])
    assert all(text in output for text in ("supported", "confirmatory in duel", "3 more jobs"))


def test_why_says_what_an_incomplete_claim_lacks(lab):
    duel.write_study(lab, body=f"raise OSError\n{RECORD_SCORES}").call("run", "duel.toml", "--open")
    assert "but no job recorded" in lab.ok("why", duel.read_verdicts(lab)["wins"]["result_id"])


def test_markdown_is_a_table_with_escaped_text_and_the_manifest(lab):
    row = open_and_read_verdicts(lab, format_claim(says=MARKUP_TEXT), data='seen_before = "a_pilot"')["wins"]
    output = lab.ok("results", "duel", "--format", "markdown")
    (line,) = (line for line in output.splitlines() if "50%" in line)
    text, *cells = (cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1])
    assert text.startswith(r"\[bold\]50% of a\_b \| c \& \<img src=x\> \$1 {x} \~^ \#2 \*: mean")
    assert cells[0] == f"{row['estimate']:.3g}"
    assert cells[3:] == ["3", "240", "supported", "exploratory (note 1)"]
    assert r"Note 1. Exploratory: declared seen\_before: a\_pilot." in output
    assert lab.column("SELECT freeze_sha256 FROM studies")[0] in output


def test_latex_escapes_users_text(lab):
    open_and_read_verdicts(lab, format_claim(says=MARKUP_TEXT))
    output = lab.ok("results", "duel", "--format", "latex")
    escaped = (
        r"{[}bold{]}50\% of a\_b \textbar{} c \& \textless{}img src=x\textgreater{} \$1 \{x\} "
        r"\textasciitilde{}\textasciicircum{} \#2 {*}: mean ``mark''"
    )
    assert escaped in output
    rows = [line for line in output.splitlines() if line.endswith(r"\\")]
    assert [len(re.findall(r"(?<!\\)&", line)) for line in rows] == [6, 0, 6]
    assert lab.column("SELECT freeze_sha256 FROM studies")[0] in output.replace(r"\allowbreak{}", "")


def test_the_methods_name_a_claim_that_was_withdrawn(lab):
    open_and_read_verdicts(lab, format_claim(), format_claim(name="loses", expect="lower"))
    duel.write_study(lab).ok("run", "duel.toml", "--amend", "tidying")
    assert "and withdrawn since: loses." in lab.ok("results", "duel", "--format", "markdown")


def test_the_methods_report_a_rehearsal_and_an_amendment(lab):
    duel.write_study(lab).ok("run", "duel.toml", "--rehearse", "test=validation")
    assert "No held-out split has been opened" in lab.ok("results", "duel", "--format", "markdown")
    open_and_read_verdicts(lab)
    duel.write_study(lab, format_claim(margin=-0.1)).ok("run", "duel.toml", "--amend", "a kinder margin")
    output = lab.ok("results", "duel", "--format", "markdown")
    assert "amended it after the opening" in output
    assert all(
        text in output for text in ("a kinder margin", *lab.column("SELECT freeze_sha256 FROM studies"))
    )


def test_the_page_has_the_sentence_and_the_forest_plot(lab, browser):
    row = open_and_read_verdicts(
        lab, format_claim(says=MARKUP_TEXT), format_claim(name="lost", seeds=[1, 7])
    )["wins"]
    lab.ok("report", "duel", "-o", "page.html", "--figures", "figures")
    with visit_page(browser, lab.directory / "page.html", NARROW_WIDTH) as page:
        wins, lost = (page.locator(f"[data-name={name}]") for name in ("wins", "lost"))
        assert all(text in wins.inner_text() for text in (MARKUP_TEXT, format_claim_sentence(row)))
        assert wins.locator(".badge").all_inner_texts() == ["supported", "confirmatory"]
        assert lost.locator(".verdict").inner_text() == "incomplete"
        ((_, plotted),) = read_tooltips(page.locator("#claims"), "estimate and 95% interval")
        assert all_match_rounded(plotted, [row["estimate"], row["low"], row["high"]])
        assert not (page.locator("img").count() or has_horizontal_overflow(page))
    assert len(list(lab.directory.glob("figures/claims*.svg"))) == 1


def run_held_out_stage(lab, body):
    name = toy.write_one_stage(lab, f'job.split("test")\n{body}', 'opens = ["test"]', data=True)
    lab.edit(name, 'name = "one"', 'name = "one"\nprimary = ["gain"]')
    return lab.ok("run", name, "--open")


def test_many_results_under_one_primary_name_get_a_remark(any_lab):
    output = run_held_out_stage(any_lab, 'for i in range(40): job.result("gain", {1: i, 2: 1.5}, {"try": i})')
    remark = '40 results share the primary name "gain"'
    assert set(any_lab.column("SELECT remarks FROM results")) == {remark}
    any_lab.ok("report", "one")
    page = (any_lab.directory / "one.html").read_text().replace("&#34;", '"')
    assert all(remark in text for text in (output, any_lab.ok("audit"), any_lab.ok("why", 1), page))


def test_equal_values_with_missing_seeds_are_incomplete(any_lab):
    run_held_out_stage(
        any_lab, 'job.result("gain", {s: 0.1 if s < 2 else None for s in range(10)}, predicted="positive")'
    )
    (row,) = any_lab.json("results", "one")
    assert (row["estimate"], row["n"], row["missing"], row["verdict"]) == (0.1, 2, 8, "incomplete")
    assert "do not vary" in row["note"]


def test_a_primary_result_that_no_stage_recorded_is_listed_everywhere(lab):
    run_output = run_held_out_stage(lab, 'job.result("gian", {1: 1})')
    lab.ok("report", "one")
    output_formats = ("table", "csv", "json", "markdown", "latex")
    outputs = [
        run_output,
        (lab.directory / "one.html").read_text(),
        *(lab.ok("results", "one", "--format", output_format) for output_format in output_formats),
        *(lab.ok("audit", "--format", output_format) for output_format in output_formats[:3]),
    ]
    assert all("never reported" in output and "Not computed yet" not in output for output in outputs)
    assert json.loads(outputs[4])[-1]["name"] == "gain"
