"""A protocol's custom section, and when its code may run."""

import re
from pathlib import Path

import pytest

from registry import Chart, InputError, Section, Series, Table
from tests.browser import browser, locate_card, read_cells, read_tooltips, visit_page
from tests.registry import toy

__all__ = ["browser"]

SECTION_WITH_IMPORT_MARKER = """
    import pathlib
    from registry import Section

    pathlib.Path("imported").touch()

    def section(reader, study):
        return Section("Mine", [f"About {study}."])
    """


def run_with_section(lab, code, report="page.py:section"):
    toy.write_study(lab).write("page.py", code)
    lab.edit("toy.toml", 'name = "toy"', f'name = "toy"\nreport = "{report}"')
    lab.ok("run", "toy.toml", "--open")


def test_a_users_section_runs_only_when_its_protocol_is_passed(lab, inline_jobs):
    run_with_section(lab, SECTION_WITH_IMPORT_MARKER)
    advice = "sealbook report toy.toml --as toy -o FILE.html"
    assert advice in lab.ok("report", "toy")
    html = (lab.directory / "toy.html").read_text()
    assert advice in html
    assert str(lab.directory) not in html
    assert not (lab.directory / "imported").exists()

    lab.ok(*advice.split()[1:])
    assert "About toy." in (lab.directory / "FILE.html").read_text()
    assert (lab.directory / "imported").exists()


def test_a_stored_protocol_cannot_run_an_arbitrary_installed_function(lab, inline_jobs, monkeypatch):
    monkeypatch.syspath_prepend(lab.write("site/installed_page.py", SECTION_WITH_IMPORT_MARKER).parent)
    run_with_section(lab, "", "installed_page:section")
    assert "only when you pass the protocol" in lab.ok("report", "toy")
    assert not (lab.directory / "imported").exists()


def test_a_study_run_under_another_name_gets_its_section(lab, inline_jobs):
    run_with_section(lab, SECTION_WITH_IMPORT_MARKER)
    lab.ok("run", "toy", "--as", "twin")
    lab.ok("report", "toy.toml", "--as", "twin")
    assert "About twin." in (lab.directory / "twin.html").read_text()


@pytest.mark.parametrize(
    ("body", "cause"),
    [("return 1 / 0", "line 2, in section"), ("return 'words'", "must return a sealbook.Section, not str")],
)
def test_a_failing_section_does_not_affect_the_rest_of_the_page(lab, inline_jobs, body, cause):
    run_with_section(lab, f"def section(reader, study):\n    {body}\n")
    result = lab.call("report", "toy.toml")
    html = (lab.directory / "toy.html").read_text()
    assert (result.code, cause in result.err) == (1, True), result.text
    assert "It could not be made" in html
    assert 'data-name="gain"' in html


def test_the_section_in_the_manual_works(lab, inline_jobs, browser):
    manual = (Path(__file__).parents[3] / "docs" / "reports.md").read_text()
    (code,) = (
        block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "def section" in block
    )
    run_with_section(lab, code)
    lab.ok("report", "toy.toml", "--figures", "figures")
    with visit_page(browser, lab.directory / "toy.html") as page:
        assert read_cells(locate_card(page, "Checkpoints")) == [
            [arm, seed, "3"] for arm in ("narrow", "wide") for seed in "12"
        ]
        assert [name for name, _ in read_tooltips(locate_card(page, "Epoch kept"), "epoch")] == [
            "epoch, narrow"
        ] * 2 + ["epoch, wide"] * 2
    assert (lab.directory / "figures" / "epoch-kept.png").exists()


def test_an_explorer_gets_its_data_and_its_script_is_unchanged(lab, inline_jobs, browser):
    code = """
        import numpy as np
        from registry import Explorer, Section

        SCRIPT = '''sealbook.explorer((root, data) => {\\r
            root.querySelector("output").textContent = JSON.stringify(data) + "</script>";
        });'''

        def section(reader, study):
            data = {"x": np.array([1.5, np.nan]), "n": np.int16(2), "words": "<!--<script>"}
            return Section("Mine", [Explorer("Try", "<output></output>", SCRIPT, data)])
        """
    run_with_section(lab, code)
    lab.ok("report", "toy.toml")
    with visit_page(browser, lab.directory / "toy.html") as page:
        assert page.inner_text("output") == '{"x":[1.5,null],"n":2,"words":"<!--<script>"}</script>'


@pytest.mark.parametrize(
    ("build_part", "cause"),
    [
        (lambda: Series("a", [1, 2], [1]), "needs a y"),
        (lambda: Series("a", [1], [1], low=[0]), "needs a y"),
        (lambda: Series("a", [1], [1], "lines"), 'Did you mean "line"'),
        (lambda: Series("a", ["wide"], [1]), "takes numbers in x"),
        (lambda: Series("a", [1], [1], "bars"), "bars need"),
        (lambda: Chart("c", "", "", [Series("a", [1], [1]), Series("b", [1], ["row"])]), "mixes names"),
        (lambda: Section("s", [{"a": 1}]), "holds a dict"),
    ],
)
def test_a_malformed_part_is_explained(build_part, cause):
    with pytest.raises(InputError, match=cause):
        build_part()


def test_empty_parts_are_left_out():
    parts = ["", Table("t", []), Chart("c", "", "", [Series("a", [], [])]), "kept"]
    assert Section("s", parts).parts == ["kept"]
