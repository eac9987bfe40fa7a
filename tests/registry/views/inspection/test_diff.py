"""`sealbook diff`, and the comparison behind it."""

import csv
import io
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import InputError
from registry.views.diff import compare_targets, comparison, patches, rows
from tests.registry import projects, toy
from tests.releases.fixtures import RELEASES

PYTHON_STUDY = """
    import sealbook

    study = sealbook.Study("first")

    @study.stage
    def train(job):
        job.log({"value": 1})

    @study.stage(needs=[train])
    def finish(job):
        job.log({"value": 2})
    """


def get_differing_values(comparison):
    return {
        section.title: {row.name: row.values for row in section.rows if row.differs}
        for section in comparison.sections
        if section.differing_count
    }


def get_changed_lines(comparison):
    return {
        patch.path: patch.note or [line for line in patch.lines if line[0] in "+-\\"]
        for patch in comparison.patches
    }


def run_comparison(lab, *targets, **options):
    with lab.open_registry() as registry:
        return compare_targets(registry, targets, **options)


def test_two_jobs_differ_in_parameters_source_files_and_last_values(sweep):
    old, new = (sweep.find_sweep_job_id(study, "train", arm="low", seed=1) for study in ("sweep@1", "sweep"))
    comparison = compare_targets(sweep.registry, [str(old), f"#{new}"])
    assert [(side.label, side.study.study, side.job_id) for side in comparison.sides] == [
        (f"#{old}", "sweep@1", old),
        (f"#{new}", "sweep", new),
    ]
    values = get_differing_values(comparison)
    assert list(values) == ["Job", "Parameters", "Source", "Project files", "Hardware", "Metrics"]
    assert values["Parameters"] == {"optim.lr": (0.1, 0.2)}
    assert values["Metrics"] == {"loss": (0.1 + 1e-7, 0.2 + 1e-7)}  # "odd" is NaN in both
    assert list(values["Project files"]) == ["conf.yaml", "table.dat"]
    lines = get_changed_lines(comparison)
    assert list(lines) == ["train.py", "conf.yaml"]
    assert lines["conf.yaml"] == ["-depth: 1", "+depth: 2"]
    assert comparison.notes[0].startswith("Only the hash is on record of table.dat.")


def test_several_jobs_are_each_compared_with_the_first(sweep):
    jobs = [
        str(sweep.find_sweep_job_id("sweep", "train", arm=a, seed=s))
        for a, s in (("low", 1), ("low", 2), ("high", 2))
    ]
    comparison = compare_targets(sweep.registry, jobs)
    values = get_differing_values(comparison)
    assert values["Parameters"] == {"arm": ("low", "low", "high"), "seed": (1, 2, 2)}
    assert list(values["Checkpoints and arrays"]) == ["checkpoint final", "cuts"]
    assert values["Results"] == {"cut name=threshold": (41, 42, 92)}
    assert repr(values["Metrics"]["odd"]) == repr((math.nan, math.inf, "undefined"))
    texts = [
        (patch.before, patch.after, patch.lines[-1])
        for patch in comparison.patches
        if patch.path == "summary.txt"
    ]
    assert texts == [(f"#{jobs[0]}", f"#{jobs[1]}", "+cut 42"), (f"#{jobs[0]}", f"#{jobs[2]}", "+cut 92")]
    assert "not UTF-8 text" in get_changed_lines(comparison)["weights.bin"]


def test_two_versions_differ_in_protocol_source_and_findings(sweep):
    comparison = compare_targets(sweep.registry, ["sweep@1", "sweep"])
    assert [(side.label, side.job_id) for side in comparison.sides] == [("sweep@1", None), ("sweep@2", None)]
    values = get_differing_values(comparison)
    assert values["Protocol"] == {"train.params.optim.lr": (0.1, 0.2)}
    assert values["Jobs"] == {"evaluate": ("1 pending", "1 done")}
    (claim,) = sweep.lab.sql("SELECT * FROM claims WHERE study = 'sweep'")
    assert values["Claims"]["better"] == (None, claim["estimate"])
    assert values["Claims"]["better: interval"] == (None, (claim["low"], claim["high"]))
    assert values["Scores"] == {
        f"correct on test arm={row['arm']} seed={row['seed']}": (None, row["mean"])
        for row in sweep.lab.sql("SELECT * FROM scores WHERE study = 'sweep'")
    }
    # The training jobs of the two versions are matched by their grid point, and agree.
    assert list(values["Stored files"]) == ["evaluate: report.txt"]
    assert all(name.startswith("accuracy") for name in values["Results"])
    assert list(get_changed_lines(comparison)) == ["train.py", "conf.yaml"]


def test_a_sealed_study_shows_nothing_of_a_job_that_another_has_opened(sweep):
    held_out, twin = str(sweep.find_sweep_job_id("twin", "evaluate")), sweep.find_sweep_version("twin")
    assert "seen_60" in repr(compare_targets(sweep.registry, [held_out, held_out]))
    comparison = compare_targets(sweep.registry, [held_out, held_out], twin)
    assert [section.title for section in comparison.sections] == ["Job", "Inputs"]
    assert ("status", ("pending", "pending")) in [
        (row.name, row.values) for row in comparison.sections[0].rows
    ]
    assert comparison.notes == [
        f"#{held_out} is sealed in twin, so only its parameters and inputs are compared."
    ]
    versions = repr(compare_targets(sweep.registry, ["twin", "sweep@1"], unlimited=True))
    assert "accuracy (rehearsal)" in versions
    assert not any(word in versions for word in ("on test", "confirmatory", "evaluate: report.txt"))


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["1"], "from 2 to 50"),
        (["1"] * 51, "not 51"),
        (["1", "sweep"], "#1 is a job and sweep@2 is a version"),
        (["1", "999"], "No study has a job 999"),
        (["1", "9" * 30], "No study has a job 999"),
        (["swep", "sweep"], 'Did you mean "sweep"'),
        (["sweep@7", "sweep"], 'No study named "sweep@7"'),
        (["a/study.toml", "sweep"], "is a path"),
    ],
)
def test_targets_that_cannot_be_compared_are_explained(sweep, targets, message):
    with pytest.raises(InputError, match=message):
        compare_targets(sweep.registry, targets)


def test_the_study_option_rejects_a_job_of_another_study(sweep):
    result = sweep.lab.call("diff", 1, 2, "--study", "twin")
    assert (result.code, "twin has no job 1" in result.err) == (2, True)


def test_the_terminal_shows_only_what_differs_within_80_columns(sweep, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    output = sweep.lab.ok("diff", 1, "#2")
    assert ["loss", "0.1000001", "0.1000002"] in [line.split() for line in output.splitlines()]
    assert "optim.lr" not in output
    assert "optim.lr" in sweep.lab.ok("diff", 1, 2, "--all")
    assert "+ seed  # [red]the cut[/]" in sweep.lab.ok("diff", "sweep@1", "sweep.toml")
    assert sweep.lab.ok("diff", "sweep", "sweep@2") == "Nothing differs between sweep@2 and sweep@2.\n"
    lines = sweep.lab.ok("diff", 1, 2, 3, 4, 6, 7, 8).partition("\n--- ")[0].splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split() for line in lines if "#1" in line] == [
        ["#1", "#2", "#3", "#4"],
        ["#1", "#6", "#7", "#8"],
    ]


def test_a_terminal_gets_colours(sweep, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[31m-cut 41\x1b[0m\n\x1b[32m+cut 42\x1b[0m" in sweep.lab.ok("diff", 1, 2)


def test_json_and_csv_have_exact_values_and_the_patches(sweep):
    records = {row["name"]: row for row in sweep.lab.json("diff", 1, 2)}
    assert records["loss"] == {
        "section": "Metrics",
        "name": "loss",
        "#1": 0.1 + 1e-7,
        "#2": 0.1 + 2e-7,
        "differs": True,
    }
    assert records["summary.txt"]["#2"].endswith("-cut 41\n+cut 42")
    table = csv.DictReader(io.StringIO(sweep.lab.ok("diff", "twin", "twin", "--all", "--format", "csv")))
    (arms,) = (row for row in table if row["name"] == "train.grid.arm")
    assert json.loads(arms["twin@1"]) == json.loads(arms["twin@1 (2)"]) == ["low", "high"]


def test_limits_keep_the_differences_and_say_what_is_left_out(sweep, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_SECTION_ROWS", 1)
    monkeypatch.setattr(comparison, "MAX_PATCHES", 1)
    (files,) = (
        section
        for section in compare_targets(sweep.registry, ["1", "2"]).sections
        if section.title == "Stored files"
    )
    assert ([row.name for row in files.rows], files.differing_count, files.total_count) == (
        ["summary.txt"],
        2,
        7,
    )
    output = sweep.lab.ok("diff", 1, 2)
    assert "1 more (--all)" in output
    assert "Patches are left out for 1 more" in output
    assert "--- weights.bin" in sweep.lab.ok("diff", 1, 2, "--all")


def test_a_python_study_is_compared_stage_by_stage_even_under_another_name(lab, inline_jobs):
    lab.ok("run", lab.write("first.py", PYTHON_STUDY).name)
    lab.edit("first.py", '"value": 2', '"value": 3')
    lab.ok("run", "first.py")
    lab.write("copy.py", PYTHON_STUDY.replace('"first"', '"2024"').replace('"value": 1', '"value": 0'))
    lab.ok("run", "copy.py")

    def build_patch_lines(before, after):
        return [f'-    job.log({{"value": {before}}})', f'+    job.log({{"value": {after}}})']

    assert get_changed_lines(run_comparison(lab, "first@1", "first")) == {
        "first.py (finish)": build_patch_lines(2, 3)
    }
    assert get_changed_lines(run_comparison(lab, "2", "3")) == {"first.py": build_patch_lines(2, 3)}
    assert get_changed_lines(run_comparison(lab, "first@1", "2024")) == {
        "first.py (train) => copy.py (train)": build_patch_lines(1, 0)
    }


def test_a_failed_job_is_compared_on_what_it_recorded(lab, inline_jobs):
    lab.write("cut.txt", "1")
    projects.write_project(lab, 'value = int(Path("cut.txt").read_text())', train_keys='files = ["cut.txt"]')
    lab.ok("run", "p.toml")
    lab.write("cut.txt", "one\x1b[2J")
    assert lab.call("run", "p.toml").code == 1
    comparison = run_comparison(lab, "1", "3")
    assert get_differing_values(comparison)["Job"]["reason"][1].startswith("ValueError: invalid literal")
    assert "Metrics" not in get_differing_values(comparison)
    assert comparison.notes[0].startswith("#3 has not finished (failed)")
    output = lab.ok("diff", 1, 3)
    assert "-1\n\\ No newline at end of file\n+one\\x1b[2J\n" in output
    assert "\x1b" not in output


def test_files_that_have_no_useful_patch_say_why(lab, inline_jobs):
    body = """
        n = job.params["n"]
        job.file("endings", [b"a\\nb\\n", b"a\\r\\nb\\r\\n"][n])
        job.file("both", [b"a\\nb\\n", b"a\\r\\nc\\r\\n"][n])
        job.file("huge", b"a" * (1_000_001 + n))
        job.file("long", f"{n}\\n".encode() * 5001)
        job.file("latin", bytes([233, 65 + n]))
        job.file("lost", f"lost {n}".encode())
        job.file("absent", f"absent {n}".encode())
        """
    lab.ok("run", toy.write_one_stage(lab, body, "grid = { n = [0, 1] }"))
    lost, absent = lab.column("SELECT sha256 FROM files WHERE job_id = 1 AND size IN (6, 8) ORDER BY size")
    for digest in (lost, absent):
        (lab.store / digest[:2] / digest).unlink()
    with lab.open_registry() as registry:
        registry.store.tombstones.record_omitted_files([absent])
    notes = get_changed_lines(run_comparison(lab, "1", "2"))
    assert notes.pop("both") == ["-b", "+c"]
    causes = {
        "endings": "Only the line endings differ",
        "huge": "1,000,001 bytes",
        "long": "over 5,000 lines",
        "latin": "not UTF-8",
        "lost": "is missing",
        "absent": "left out of the archive",
    }
    assert {name: causes[name] in note for name, note in notes.items()} == dict.fromkeys(causes, True)


def test_jobs_and_studies_from_the_first_release_can_be_compared(lab):
    RELEASES[0].restore(lab, "archive")
    studies = lab.column("SELECT study FROM studies")
    assert run_comparison(lab, *studies).differs
    first, last = lab.sql("SELECT min(job_id) AS a, max(job_id) AS b FROM jobs WHERE status = 'done'")[
        0
    ].values()
    assert f"#{first} ran before Sealbook recorded the files" in lab.ok("diff", first, last)


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([0.123456, 0.2], ["0.1235", "0.2"]),
        ([0.3, 0.1 + 0.2], ["0.29999999999999999", "0.30000000000000004"]),
        ([1, 1.0, "1", True], ["1", "1.0", '"1"', "true"]),
        (["a", "a "], ['"a"', '"a "']),
        (["x" * 500 + "a", "x" * 500 + "b"], ["…" + "x" * 30 + "a", "…" + "x" * 30 + "b"]),
    ],
)
def test_values_use_the_shortest_format_that_distinguishes_them(values, texts):
    assert rows.format_distinct_values(values) == texts


def test_a_null_parameter_differs_from_none_and_a_dotted_name_from_a_nested_one():
    sides = [rows.flatten_values({"a": None, "b.c": 1}), rows.flatten_values({"b": {"c": 1}})]
    summaries = [(row.name, row.differs, row.texts) for row in rows.build_diff_section("", sides, None).rows]
    assert summaries == [("a", True, ("null", None)), ("b.c", True, ("1", None)), ("b.c", True, (None, "1"))]


@given(st.floats(), st.integers(1, 10**12), st.lists(st.text(" \n1a") | st.integers(0, 2) | st.booleans()))
def test_only_equal_values_have_the_same_text(number, ulp_count, others):
    values = [number, number + ulp_count * math.ulp(number), number, *others]
    texts = [" ".join(text.split()) for text in rows.format_distinct_values(values)]
    assert [texts.index(normalized_text) for normalized_text in texts] == [
        list(map(repr, values)).index(repr(v)) for v in values
    ]


@given(st.text("ab\n\f", max_size=60), st.text("ab\n\f", max_size=60))
def test_applying_a_patch_reproduces_the_new_text(before, after):
    before, after = f"old\n{before}", f"new\n{after}"
    old_lines, patched, line_index, last_marker = before.replace("\n", "\n\0").split("\0"), "", 0, ""
    for line in patches.compute_hunks(before, after):
        if line[0] == "@":
            start = int(line[4:].partition(" ")[0].partition(",")[0]) - 1
            patched, line_index = patched + "".join(old_lines[line_index:start]), start
        elif line[0] == "\\":
            patched = patched if last_marker == "-" else patched[:-1]
        else:
            patched, line_index, last_marker = (
                patched + f"{line[1:]}\n" * (line[0] != "-"),
                line_index + (line[0] != "+"),
                line[0],
            )
    assert patched + "".join(old_lines[line_index:]) == after
