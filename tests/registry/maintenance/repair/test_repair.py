import json
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

from registry import progress
from registry.db import schema
from registry.maintenance.repair import jobs
from tests.lab import Lab, wait_until
from tests.registry import projects, toy
from tests.registry.maintenance.conftest import (
    capture_recorded_state,
    find_stored_path,
    flip_bit,
    read_stored_files,
    run_study,
    write_study,
)

# For each kind of stored file: the arguments that find one, and the source that restores it.
KINDS = {
    "data": (("split", "sha256", "name = 'test'"), "the loader of p"),
    "digests": (("split", "digests_sha256", "name = 'test'"), "the split's data"),
    "source": (("source_file", "sha256", "path = 'train.py'"), "train.py"),
    "kept source": (("kept_file",), "cut.txt"),
    "snapshot": (("snapshot",), "the project's files"),
    "arrays": (("score", "arrays_sha256"), "running job 3 (p: evaluate) again"),
    "weights": (("checkpoint",), "(p: train seed=1) again"),
    "file": (("saved_file",), "(p: train seed=1) again"),
}
RANDOM_STAGE = 'job.save("noise", {"x": np.random.default_rng().random(3)})\njob.result("r", {1: 1.0})'
# While the file at $HOLD exists, the job creates a marker with its PID and blocks.
BLOCKING_STAGE = """
hold = pathlib.Path(os.environ["HOLD"])
if hold.exists():
    os.mkdir(f"{hold}-{os.getpid()}")
while hold.exists():
    time.sleep(0.02)
job.save("numbers", {"x": np.arange(job.params["n"])})
"""


def run_repair(lab, *args, expected_code=0):
    result = lab.call("repair", *args, "--format", "json")
    assert result.code == expected_code, result.text
    return json.loads(result.out)


def test_every_kind_of_stored_file_is_tried():
    assert {kind.split()[-1] for kind in KINDS} == {column.holds for column in schema.STORED_COLUMNS}


@pytest.mark.parametrize("damage", [Path.unlink, flip_bit])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("inline_reruns")
def test_a_lost_or_changed_file_is_restored_and_nothing_else_changes(opened_lab, kind, damage):
    before, files = capture_recorded_state(opened_lab), read_stored_files(opened_lab)
    damage(path := find_stored_path(opened_lab, *KINDS[kind][0]))
    assert opened_lab.call("audit").code == 1
    (row,) = run_repair(opened_lab)
    assert (row["sha256"], row["was"]) == (path.name, "changed" if damage is flip_bit else "missing")
    assert row["from"].endswith(KINDS[kind][1])
    assert (capture_recorded_state(opened_lab), read_stored_files(opened_lab)) == (before, files)


def test_a_wiped_store_is_restored_in_job_order_and_shows_no_held_out_output(any_lab, request):
    if any_lab.is_postgres:  # the SQLite case covers the worker processes
        request.getfixturevalue("inline_reruns")
    lab = run_study(write_study(any_lab), "p.toml", "--open")
    before, files = capture_recorded_state(lab), read_stored_files(lab)
    shutil.rmtree(lab.store)
    if lab.is_postgres:  # A Postgres registry refuses an empty store, which might be the wrong one.
        assert lab.call("repair").code == 3
        (lab.store / min(files)[:2]).mkdir(parents=True)
        (lab.store / min(files)[:2] / min(files)).touch()
    paths_before = sorted(lab.store.rglob("*"))
    planned = run_repair(lab, "--dry-run")
    assert {row["sha256"] for row in planned} == set(files)
    assert sorted(lab.store.rglob("*")) == paths_before
    result = lab.call("repair")
    assert result.code == 0, result.text
    assert "held-out mean" not in result.text
    assert (capture_recorded_state(lab), read_stored_files(lab)) == (before, files)


def test_an_intact_registry_is_not_modified(opened_lab):
    assert "none is lost or damaged" in opened_lab.ok("repair")
    assert run_repair(opened_lab, "p") == []


def test_copies_are_preferred_and_a_damaged_copy_is_skipped(opened_lab, tmp_path):
    opened_lab.ok("export", "-o", tmp_path / "all.zip", "--with-data")
    shutil.copytree(opened_lab.directory / ".sealbook", tmp_path / "backup")
    weights, data = find_stored_path(opened_lab, "checkpoint"), find_stored_path(opened_lab, "split")
    flip_bit(tmp_path / "backup" / "artifacts" / weights.relative_to(opened_lab.store))
    weights.unlink(), data.unlink()
    from_options = ["--from", tmp_path / "backup", "--from", tmp_path / "all.zip"]
    assert {row["outcome"] for row in run_repair(opened_lab, *from_options, "--dry-run")} == {"found"}
    assert not weights.exists()
    origins = {row["holds"]: Path(row["from"]).name for row in run_repair(opened_lab, *from_options)}
    assert origins == {"weights": "all.zip", "data": "backup"}
    opened_lab.ok("audit")


def test_a_file_is_restored_from_the_cache_of_a_remote_store(lab, inline_jobs):
    import fsspec

    lab.env["SEALBOOK_STORE"] = f"memory://{lab.directory.name}"
    write_study(lab).ok("run", "p.toml", "--open")
    name = find_stored_path(lab, "checkpoint").relative_to(lab.store)
    fsspec.filesystem("memory").rm(f"/{lab.directory.name}/{name}")
    assert [row["from"] for row in run_repair(lab)] == ["this host's cache"]
    lab.ok("audit")


@pytest.mark.parametrize("source", ["nowhere.zip", "p.toml", "other.zip", "empty", "s3://me:secret@bucket"])
def test_a_source_that_is_no_archive_or_store_is_refused(opened_lab, source):
    (opened_lab.directory / "empty").mkdir()
    zipfile.ZipFile(opened_lab.directory / "other.zip", "w").close()
    result = opened_lab.call("repair", "--from", source)
    assert (result.code, "--from" in result.err, "secret" in result.err) == (2, True, False)


def test_an_empty_directory_is_not_accepted_as_the_store(opened_lab, tmp_path):
    elsewhere = Lab(opened_lab.directory)
    elsewhere.env["SEALBOOK_STORE"] = str(tmp_path)
    assert elsewhere.call("repair").code == 3
    assert list(tmp_path.iterdir()) == []


def test_edited_source_is_restored_from_git_and_crlf_line_endings_are_tolerated(opened_lab):
    projects.commit_all(opened_lab)
    opened_lab.edit("train.py", "+ cut", "- cut")
    data = opened_lab.directory / "data.py"
    data.write_bytes(data.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("train.py", "data.py"):
        find_stored_path(opened_lab, "source_file", where=f"path = '{name}'").unlink()
    origins = {row["what"]: row["from"] for row in run_repair(opened_lab)}
    assert origins["the source train.py"].startswith("train.py in the git commit")
    assert origins["the source data.py"] == str(data)
    opened_lab.ok("audit")


def test_a_snapshot_is_restored_despite_new_files_and_recorded_edits(opened_lab):
    opened_lab.write("paper/draft.tex", "Later.")
    opened_lab.edit("train.py", "+ cut", "- cut")
    find_stored_path(opened_lab, "snapshot").unlink()
    assert [row["outcome"] for row in run_repair(opened_lab)] == ["restored"]


def test_data_comes_from_the_stored_loader_with_the_path_that_it_had(lab):
    lab.write("src/load.py", 'def load(path):\n    return {"train": {"x": [int(open(path).read())]}}\n')
    lab.write("work.py", "def work(job):\n    pass\n")
    stage = '[[stage]]\nname = "work"\nrun = "work.py:work"'
    lab.write("s.toml", f'name = "s"\ndata = {{ load = "src/load.py:load" }}\n{stage}')
    for number in ("1", "2"):
        run_study(lab, "s.toml", "--data", lab.write(f"{number}.txt", number))
    lab.write("src/load.py", "raise SystemExit")
    for version in (1, 2):
        find_stored_path(lab, "split", where=f"version_id = {version}").unlink()
    lab.write("2.txt", "3")
    restored, lost = run_repair(lab, expected_code=1)
    assert (restored["from"], lost["studies"]) == ("the loader of s", "s")
    assert "is not the same" in lost["why"]


@pytest.mark.usefixtures("inline_reruns")
def test_unrestorable_files_are_listed_with_their_dependents(lab):
    after = '[[stage]]\nname = "after"\nrun = "after.py:after"\nneeds = ["work"]'
    lab.write(
        "after.py", 'def after(job):\n    job.save("more", {"x": job.input("work").load("noise")["x"] + 1})'
    )
    run_study(lab, toy.write_one_stage(lab, RANDOM_STAGE, more=after))
    run_study(lab, toy.write_one_stage(lab, "pass", name="unrelated"))
    files = read_stored_files(lab)
    lost = [find_stored_path(lab, "saved", where=f"job_id = {n}") for n in (1, 2)]
    for path in lost:
        path.unlink()
    result = lab.call("repair")
    assert result.code == 1
    for expected_text in (
        f"Not restored: the arrays of job 1 (saved), which is missing ({lost[0].name}).",
        "made other bytes when it ran again",
        "it needs the arrays of job 1 (saved), which is lost too",
        "Studies that rest on it: one\n  Jobs that rest on it: 1, 2\n  Results that rest on it: r (#1)",
    ):
        assert expected_text in result.out
    assert read_stored_files(lab).keys() == files.keys() - {path.name for path in lost}
    assert run_repair(lab, "unrelated") == []


def test_a_held_out_job_is_not_run_with_a_changed_file(opened_lab):
    opened_lab.write("margin.py", "MARGIN = 30\nopen('ran', 'w')\n")
    find_stored_path(opened_lab, "score", "arrays_sha256").unlink()
    (row,) = run_repair(opened_lab, "--rerun", expected_code=1)
    assert "margin.py (changed)" in row["why"]
    assert not (opened_lab.directory / "ran").exists()


@pytest.mark.usefixtures("inline_reruns")
def test_priced_long_and_overwriting_jobs_require_the_rerun_flag(lab, monkeypatch):
    lab.ok("budget", "set", "cloud", "--cap", "30", "--hourly", "2")
    body = 'job.save("a", {"x": [1]})\npathlib.Path("out.txt").write_text("the job\'s")'
    run_study(lab, toy.write_one_stage(lab, body, "timeout = 600"), "--budget", "cloud")
    before = capture_recorded_state(lab)
    lab.write("out.txt", "mine")
    find_stored_path(lab, "saved").unlink()
    monkeypatch.setattr(jobs, "AUTO_RERUN_SECONDS", 0)
    (row,) = run_repair(lab, expected_code=1)
    for expected_text in ('priced budget "cloud"', "changed since: out.txt", "It took", "Add --rerun"):
        assert expected_text in row["why"]
    assert (lab.directory / "out.txt").read_text() == "mine"
    result = lab.call("repair", "--rerun")
    assert (result.code, 'priced budget "cloud"' in result.err) == (0, True)
    assert (capture_recorded_state(lab), (lab.directory / "out.txt").read_text()) == (before, "mine")


@pytest.mark.usefixtures("inline_reruns")
def test_a_refused_rerun_does_not_count_towards_the_automatic_time_limit(lab, monkeypatch):
    run_study(
        lab, toy.write_one_stage(lab, 'job.save("a", {"x": [job.params["x"]]})', "grid = { x = [1, 2] }")
    )
    for job_id in (1, 2):
        find_stored_path(lab, "saved", where=f"job_id = {job_id}").unlink()
    monkeypatch.setattr(jobs.OriginalRun, "seconds", jobs.AUTO_RERUN_SECONDS)
    monkeypatch.setattr(jobs, "_get_refusal_reason", mock.Mock(side_effect=["was refused", None]))
    run_repair(lab, expected_code=1)
    assert [find_stored_path(lab, "saved", where=f"job_id = {n}").exists() for n in (1, 2)] == [False, True]


@pytest.mark.usefixtures("inline_reruns")
def test_code_known_only_from_an_archive_requires_the_rerun_flag(lab, tmp_path_factory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        run_study(lab, toy.write_one_stage(lab, 'job.save("a", {"x": [1]})', data=True))
    reviewer = Lab(tmp_path_factory.mktemp("reviewer"))
    lab.ok("export", "-o", reviewer.directory / "paper.zip", "--with-data")
    reviewer.ok("import", "paper.zip")
    shutil.rmtree(lab.directory)
    find_stored_path(reviewer, "saved").unlink(), find_stored_path(reviewer, "split").unlink()
    assert ["never run on this host" in row["why"] for row in run_repair(reviewer, expected_code=1)] == [
        True,
        True,
    ]
    run_repair(reviewer, "--rerun")
    reviewer.ok("audit")


@pytest.mark.usefixtures("inline_reruns")
def test_files_omitted_from_an_archive_are_not_damage_and_are_restored_from_another(opened_lab, lab):
    opened_lab.ok("export", "-o", lab.directory / "thin.zip", "--without-weights")
    opened_lab.ok("export", "-o", lab.directory / "data.zip", "--without-weights", "--with-data")
    lab.ok("import", "thin.zip")
    assert run_repair(lab) == []
    assert {row["holds"] for row in run_repair(lab, "--from", "data.zip")} == {"data", "digests"}
    assert [row["was"] for row in run_repair(lab, "--weights", "p")] == ["left out"] * 2
    assert read_stored_files(lab) == read_stored_files(opened_lab)


@pytest.mark.usefixtures("inline_reruns")
def test_deleted_weights_are_restored_only_with_the_weights_flag(opened_lab):
    weights = find_stored_path(opened_lab, "checkpoint")
    files = read_stored_files(opened_lab)
    opened_lab.ok("gc", "--weights", "p")
    assert (run_repair(opened_lab), weights.exists()) == ([], False)
    find_stored_path(opened_lab, "score", "arrays_sha256").unlink()
    (row,) = run_repair(opened_lab, expected_code=1)
    assert "`sealbook repair --weights p`" in row["why"]
    assert [row["was"] for row in run_repair(opened_lab, "--weights", "p")] == [
        "missing",
        "given up",
        "given up",
    ]
    assert read_stored_files(opened_lab) == files
    opened_lab.ok("audit")


def test_an_opening_lost_in_a_rollback_is_recorded_again(lab, tmp_path_factory):
    backup = tmp_path_factory.mktemp("backup") / "registry.db"
    with run_study(write_study(lab), "p.toml").client() as client:
        client.execute("VACUUM INTO ?", [str(backup)])
    run_study(lab, "p", "--open")
    for path in Path(lab.db).parent.glob("registry.db*"):
        path.unlink()
    shutil.copy(backup, lab.db)
    assert (lab.call("repair", "--dry-run").code, lab.call("audit").code) == (0, 1)
    assert "Put back on record" in lab.call("repair").err
    lab.ok("audit")


def test_progress_is_reported(opened_lab, monkeypatch):
    tasks, task_class = [], progress.Task
    monkeypatch.setattr(
        progress, "Task", lambda *arguments: tasks.append(task_class(*arguments)) or tasks[-1]
    )
    size = (data := find_stored_path(opened_lab, "split")).stat().st_size
    data.unlink()
    run_repair(opened_lab)
    assert [task.completed for task in tasks if task.description.startswith("Restoring the data")] == [size]


@pytest.fixture
def hold_file(lab, tmp_path_factory):
    """The file that blocks `BLOCKING_STAGE`, in a finished study whose two jobs have lost their arrays."""
    hold = tmp_path_factory.mktemp("gate") / "hold"
    lab.env |= {"HOLD": str(hold), "SEALBOOK_CACHE": str(hold.with_name("cache"))}
    run_study(lab, toy.write_one_stage(lab, BLOCKING_STAGE, "grid = { n = [3, 4] }", data=True))
    lab.before = capture_recorded_state(lab), read_stored_files(lab)
    for path in (
        find_stored_path(lab, "split"),
        *(find_stored_path(lab, "saved", where=f"job_id = {n}") for n in (1, 2)),
    ):
        path.unlink()
    hold.touch()
    return hold


def list_blocked_pids(hold):
    return [int(path.name.partition("-")[2]) for path in hold.parent.glob("hold-*")]


def test_a_killed_repair_loses_nothing_and_leaves_no_job_behind(lab, hold_file):
    with lab.spawn("repair") as process:
        (job,) = wait_until(lambda: list_blocked_pids(hold_file))
        process.kill()
    wait_until(lambda: not psutil.pid_exists(job))
    assert read_stored_files(lab).items() < lab.before[1].items()
    hold_file.unlink()
    # The split was restored before the kill.
    assert [row["holds"] for row in run_repair(lab)] == ["arrays", "arrays"]
    assert (capture_recorded_state(lab), read_stored_files(lab)) == lab.before
    assert list(hold_file.with_name("cache").glob("orders/*rerun*")) == []


def test_a_repair_and_a_study_run_concurrently(lab, hold_file):
    protocol = toy.write_one_stage(lab, BLOCKING_STAGE, "params = { n = 5 }", name="beside")
    with lab.spawn("repair") as repair_process:
        wait_until(lambda: list_blocked_pids(hold_file))
        with lab.spawn("run", protocol) as run_process:
            wait_until(lambda: len(list_blocked_pids(hold_file)) == 2)
            assert lab.column("SELECT study FROM attempts WHERE status = 'running'") == ["beside"]
            hold_file.unlink()
            outputs = [process.communicate()[0] for process in (repair_process, run_process)]
    assert (repair_process.returncode, run_process.returncode) == (0, 0), outputs
    assert lab.column("SELECT status FROM attempts") == ["done"] * 3
    assert read_stored_files(lab).items() > lab.before[1].items()
    lab.ok("audit")
