"""Data that release 2 stored on Python 3.11, for features that release 1 did not have."""

import pytest

from tests.registry.inline import run_jobs_inline
from tests.releases.fixtures import RELEASE_2, transpose_table
from tests.releases.labs import list_origins
from tests.releases.resuming import count_remaining_jobs, run_study


@pytest.fixture
def lab(labs):
    return labs.create_copy(RELEASE_2)


@pytest.fixture
def read_only_lab(labs):
    return labs.get_read_only(RELEASE_2)[0]


def test_the_audit_recomputes_every_claim_and_certificate(read_only_lab):
    """`amended` has every statistic, with groups. The other checks are in test_registries.py."""
    checks = {check["check"]: check for check in read_only_lab.json("audit", "amended")}
    claims = [
        row
        for row in transpose_table(RELEASE_2.recorded["sqlite"]["views"]["claims"])
        if row["study"] == "amended"
    ]
    assert checks["Claims"]["ok"] and checks["Claims"]["checked"] >= len(claims) == 10
    assert checks["Certificates"]["ok"] and checks["Certificates"]["checked"] >= 2


@pytest.mark.parametrize(
    ("old", "new", "changed_stages"),
    [
        ("for k in (3, 4)", "for k in (2, 4)", {"fit", "evaluate"}),
        ("for k in range(4))", "for k in range(5))", {"count_squares"}),
        ("{k % 2 for k", "{k % 3 for k", set()),
        ('("fit", "zero")', '("fit", "none")', set()),
    ],
)
def test_an_edit_to_a_comprehension_reruns_only_the_stages_that_use_it(lab, old, new, changed_stages):
    lab.edit("python_opened.py", old, new)
    remaining = count_remaining_jobs(lab, "python_opened.py", "--open")
    assert {stage for stage, job_count in remaining.items() if job_count} == changed_stages


def test_a_near_duplicate_remark_is_what_unicode_14_gives(lab):
    """`generate_texts` in 2/make.py has 9 near-duplicates by the tables of Python 3.11."""
    with run_jobs_inline():
        lab.ok("run", "texts_frozen.toml", "--open")
    query = "SELECT study, standing, remarks FROM results WHERE name = 'length' ORDER BY study"
    assert [tuple(row.values()) for row in lab.sql(query)] == [
        (study, "confirmatory", "9 held-out texts nearly the same as a development text")
        for study in ("texts_frozen", "texts_opened")
    ]


def test_opened_texts_with_characters_newer_than_unicode_14_are_recognised_in_a_new_split(lab):
    """From index 15, every test text has outlined letters, which NFKC maps only since Unicode 16."""
    with run_jobs_inline():
        lab.ok("run", "texts_opened.toml", "--as", "subset", "--set", "data.first_test_index=15", "--open")
    assert lab.sql("SELECT standing, reasons FROM results WHERE study = 'subset'") == [
        {"standing": "exploratory", "reasons": "examples opened 1 time before"}
    ]


def test_repair_recomputes_the_digests_of_texts_with_the_same_hash(lab):
    with lab.client() as client:
        query = """SELECT digests_sha256 FROM split
            WHERE version_id IN (SELECT id FROM study_version WHERE study = 'texts_opened')"""
        deleted = {digest for (digest,) in client.execute(query)}
    for digest in deleted:
        (lab.store / digest[:2] / digest).unlink()
    assert {row["sha256"] for row in lab.json("repair")} == deleted != set()


@pytest.mark.parametrize("origin", list_origins("sqlite", "archive"))
def test_a_stored_file_and_directory_are_copied_out(labs, origin, tmp_path):
    lab, _ = labs.get_read_only(RELEASE_2, origin)
    (job_id,) = lab.column("SELECT job_id FROM jobs WHERE study = 'amended' AND stage = 'search'")
    for name in ("vocabulary.txt", "model"):
        lab.ok("get", job_id, name, "-o", tmp_path / name)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in files} == {
        "vocabulary.txt": "yes\nno\nvielleicht größer\n".encode(),
        "model/config.json": b'{"layers": 2}',
        "model/weights/part 1.bin": bytes(range(256)),
    }


def test_the_notes_and_trials_are_listed(read_only_lab):
    notes = read_only_lab.ok("note", "amended")
    assert notes.count("by researcher") == 2
    assert "The unstable arm diverges with every seed (größe → ∞)." in notes
    assert "The last trial was pruned." in notes
    trials = read_only_lab.json("runs", "amended", "--stage", "search")
    assert sorted(str(row["threshold"]) for row in trials) == ["0.0", "0.3", "0.6", "pruned"]


@pytest.mark.parametrize(
    ("path", "old", "new"), [("settings.json", "0.6", "0.7"), ("prompts/question.txt", "sum", "mean")]
)
def test_an_edit_to_a_tracked_project_file_makes_its_job_stale(lab, path, old, new):
    lab.edit(path, old, new)
    remaining = count_remaining_jobs(lab, "frozen.toml")
    assert (remaining["search"], remaining["train"]) == (1, 0)


@pytest.mark.parametrize(
    ("origin", "first_steps"),
    [
        ("sqlite", [1, 1, 1, 4, 4]),
        ("postgres", [1, 1, 1, 4, 4]),
        ("archive", [1, 1, 1, 1, 1]),  # An archive has no snapshots, so the job starts again.
    ],
)
def test_a_killed_job_resumes_from_its_snapshot(labs, origin, first_steps, tmp_path):
    """The job was killed after the snapshot of step 3. Each step logs the first step of its attempt."""
    lab = labs.create_copy(RELEASE_2, origin)
    with run_jobs_inline():
        study_run = run_study(lab, "unfinished", "unfinished.toml", "--until", "killed")
    assert [(attempt["stage"], attempt["status"]) for attempt in study_run.attempts] == [("killed", "done")]
    query = "SELECT value FROM metrics WHERE stage = 'killed' AND name = :name ORDER BY step"
    assert lab.column(query, name="first_step") == first_steps
    assert lab.column(query, name="loss") == [2.0**-step for step in range(1, 6)]
    assert lab.column(query, name="after_snapshot") == []
    assert lab.column("SELECT value FROM trials WHERE stage = 'killed' ORDER BY number") == [
        2.0**-step for step in range(1, 6)
    ]
    (job_id,) = lab.column("SELECT job_id FROM jobs WHERE stage = 'killed'")
    for step, first_step in enumerate(first_steps, 1):
        lab.ok("get", job_id, f"step-{step}.txt", "-o", tmp_path / str(step))
        assert (tmp_path / str(step)).read_text() == f"from step {first_step}"
