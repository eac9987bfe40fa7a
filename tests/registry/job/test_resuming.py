"""A job resumes from its last snapshot, records each row once, and inherits the snapshot's file reads."""

import json
import os
import random
import signal
import textwrap
import time
from contextlib import suppress

import pytest

from registry.errors import CheckError
from registry.store import resume_snapshots
from registry.store.store import Store
from tests.lab import Lab, wait_until
from tests.registry import projects, toy
from tests.registry.execution.test_kills import KILL_COUNT
from tests.registry.execution.timeouts import expire_timeout_when
from tests.registry.execution.worker.test_looks import SECRET, collect_visible_text, export_archive_text
from tests.registry.inline import run_jobs_inline
from tests.registry.projects import READ_TEST

# The script tests for the stop file with `os.path.exists`, which is not traced as a read.
COUNTING_SCRIPT = """
import multiprocessing, os, signal, subprocess, sys, time
import sealbook

def stop(step):
    if os.path.exists(f"stop-{{step}}"):
        os.remove(f"stop-{{step}}")
        {stop}

def count(job):
    job = job or sealbook.current_job()
    job.log({{"size": 7}})
    state = job.workdir / "step"
    for step in range(int(state.read_text()) + 1 if job.resumed else 0, 4):
        job.log({{"loss": 1 / (step + 1), "bad": float("nan")}}, step=step)
        job.trial({{"n": step}}, {{"v": step}})
        job.file(f"f{{step}}", b"x")
        with open("steps.log", "a") as log:
            log.write(str(step))
        stop(step)
        state.write_text(str(step))
        job.snapshot()

def in_child(method, target, job):
    child = multiprocessing.get_context(method).Process(target=target, args=(job,))
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError("the child failed")

def work(job):
{work}

if __name__ == "__main__":
    count(None)
"""


def write_counting_stage(
    lab, work="count(job)", stop='raise RuntimeError("stopped")', settings="", stops=(2,)
):
    protocol = toy.write_one_stage(lab, "pass", settings, data=True)
    lab.write("one.py", COUNTING_SCRIPT.format(work=textwrap.indent(work, "    "), stop=stop))
    for step in stops:
        lab.write(f"stop-{step}", "")
    return protocol


def read_executed_steps(lab):
    return (lab.directory / "steps.log").read_text()


def list_snapshot_files(lab):
    return sorted(path for path in lab.store.glob("snapshots/**/*") if path.is_file())


def assert_counted_once(lab):
    assert lab.column("SELECT step FROM metrics WHERE name = 'loss' ORDER BY step") == [0, 1, 2, 3]
    assert lab.column("SELECT value FROM metrics WHERE name = 'bad'") == [None] * 4
    assert lab.column("SELECT value FROM metrics WHERE name = 'size'") == [7]
    assert lab.column("SELECT value FROM trials ORDER BY number") == [0, 1, 2, 3]
    assert sorted(lab.column("SELECT name FROM files")) == ["f0", "f1", "f2", "f3"]
    assert not list_snapshot_files(lab)
    lab.ok("audit")


def run_expecting_failure(lab, *arguments):
    result = lab.call("run", *arguments)
    assert result.code == 1, result.text
    return result.text


def retry_expecting_success(lab, *arguments):
    result = lab.call("run", *arguments, "--retry")
    assert result.code == 0, result.text
    return result.text


def test_each_retry_resumes_from_the_last_snapshot(any_lab):
    protocol = write_counting_stage(any_lab, stops=(1, 3))
    with run_jobs_inline():
        run_expecting_failure(any_lab, protocol)
        assert "is restoring the snapshot of attempt 1" in run_expecting_failure(any_lab, protocol, "--retry")
        assert len(list_snapshot_files(any_lab)) == 1
        assert "is restoring the snapshot of attempt 2" in retry_expecting_success(any_lab, protocol)
    assert read_executed_steps(any_lab) == "01" + "123" + "3"
    assert_counted_once(any_lab)
    assert not any_lab.sql("SELECT * FROM reads")


def test_an_attempt_that_takes_no_snapshot_keeps_the_earlier_one(lab):
    protocol = write_counting_stage(lab)
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        lab.write("stop-2", "")
        run_expecting_failure(lab, protocol, "--retry")
        retry_expecting_success(lab, protocol)
    assert read_executed_steps(lab) == "012" + "2" + "23"
    assert_counted_once(lab)


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["os.kill(os.getpid(), signal.SIGKILL)", 'os.mkdir("late"), signal.pause()'])
def test_a_job_resumes_after_a_kill_or_a_timeout(lab, stop):
    protocol = write_counting_stage(lab, stop=stop, settings="timeout = 600")
    with expire_timeout_when((lab.directory / "late").exists):
        assert ("past its timeout" if "late" in stop else "SIGKILL") in run_expecting_failure(lab, protocol)
    with run_jobs_inline():
        retry_expecting_success(lab, protocol)
    assert read_executed_steps(lab) == "01223"
    assert_counted_once(lab)


@pytest.mark.usefixtures("inline_jobs")
def test_a_script_resumes(lab):
    protocol = write_counting_stage(lab)
    lab.edit(protocol, "one.py:work", "one.py")
    run_expecting_failure(lab, protocol)
    retry_expecting_success(lab, protocol)
    assert read_executed_steps(lab) == "01223"
    assert_counted_once(lab)


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        'job.log({"own": 1})\nin_child("fork", count, job)',
        'job.log({"own": 1})\nin_child("spawn", count, job)\njob.workdir',
        'if not job.resumed:\n    job.log({"own": 1})\n'
        "subprocess.run([sys.executable, __file__], check=True)",
        'in_child("fork", lambda job: job.log({"own": 1}), job)\ncount(job)',
        'if not job.resumed:\n    in_child("fork", lambda job: job.log({"own": 1}), job)\n'
        '    job.log({"size": 7})\njob.log = lambda v, step=None, log=job.log: step is None or log(v, step)\n'
        "count(job)",
    ],
    ids=["parent never asks", "parent asks last", "parent asks first", "child before", "child after"],
)
@pytest.mark.usefixtures("inline_jobs")
def test_a_snapshot_covers_the_rows_of_every_process(lab, work):
    protocol = write_counting_stage(lab, work)
    run_expecting_failure(lab, protocol)
    retry_expecting_success(lab, protocol)
    assert read_executed_steps(lab) == "01223"
    assert lab.column("SELECT value FROM metrics WHERE name = 'own'") == [1]
    assert_counted_once(lab)


def test_each_job_of_a_group_has_a_separate_snapshot(lab):
    work = """
for own in job:
    own.log({"resumed": own.resumed and int((own.workdir / "seed").read_text())})
    if own.params["seed"] < 3:
        (own.workdir / "seed").write_text(str(own.params["seed"]))
        own.snapshot()
stop(2)
"""
    protocol = write_counting_stage(lab, work, settings="grid.seed = [1, 2, 3]\ntogether = 3")
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        retry_expecting_success(lab, protocol)
    rows = lab.sql("SELECT seed, value FROM metrics ORDER BY seed, value")
    assert [tuple(row.values()) for row in rows] == [(1, 0), (1, 1), (2, 0), (2, 2), (3, 0)]
    assert not list_snapshot_files(lab)


def test_a_job_that_never_accesses_resumed_or_workdir_restarts(lab):
    work = 'for step in range(4):\n    job.log({"loss": 1}, step)\n    stop(step)\n    job.snapshot()'
    protocol = write_counting_stage(lab, work)
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        retry_expecting_success(lab, protocol)
    assert lab.column("SELECT step FROM metrics ORDER BY step") == [0, 1, 2, 3]


def test_the_same_named_row_counts_once_when_it_is_recorded_again(lab):
    work = 'job.resumed\njob.policy("cut", 3)\njob.file("a", b"a")\njob.snapshot()\nstop(2)'
    protocol = write_counting_stage(lab, work)
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        retry_expecting_success(lab, protocol)
    assert lab.column("SELECT name FROM policies") == ["cut"]
    assert lab.column("SELECT name FROM files") == ["a"]


@pytest.mark.parametrize(
    ("corrupt_snapshot", "expected_message"),
    [
        (lambda path: path.unlink(), "no snapshot of an earlier attempt was found"),
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "the snapshot of attempt 1 is damaged"),
        (lambda path: path.write_bytes(b"?" * 99 + path.read_bytes()[99:]), "attempt 1 is damaged"),
    ],
    ids=["missing", "cut short", "overwritten"],
)
def test_a_job_restarts_if_its_snapshot_is_missing_or_corrupt(lab, corrupt_snapshot, expected_message):
    protocol = write_counting_stage(lab)
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        corrupt_snapshot(*list_snapshot_files(lab))
        assert expected_message in retry_expecting_success(lab, protocol)
    assert read_executed_steps(lab) == "0120123"
    assert_counted_once(lab)


def test_an_attempt_that_has_lost_its_lease_takes_no_snapshot(lab):
    expire = (
        "with sealbook.current_job()._running.registry.db.write() as db: "
        'db.exec_driver_sql("UPDATE lease SET expires_at = 0"); '
        '__import__("registry.attempts.lifecycle").attempts.lifecycle.record_lost_attempts(db)'
    )
    protocol = write_counting_stage(lab, stop=expire)
    with run_jobs_inline():
        lab.call("run", protocol)
        retry_expecting_success(lab, protocol)
    assert read_executed_steps(lab) == "01223"
    assert_counted_once(lab)


FIRST_ATTEMPT_READ_BODY = (
    'if not job.resumed:\n    open("rate.txt").read()\njob.log({"n": 1})\njob.snapshot()\nstop(2)'
)


def test_changing_a_file_that_an_earlier_attempt_read_makes_the_finished_job_stale(lab):
    protocol = write_counting_stage(lab, FIRST_ATTEMPT_READ_BODY)
    lab.write("rate.txt", "1")
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        lab.write("stop-2", "")
        run_expecting_failure(lab, protocol, "--retry")
        assert "is restoring the snapshot of attempt 2" in retry_expecting_success(lab, protocol)
        assert "Jobs: 0 run" in retry_expecting_success(lab, protocol)
        lab.write("rate.txt", "2")
        assert "rate.txt" in lab.ok("plan", protocol)
        assert "Jobs: 1 run" in retry_expecting_success(lab, protocol)
    lab.ok("audit")


@pytest.mark.parametrize("name", ["rate.txt", "shards/new.txt"])
def test_a_job_restarts_if_a_file_has_changed_since_the_snapshot(lab, name):
    protocol = write_counting_stage(lab, FIRST_ATTEMPT_READ_BODY, settings='files = ["shards"]')
    lab.write("rate.txt", "1")
    lab.write("shards/old.txt", "1")
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        lab.write(name, "2")
        assert f"starts afresh, because {name} changed after the snapshot" in retry_expecting_success(
            lab, protocol
        )
    assert len(lab.sql("SELECT * FROM metrics")) == 1 and not list_snapshot_files(lab)


def test_a_log_or_a_config_that_the_job_rewrites_does_not_stop_it_from_resuming(lab):
    rewrite = 'for name in ("notes.txt", "config.json"):\n    text = open(name).read()\n'
    rewrite += '    with open(name, "w") as file:\n        file.write(text.strip() + "\\n")\n'
    protocol = write_counting_stage(lab, rewrite + "count(job)")
    lab.write("notes.txt", "a")
    lab.write("config.json", "{}")
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        lab.write("notes.txt", "b")
        retry_expecting_success(lab, protocol)
        assert read_executed_steps(lab) == "01223"
        assert "Jobs: 0 run" in retry_expecting_success(lab, protocol)
        lab.write("config.json", '{"rate": 2}')
        assert "config.json" in lab.ok("plan", protocol)


def test_a_file_that_changes_just_after_the_snapshot_is_restored_makes_the_job_stale(lab):
    edit = "subprocess.run(['sh', '-c', 'echo 2 > rate.yaml; touch -d 2001-01-01 rate.yaml'])"
    work = f'if job.resumed:\n    {edit}\nopen("rate.yaml").read()\njob.snapshot()\nstop(2)'
    protocol = write_counting_stage(lab, work)
    lab.write("rate.yaml", "1")
    with run_jobs_inline():
        run_expecting_failure(lab, protocol)
        lab.call("run", protocol, "--retry")
    for text in ("1", "2\n"):
        lab.write("rate.yaml", text)
        assert "rate.yaml" in lab.ok("plan", protocol)


HELD_OUT_BODY = """
secret = 918000 + 273
if not job.resumed:
{first}
    (job.workdir / str(secret)).write_text(str(secret))
    job.log({{"accuracy": float(secret)}})
    job.snapshot()
print(*os.listdir(job.workdir))
if os.path.exists("stop"):
    raise ValueError(secret)
"""


def test_a_held_out_snapshot_is_hidden_and_exposes_the_attempt_that_resumes(lab):
    first_attempt_body = textwrap.indent(READ_TEST, "    ")
    projects.write_project(lab, evaluate=HELD_OUT_BODY.format(first=first_attempt_body))
    lab.write("stop", "")
    with run_jobs_inline():
        output = run_expecting_failure(lab, "p.toml", "--open") + run_expecting_failure(
            lab, "p.toml", "--open", "--retry"
        )
        assert "is restoring the snapshot" in output
        assert SECRET not in output + collect_visible_text(lab) + export_archive_text(lab)
        assert SECRET.encode() not in list_snapshot_files(lab)[0].read_bytes()
        (lab.directory / "stop").unlink()
        assert SECRET in retry_expecting_success(lab, "p.toml", "--open")
    assert lab.column("SELECT value FROM metrics WHERE name = 'accuracy'") == [int(SECRET)]
    assert projects.get_audited_standing(lab)[0] == "confirmatory"


@pytest.mark.parametrize(
    ("text_at_retry", "standing"), [("edited", "exploratory"), ("frozen", "confirmatory")]
)
def test_a_snapshot_cannot_hide_an_edit_that_came_after_the_opening(lab, text_at_retry, standing):
    """Once the frozen text is restored, the snapshot that was taken with the edited text is not used."""
    first_attempt_body = textwrap.indent(READ_TEST + 'value = len(open("cut.txt").read())', "    ")
    projects.write_project(
        lab, evaluate='1 / (not os.path.exists("early"))' + HELD_OUT_BODY.format(first=first_attempt_body)
    )
    for name, text in {"early": "", "stop": "", "cut.txt": "frozen"}.items():
        lab.write(name, text)
    with run_jobs_inline():
        run_expecting_failure(lab, "p.toml", "--open")
        (lab.directory / "early").unlink()
        lab.write("cut.txt", "edited")
        run_expecting_failure(lab, "p.toml", "--open", "--retry")
        (lab.directory / "stop").unlink()
        lab.write("cut.txt", text_at_retry)
        assert ("starts afresh" in retry_expecting_success(lab, "p.toml", "--open")) == (
            text_at_retry == "frozen"
        )
    assert projects.get_audited_standing(lab)[0] == standing


def save_test_snapshot(store, directory):
    with resume_snapshots.write_snapshot(store, "r/1") as writer:
        writer.add_directory(directory, lambda name, file: [file.read()])
        writer.add_metadata({"n": 1})


def restore_test_snapshot(store, directory):
    directory.mkdir()
    with resume_snapshots.open_snapshot(store, "r/1") as reader:
        reader.extract_directory(directory)
        return reader.read_metadata()


def test_a_directory_is_restored_with_its_symlinks_modes_and_mtimes(tmp_path):
    store, old, new = Store(str(tmp_path / "store")), tmp_path / "old", tmp_path / "new"
    (old / "a/empty").mkdir(parents=True)
    (old / "a/big").write_bytes(content := random.Random(0).randbytes(3_000_000))
    (old / "a/big").chmod(0o750)
    os.utime(old / "a/big", ns=(5, 5))
    (old / "last").symlink_to(old / "a/big")
    os.mkfifo(old / "pipe")
    save_test_snapshot(store, old)
    restore_test_snapshot(store, new)
    assert sorted(str(path.relative_to(new)) for path in new.rglob("*")) == ["a", "a/big", "a/empty", "last"]
    assert (new / "last").resolve() == new / "a/big" and (new / "last").read_bytes() == content
    assert ((status := (new / "a/big").stat()).st_mode & 0o777, status.st_mtime_ns) == (0o750, 5)


def test_a_corrupt_snapshot_byte_is_detected_or_does_not_affect_the_restore(tmp_path):
    store, old = Store(str(tmp_path / "store")), tmp_path / "old"
    old.mkdir()
    (old / "state").write_text("12345")
    save_test_snapshot(store, old)
    (path,) = tmp_path.glob("store/**/*.zip")
    original_bytes = path.read_bytes()
    for offset in range(len(original_bytes)):
        path.write_bytes(
            original_bytes[:offset] + bytes([original_bytes[offset] ^ 0x81]) + original_bytes[offset + 1 :]
        )
        with suppress(CheckError):
            assert restore_test_snapshot(store, tmp_path / str(offset)) == {"n": 1}
            assert (tmp_path / str(offset) / "state").read_text() == "12345"


TRAINING_SCRIPT = """
import os
import torch

def work(job):
    torch.manual_seed(0)
    x, y = torch.randn(256, 20), torch.randint(3, (256,))
    layers = [torch.nn.Linear(20, 256), torch.nn.ReLU(), torch.nn.Dropout(0.2), torch.nn.Linear(256, 3)]
    model = torch.nn.Sequential(*layers)
    optimiser, first = torch.optim.Adam(model.parameters()), 0
    if job.resumed:
        state = torch.load(job.workdir / "state.pt")
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        torch.set_rng_state(state["random"])
        first = state["epoch"] + 1
    with open("started.log", "a") as log:
        print(f"[{os.getpid()}, {first}]", file=log)
    for epoch in range(first, job.params["epochs"]):
        for batch in torch.randperm(256).split(64):
            optimiser.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(x[batch]), y[batch])).backward()
            optimiser.step()
        job.log({"loss": loss.item()}, step=epoch)
        state = {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "epoch": epoch}
        torch.save(state | {"random": torch.get_rng_state()}, job.workdir / "state.pt")
        job.snapshot()
    while os.path.exists("hold"):
        __import__("time").sleep(0.01)
    job.checkpoint("final", model.state_dict())
"""


def create_training_lab(directory):
    lab = Lab(directory)
    protocol = toy.write_one_stage(lab, "pass", f"params.epochs = {6 * KILL_COUNT + 10}")
    lab.write("one.py", TRAINING_SCRIPT)
    return lab, protocol


def read_attempt_starts(lab):
    """Return the process ID and the first epoch of each attempt."""
    path = lab.directory / "started.log"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def read_metrics_and_checkpoints(lab):
    return lab.sql("SELECT step, value FROM metrics ORDER BY step"), lab.column(
        "SELECT sha256 FROM checkpoints"
    )


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.usefixtures("one_core")
def test_killed_training_ends_with_the_weights_and_metrics_of_an_uninterrupted_run(tmp_path):
    reference_lab, protocol = create_training_lab(tmp_path / "unbroken")
    retry_expecting_success(reference_lab, protocol)
    lab, _ = create_training_lab(tmp_path / "killed")
    rng = random.Random(0)
    lab.write("hold", "")  # so that no attempt can finish before its kill
    for kill_index in range(KILL_COUNT):
        with lab.spawn("run", protocol, "--retry") as process:
            pid, _ = wait_until(lambda n=kill_index: read_attempt_starts(lab)[n:])[0]
            time.sleep(rng.uniform(0, 0.15))
            os.kill(pid, signal.SIGKILL)
            if rng.random() < 0.5:  # simulate a power failure: no process records the attempt's end
                process.kill()
            process.communicate()
    (lab.directory / "hold").unlink()
    retry_expecting_success(lab, protocol)
    first_epochs = [first_epoch for _, first_epoch in read_attempt_starts(lab)]
    assert first_epochs == sorted(first_epochs) and first_epochs[-1] > 0
    assert read_metrics_and_checkpoints(lab) == read_metrics_and_checkpoints(
        reference_lab
    ) and not list_snapshot_files(lab)
    lab.ok("audit")
    print(f"survived {KILL_COUNT} kills, and began at the epochs {first_epochs}")
