"""An unfinished attempt keeps its metrics, except those logged after an exposure to held-out data."""

import os
import signal
import textwrap
from unittest import mock

import pytest

from registry.attempts import lifecycle
from registry.db import schema
from registry.errors import SealbookError
from registry.execution.worker import metric_recovery
from tests.lab import Lab, wait_until
from tests.registry import projects, toy
from tests.registry.db.test_refusals import assert_statement_refused, build_insert_statement
from tests.registry.execution.worker.test_looks import (
    ASSIGN_SECRET,
    SECRET,
    collect_visible_text,
    export_archive_text,
)
from tests.registry.hosts.job_gate import Gate, wait_for_exit
from tests.registry.inline import run_jobs_inline
from tests.registry.projects import READ_TEST

pytestmark = pytest.mark.slow

# The steps decrease, so that sorting by step cannot reproduce the order of logging.
LOG_50_POINTS = 'for step in range(50, 0, -1): job.log({"loss": step / 2}, step=step)\n'
EXPECTED_CURVE = [(step, step / 2, "finite") for step in range(50, 0, -1)]
LOG_IN_CHILD = """
import subprocess, sys
code = "import sealbook; sealbook.current_job().log({'child': %s}, step=1)"
subprocess.run([sys.executable, "-c", code % VALUE], check=True)
"""


def list_attempt_points(lab, name="loss", attempt=1):
    query = "SELECT step, value, kind FROM attempt_metric WHERE name = :n AND attempt_id = :a ORDER BY seq"
    return [tuple(row.values()) for row in lab.sql(query, n=name, a=attempt)]


def list_attempt_metric_statuses(lab):
    return lab.column("SELECT DISTINCT status FROM attempt_metrics")


def start_gated_run(lab, body, point_count):
    """Start a run and wait for `point_count` logged points. Return the run and its job's PID."""
    gate = Gate(lab.directory)
    run = lab.spawn("run", toy.write_one_stage(lab, body + gate.code))
    ((pid, _),) = gate.wait_for_blocked_jobs(1)
    wait_until(lambda: len(lab.sql("SELECT 1 FROM metrics")) >= point_count)
    return run, pid


def test_a_crash_keeps_every_point_through_a_retry_and_an_archive(any_lab, inline_jobs, tmp_path):
    crash_code = (
        'if not os.path.exists("mended"):\n    job.log({"loss": float("nan")}, step=0)\n    raise ValueError'
    )
    protocol = toy.write_one_stage(any_lab, LOG_50_POINTS + crash_code, 'params = { arm = "wide", seed = 3 }')
    assert any_lab.call("run", protocol).code == 1
    assert list_attempt_points(any_lab) == [*EXPECTED_CURVE, (0, None, "nan")]
    assert any_lab.sql("SELECT * FROM metrics") == []

    any_lab.write("mended", "")
    any_lab.ok("run", protocol, "--retry")
    assert len(any_lab.sql("SELECT * FROM metrics")) == 50
    query = "SELECT * FROM attempt_metrics ORDER BY step"
    rows = any_lab.sql(query)
    assert len(rows) == 51
    assert list(rows[0].values()) == ["one", 1, "work", 1, 1, "failed", "wide", 3, "loss", 0, None, "nan"]

    any_lab.ok("export", "-o", tmp_path / "all.zip")
    (copy := Lab(tmp_path / "copy")).ok("import", tmp_path / "all.zip")
    assert copy.sql(query) == rows
    copy.ok("audit")


def test_each_job_of_a_group_keeps_a_separate_curve_whose_name_is_an_enum(lab):
    body = """
        import enum
        Name = enum.StrEnum("Name", ["loss"])
        for own in job:
            own.log({Name.loss: own.params["seed"]}, step=1)
        time.sleep(0.5)
        for own in job:
            own.log({Name.loss: -own.params["seed"]}, step=2)
        raise ValueError
        """
    result = lab.call("run", toy.write_one_stage(lab, body, "grid = { seed = [1, 2] }\ntogether = 2"))
    assert result.code == 1 and "Exception in thread" not in result.text
    assert [list_attempt_points(lab, attempt=n) for n in (1, 2)] == [
        [(1, n, "finite"), (2, -n, "finite")] for n in (1, 2)
    ]


@pytest.mark.usefixtures("inline_jobs")
def test_a_script_and_its_child_keep_their_points(lab):
    script = (
        "import sealbook\njob = sealbook.current_job()\nVALUE = 7\n"
        + LOG_50_POINTS
        + LOG_IN_CHILD
        + "sys.exit(3)"
    )
    lab.write("train.py", script)
    lab.write("s.toml", 'name = "s"\n[[stage]]\nname = "train"\nrun = "train.py"')
    assert lab.call("run", "s.toml").code == 1
    assert (list_attempt_points(lab), list_attempt_points(lab, "child")) == (
        EXPECTED_CURVE,
        [(1, 7, "finite")],
    )


@pytest.mark.usefixtures("inline_jobs")
def test_a_childs_points_are_stored_once_if_the_job_fails_while_merging_them(lab):
    duplicate_policy_code = """
        job.policy("p", {"a": 1})
        code = "import sealbook; sealbook.current_job().policy('p', {'a': 2})"
        subprocess.run([sys.executable, "-c", code], check=True)
        """
    result = lab.call(
        "run", toy.write_one_stage(lab, "VALUE = 7" + LOG_IN_CHILD + textwrap.dedent(duplicate_policy_code))
    )
    assert "already recorded" in result.text
    assert list_attempt_points(lab, "child") == [(1, 7, "finite")]


@pytest.mark.parametrize("ending", ["raise ValueError", "gate"])
def test_a_resumed_attempt_has_its_snapshots_points_once(lab, ending):
    gate = Gate(lab.directory)
    body = """
        job.log({"loss": 9}, step=0)
        __import__("time").sleep(0.5)
        if not job.resumed:
            job.log({"loss": 8}, step=1)
            job.snapshot()
            job.log({"loss": 0}, step=2)
            raise ValueError
        job.log({"loss": 7}, step=2)
        """
    protocol = toy.write_one_stage(lab, textwrap.dedent(body) + (gate.code if ending == "gate" else ending))
    with run_jobs_inline():
        assert lab.call("run", protocol).code == 1
    with lab.spawn("run", protocol, "--retry") as run:
        if ending == "gate":
            wait_until(lambda: lab.column("SELECT value FROM metrics ORDER BY step") == [9, 8, 7])
            run.send_signal(signal.SIGINT)
        run.communicate()
    assert [[value for _, value, _ in list_attempt_points(lab, attempt=n)] for n in (1, 2)] == [
        [9, 8, 0],
        [9, 8, 7],
    ]


@pytest.mark.parametrize(
    ("kill_target", "status"), [("ctrl-c", "interrupted"), ("job", "interrupted"), ("run", "lost")]
)
def test_a_killed_attempt_keeps_more_points_than_the_live_limit(lab, kill_target, status):
    body = "VALUE = 7" + LOG_IN_CHILD + 'for step in range(9000): job.log({"loss": step}, step=step)\n'
    run, pid = start_gated_run(lab, body, 1)
    wait_until(lambda: lab.sql("SELECT 1 FROM metrics WHERE step = 8999"))
    if kill_target == "job":
        os.kill(pid, signal.SIGKILL)
    else:
        run.send_signal(signal.SIGINT if kill_target == "ctrl-c" else signal.SIGKILL)
    run.communicate()
    if kill_target == "run":
        lab.write("gate/open", "")
        with run_jobs_inline():
            lab.ok("run", "one.toml")
    assert [step for step, _, _ in list_attempt_points(lab)] == list(range(9000))
    assert list_attempt_points(lab, "child") == [(1, 7, "finite")] and list_attempt_metric_statuses(lab) == [
        status
    ]


def test_a_timeout_keeps_the_curve(lab):
    assert (
        "timeout"
        in lab.call("run", toy.write_one_stage(lab, LOG_50_POINTS + "time.sleep(600)", "timeout = 2")).text
    )
    assert list_attempt_points(lab) == EXPECTED_CURVE and list_attempt_metric_statuses(lab) == ["failed"]


def test_a_lost_host_keeps_the_points_and_the_output_that_had_reached_the_database(any_lab):
    run, _ = start_gated_run(any_lab, 'print("last words")\n' + LOG_50_POINTS, 50)
    run.kill()
    run.communicate()
    with any_lab.open_registry() as registry, registry.db.write() as connection:
        assert lifecycle.record_lost_attempts(connection) == []
    assert list_attempt_points(any_lab) == EXPECTED_CURVE and list_attempt_metric_statuses(any_lab) == [
        "lost"
    ]
    assert "lost\nlast words\n" in any_lab.ok("logs", 1)

    any_lab.write("gate/open", "")
    with run_jobs_inline():
        any_lab.ok("run", "one.toml")
    assert list_attempt_points(any_lab) == EXPECTED_CURVE and any_lab.ok("logs", 1).count("last words") == 2
    assert any_lab.sql("SELECT * FROM live_output") == []
    any_lab.ok("audit")


@pytest.mark.usefixtures("inline_jobs")
def test_a_commit_that_fails_keeps_the_curve(lab):
    with mock.patch.object(lifecycle, "commit_attempt", side_effect=SealbookError("no room")):
        assert lab.call("run", toy.write_one_stage(lab, LOG_50_POINTS)).code == 1
    assert list_attempt_points(lab) == EXPECTED_CURVE


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize("damage", [{"step": ["a"]}, {"step": [2**70]}, {"name": [None]}, {"kind": []}, None])
def test_a_failure_is_recorded_though_its_curves_are_unusable(any_lab, damage):
    valid_batch = {"name": ["a"], "step": [1], "value": [1.0], "kind": ["finite"]}
    batches = [
        {name: cells * 30 for name, cells in batch.items()}
        for batch in (valid_batch, valid_batch | (damage or {}))
    ]
    damaged_reader = mock.Mock(iter_batches=lambda: batches, count=60) if damage else ValueError()
    with mock.patch.object(metric_recovery, "recover_metrics", side_effect=[damaged_reader]):
        assert any_lab.call("run", toy.write_one_stage(any_lab, LOG_50_POINTS + "1 / 0")).code == 1
    assert "ZeroDivisionError" in any_lab.column("SELECT reason FROM attempts WHERE status = 'failed'")[0]
    assert any_lab.sql("SELECT * FROM attempt_metrics") == []
    any_lab.ok("audit")


@pytest.mark.usefixtures("inline_jobs")
def test_a_held_out_attempt_keeps_no_curve_and_the_database_rejects_one(any_lab):
    body = LOG_50_POINTS + READ_TEST + ASSIGN_SECRET + 'job.log({"loss": secret})\nraise ValueError(secret)'
    lab = projects.write_project(any_lab, evaluate=body)
    assert lab.call("run", "p.toml", "--open").code == 1
    assert SECRET in lab.ok("logs", 2, "--reveal")
    assert lab.sql("SELECT * FROM attempt_metric") == []
    assert SECRET not in collect_visible_text(lab) + export_archive_text(lab)
    with lab.client() as client:
        assert_statement_refused(
            client, build_insert_statement(schema.attempt_metric, job_id=2), "no curve of a held-out attempt"
        )


@pytest.mark.parametrize("ending", ["raise ValueError", "time.sleep(0.5); os.kill(os.getpid(), 9)"])
def test_a_development_job_exposed_by_a_file_keeps_only_the_points_logged_earlier(lab, ending):
    projects.write_project(
        lab, evaluate=READ_TEST + ASSIGN_SECRET + 'Path("seen.txt").write_text(str(secret))'
    )
    with run_jobs_inline():
        lab.ok("run", "p.toml", "--open")
    gate = Gate(lab.directory)
    exposed_code = 'VALUE = float(open("seen.txt").read())\njob.log({"loss": VALUE})' + LOG_IN_CHILD + ending
    with lab.spawn(
        "run", toy.write_one_stage(lab, LOG_50_POINTS + "VALUE = 7" + LOG_IN_CHILD + gate.code + exposed_code)
    ) as run:
        wait_until(lambda: lab.sql("SELECT 1 FROM metrics WHERE name = 'child'"))
        gate.open()
        wait_for_exit(run, 1)
    lab.ok("logs", 3, "--reveal")
    assert (list_attempt_points(lab, attempt=3), list_attempt_points(lab, "child", 3)) == (
        EXPECTED_CURVE,
        [(1, 7, "finite")],
    )
    assert SECRET not in collect_visible_text(lab)
