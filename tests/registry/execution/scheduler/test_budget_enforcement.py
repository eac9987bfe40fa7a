import math
import sys
from fractions import Fraction

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.model.money import Budget, parse_dollars
from tests.lab import wait_until
from tests.registry import toy

A100_PRICE_OPTIONS = ["--hourly", "2.257056", "--allowance", "130"]
SLEEPING_BODY = 'pathlib.Path("pid").write_text(str(os.getpid()))\ntime.sleep(600)'


def has_job_process_exited(lab):
    pid = int((lab.directory / "pid").read_text())
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_price_of_one_job_matches_the_published_figure():
    assert Budget("a100", None, None, parse_dollars("", "2.257056"), 130).compute_reservation(180) == 194_358


@given(st.integers(1, 10**7), st.integers(0, 1000), st.integers(0, 10**9))
def test_a_price_is_the_exact_product_rounded_up(tenths, allowance, hourly):
    exact = (Fraction(tenths, 10) + allowance) * hourly / 3600
    assert Budget("b", None, None, hourly, allowance).compute_reservation(tenths / 10) == math.ceil(exact)


def test_plan_states_what_the_run_then_reserves_and_the_budget_is_remembered(study):
    study.ok("budget", "set", "cloud", "--cap", "30", "--guard", "$24", *A100_PRICE_OPTIONS)
    assert "Worst case: $1.360506" in study.ok("plan", "toy.toml", "--budget", "cloud")
    study.ok("run", "toy.toml", "--budget", "cloud")
    study.ok("run", "toy", "--open")
    spend = {"budget": "cloud", "cap": 30, "guard": 24, "reserved": 1.360506, "metered": None}
    assert study.sql(f"SELECT {', '.join(spend)} FROM spend") == [spend]


def test_a_group_reserves_once_and_a_stage_may_override_the_budget(sqlite_study):
    sqlite_study.ok("budget", "set", "cloud", "--cap", "30", *A100_PRICE_OPTIONS)
    free_stage = '[[stage]]\nname = "free"\nrun = "one.py:work"\nbudget = "local"'
    protocol = toy.write_one_stage(
        sqlite_study, "pass", "grid.seed = [1, 2, 3, 4, 5]\ntogether = 3\ntimeout = 180", more=free_stage
    )
    assert [row["worst_case"] for row in sqlite_study.json("plan", protocol, "--budget", "cloud")] == [
        0.388716,
        0,
    ]
    sqlite_study.ok("run", protocol, "--budget", "cloud")
    assert [(row["reserved"], row["reservations"]) for row in sqlite_study.json("budget", "show")] == [
        (0.388716, 2),
        (0, 1),
    ]


def test_work_stops_at_the_guard_and_an_opening_needs_budget_for_all_held_out_jobs(sqlite_study):
    sqlite_study.ok("budget", "set", "cloud", "--cap", "30", "--guard", "0.583074", *A100_PRICE_OPTIONS)
    result = sqlite_study.call("run", "toy.toml", "--budget", "cloud", "--open")
    assert (result.code, "would reserve $0.194358" in result.err) == (3, True)
    assert sqlite_study.column("SELECT count(*) FROM jobs WHERE status = 'done'") == [3]

    # enough for one of the two held-out jobs
    sqlite_study.ok("budget", "set", "cloud", "--guard", "1.3")
    assert sqlite_study.call("run", "toy", "--open", "--until", "evaluate").code == 3
    assert sqlite_study.sql("SELECT * FROM openings") == []
    sqlite_study.ok("budget", "set", "cloud", "--guard", "1.360506")
    sqlite_study.ok("run", "toy", "--open")


def test_a_priced_stage_needs_a_timeout(lab):
    lab.ok("budget", "set", "cloud", "--cap", "30", *A100_PRICE_OPTIONS)
    result = lab.call("run", toy.write_one_stage(lab, "pass"), "--budget", "cloud")
    assert (result.code, "needs a timeout" in result.err) == (2, True)
    assert lab.sql("SELECT * FROM studies") == []


@pytest.mark.parametrize(
    "options",
    [
        "--cap 30 --guard 31 --hourly 1",
        "--cap 30",
        "--cap 1,5 --hourly 1",
        "--cap nan --hourly 1",
        "--cap 1 --hourly -1",
    ],
)
def test_invalid_budget_options_are_refused(lab, options):
    assert lab.call("budget", "set", "cloud", *options.split()).code == 2
    assert not (lab.directory / ".sealbook").exists()


def test_a_timeout_ends_the_job_and_its_children(lab):
    body = """
        import signal, subprocess
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if job.params["seed"] == 1:
            pathlib.Path("pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            while True: pass
        """
    result = lab.call(
        "run", toy.write_one_stage(lab, body, "grid.seed = [1, 2]\ntimeout = 1.5"), "--max-jobs", 1
    )
    assert (result.code, "past its timeout of 1.5 s" in result.err) == (1, True)
    assert lab.column("SELECT status FROM jobs ORDER BY seed") == ["failed", "done"]
    wait_until(lambda: has_job_process_exited(lab))


def test_a_meter_reading_at_the_guard_ends_running_work_and_stops_dispatch(any_lab):
    any_lab.ok("budget", "set", "cloud", "--cap", "30", "--guard", "24", *A100_PRICE_OPTIONS)
    any_lab.ok("budget", "meter", "cloud", "3.97677")
    protocol = toy.write_one_stage(any_lab, SLEEPING_BODY, "grid.seed = [1, 2]\ntimeout = 180")
    with any_lab.spawn("run", protocol, "--budget", "cloud", "--max-jobs", 1) as process:
        wait_until((any_lab.directory / "pid").exists)
        assert "Still live" in any_lab.ok("budget", "show")
        assert any_lab.json("budget", "show")[0]["live_attempts"] == 1
        any_lab.ok("budget", "meter", "cloud", "24")
        assert "reads $24.00" in process.communicate()[0]
    assert process.returncode == 3
    assert has_job_process_exited(any_lab)
    (budget_row,) = any_lab.json("budget", "show")
    assert (budget_row["reserved"], budget_row["meter_change"], budget_row["live_attempts"]) == (
        0.194358,
        20.02323,
        0,
    )
    assert any_lab.column("SELECT status FROM jobs") == ["pending"] * 2


def test_run_polls_the_meter_command_and_tolerates_its_failures(lab):
    lab.ok("budget", "set", "cloud", "--cap", "24", *A100_PRICE_OPTIONS)
    lab.write(
        "meter.py",
        """
        import pathlib, sys
        calls = pathlib.Path("calls")
        calls.write_text(calls.read_text() + "." if calls.exists() else ".")
        print("Fetching...")
        n = len(calls.read_text())
        print("$25.10" if pathlib.Path("pid").exists() and n > 3 else "1.5" if n > 2 else "n/a")
        sys.exit(calls.read_text() == ".")
        """,
    )
    meter_options = ["--meter-command", f"{sys.executable} meter.py --token=canary", "--meter-every", "0.1"]
    result = lab.call(
        "run", toy.write_one_stage(lab, SLEEPING_BODY, "timeout = 180"), "--budget", "cloud", *meter_options
    )
    assert result.code == 3
    assert all(message in result.text for message in ("command failed", "gave no reading", "reads $25.10"))
    assert "canary" not in result.text + str(lab.sql("SELECT * FROM registration"))
    assert lab.json("budget", "show")[0]["meter_change"] == 23.6
