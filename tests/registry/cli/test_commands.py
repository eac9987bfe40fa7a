import csv
import io
import json
import subprocess
import sys

import pytest

from tests.registry import toy

SPECIAL_TEXTS = ["[bold]x[/bold]", "[/closing]", "=1+1", "<script>", ":smile:", "it's; --", "100%s :name"]


@pytest.mark.parametrize("directory", ["demo", "My studies/first try"])
def test_a_new_study_runs_as_it_is(one_core, lab, directory):
    lab.ok("new", directory)
    assert ": clean" in lab.ok("run", directory, "--open")
    assert lab.column("SELECT standing FROM results ORDER BY result_id") == ["confirmatory"] * 2
    edited = lab.write(f"{directory}/train.py", "my work")
    assert lab.call("new", directory).code == 2
    assert edited.read_text() == "my work"


@pytest.mark.parametrize(
    "command",
    [["--help"], ["sql", "SELECT * FROM results"], ["audit"], ["status"], ["results", "toy"], ["studies"]],
    ids=str,
)
def test_read_only_commands_never_import_torch_or_the_studies(populated_registry, command):
    script = (
        f"from registry.cli.app import run_cli\nimport sys\nassert not run_cli({command})\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], env=populated_registry.env, text=True
    ).split()
    assert not {"torch", "runners.depth", "analyses", "alembic"} & set(loaded)
    assert ("scipy" in loaded) is (command[0] == "audit"), "only the audit recomputes intervals"


@pytest.mark.parametrize(
    "command",
    [
        ["studies"],
        ["status"],
        ["results", "toy"],
        ["audit"],
        ["why", "1"],
        ["budget", "show"],
        ["plan", "toy"],
        ["run", "toy"],
        ["sql", "SELECT * FROM jobs"],
    ],
    ids=lambda command: command[0],
)
def test_json_is_a_list_of_objects_alone_and_csv_has_the_same_rows(populated_registry, command):
    records = populated_registry.json(*command)
    table = list(csv.DictReader(io.StringIO(populated_registry.ok(*command, "--format", "csv"))))
    assert records
    assert [list(row) for row in table] == [list(record) for record in records]


def test_what_stages_print_stays_off_standard_output(lab):
    name = toy.write_one_stage(lab, 'print("chatter"); job.result("r", {1: 2})', data=True)
    lab.edit("data.py", "    return", '    print("chatter")\n    return')
    out, err = lab.spawn("run", name, "--format", "json", stderr=subprocess.PIPE).communicate()
    assert [row["estimate"] for row in json.loads(out)] == [2]
    assert err.count("chatter") == 2


def test_users_text_stays_text(any_lab, inline_jobs):
    body = 'job.result(job.params["arm"], {1: 1}, {"k": job.params["arm"]}); job.log({"\\x1b[2J": 1})'
    name = toy.write_one_stage(any_lab, body, f"grid.arm = {json.dumps(SPECIAL_TEXTS)}")
    any_lab.edit(
        name,
        'name = "one"',
        f'name = "one"\nquestion = "{SPECIAL_TEXTS[0]}"\nprimary = ["{SPECIAL_TEXTS[1]}"]',
    )
    output = any_lab.ok("run", name)
    assert all(f"{text} k={text}" in output for text in SPECIAL_TEXTS)
    assert SPECIAL_TEXTS[0] in any_lab.ok("studies")
    assert SPECIAL_TEXTS[1] in any_lab.ok("why", "2")
    assert "\x1b" not in any_lab.ok("sql", "SELECT name FROM metrics")
    assert [
        row["name"] for row in any_lab.json("sql", "SELECT name FROM results ORDER BY result_id")
    ] == SPECIAL_TEXTS
    cells = any_lab.ok("sql", "SELECT name, -1 AS n FROM results WHERE name LIKE '=%'", "--format", "csv")
    assert cells.split() == ["name,n", "'=1+1,-1"]


def test_why_traces_a_result_to_its_source_data_and_cost(populated_registry):
    (result_id,) = populated_registry.column("SELECT result_id FROM results WHERE name = 'gain'")
    output = populated_registry.ok("why", f"#{result_id}", "--all")
    hashes = populated_registry.column("SELECT sha256 FROM splits WHERE split IN ('test', 'validation')")
    hashes += populated_registry.column("SELECT sha256 FROM sources WHERE path IN ('model.py', 'choose.py')")
    expected = [
        "confirmatory in toy",
        "policy best",
        "checkpoint final",
        '7 attempts, reserving $0.70 of "cloud"',
    ]
    assert [text for text in (*expected, *hashes) if text not in output] == []
    assert "certify" not in output


def test_results_lead_with_the_primary_ones_then_the_protocols_tables(lab, inline_jobs):
    name = toy.write_one_stage(lab, 'for i in range(30): job.result(f"r{i}", {1: i})')
    lab.edit(name, 'name = "one"', 'name = "one"\nprimary = ["r29", "r7"]')
    tables = (
        "[[table]]\ntitle = 'Total'\nsql = 'SELECT sum(estimate) AS total FROM results WHERE study = :study'"
    )
    lab.write(
        name, (lab.directory / name).read_text() + tables + "\n[[table]]\ntitle = 'Broken'\nsql = 'SELECT x'"
    )
    lab.ok("run", name)
    output = lab.ok("results", "one")
    assert (
        output.index("r29")
        < output.index("r7")
        < output.index("435")
        < output.index("Broken")
        < output.index("28 more")
    )
    assert "r13" not in output
    assert "r13" in lab.ok("results", "one", "--all")
    assert [row["name"] for row in lab.json("results", name, "--name", "R7")] == ["r7"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["results", "toi"], 'Did you mean "toy"'),
        (["status", "toy@9"], "No study named"),
        (["why", "99999999999999999999"], "no result"),
        (["why", "gain"], "not a result ID"),
        (["audit", "--head", "abc"], "first 12 characters"),
        (["sql", "SELECT nothing FROM results"], "nothing"),
        (["sql", " "], "empty"),
        (["budget", "meter", "clod", "1"], 'Did you mean "cloud"'),
        (["source", "zz"], "0 source files"),
    ],
)
def test_bad_usage_gets_a_message_and_exit_code_2(populated_registry, command, expected):
    result = populated_registry.call(*command)
    assert (result.code, expected in result.err) == (2, True), result.text


def test_the_audit_reports_drift(lab, inline_jobs, monkeypatch):
    toy.write_study(lab).ok("run", "toy.toml", "--until", "train")
    monkeypatch.setattr("registry.job.packages.get_installed_versions", lambda name: {name: "9.9.9"})
    assert "and 9.9.9" in lab.ok("run", "toy", "--open")
