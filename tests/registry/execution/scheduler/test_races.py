"""Concurrent processes on one registry. They are forked, so that all can start at the same time."""

import multiprocessing
import os
import signal

import pytest

from registry.attempts import lifecycle
from registry.db import ledger, schema
from registry.db.engine import bulk, revisions
from registry.db.engine.location import resolve_database_location
from registry.errors import RefusedError
from registry.model.order import WorkOrderResult
from registry.model.states import JobState, Status
from registry.registration.draft import StudyOptions, prepare_draft
from registry.registration.register import register_draft
from tests.registry import toy
from tests.registry.inline import DEVICE_SLOT, InlinePool, run_jobs_inline

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def run_concurrently(process_count, task):
    """Run `task(index)` in `process_count` processes that start together, and return their exit codes."""
    barrier = FORK.Barrier(process_count)

    def run_task(index):
        barrier.wait()
        os._exit(task(index) or 0)

    processes = [FORK.Process(target=run_task, args=[i]) for i in range(process_count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def collect_work_orders(lab, protocol, *options):
    """Register a study, and return its orders without running any."""
    with run_jobs_inline(), pytest.MonkeyPatch.context() as patch:
        work_orders = []

        def record_order(_, order):
            work_orders.append(order)
            return WorkOrderResult({job_id: JobState(Status.INTERRUPTED) for job_id in order.job_ids})

        patch.setattr(InlinePool, "_execute_order", record_order)
        lab.call("run", protocol, *options)
    return work_orders


def test_32_writers_lose_nothing_while_a_reader_holds_a_query_open(any_lab):
    body = 'job.mask_outcomes("train", scope="layers", masks=range(20), labels=[1], predictions=[[1]] * 20)'
    work_orders = collect_work_orders(
        any_lab, toy.write_one_stage(any_lab, body, f"grid.seed = {list(range(32))}", data=True)
    )

    def execute_order(index):
        with any_lab.open_registry() as registry:
            (state,) = InlinePool(registry).submit(work_orders[index]).result().states.values()
        return state.status != "done"

    def hold_a_query_open(_):
        with any_lab.client() as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM jobs").fetchone()
            read_started.set()
            writes_finished.wait()

    read_started, writes_finished = FORK.Event(), FORK.Event()
    reader = FORK.Process(target=hold_a_query_open, args=[0])
    reader.start()
    read_started.wait()
    exit_codes = run_concurrently(32, execute_order)
    writes_finished.set()
    reader.join()
    assert exit_codes == [0] * 32
    assert any_lab.sql("SELECT count(*) AS n, count(DISTINCT seed) AS seeds FROM mask_outcomes") == [
        {"n": 640, "seeds": 32}
    ]
    any_lab.ok("audit")


def test_only_5_of_16_concurrent_reservations_fit_under_the_guard(any_lab):
    any_lab.ok(
        "budget",
        "set",
        "cloud",
        "--cap",
        "30",
        "--guard",
        "1.1",
        "--hourly",
        "2.257056",
        "--allowance",
        "130",
    )
    protocol = toy.write_one_stage(any_lab, "pass", f"grid.seed = {list(range(16))}\ntimeout = 180")
    work_orders = collect_work_orders(any_lab, protocol, "--budget", "cloud")

    def reserve_budget(index):
        try:
            with any_lab.open_registry() as registry, registry.db.write() as connection:
                return not lifecycle.start_attempts(connection, work_orders[index], DEVICE_SLOT).attempt_ids
        except RefusedError:
            return 3

    assert sorted(run_concurrently(16, reserve_budget)) == [0] * 5 + [3] * 11
    assert any_lab.column("SELECT reserved FROM spend") == [0.97179]


def test_8_processes_create_the_same_registry(any_lab):
    def create_budget(index):
        return any_lab.call("budget", "set", f"b{index}", "--cap", 1, "--hourly", 1).code

    assert run_concurrently(8, create_budget) == [0] * 8
    assert sorted(any_lab.column("SELECT kind FROM events")) == ["budget"] * 8 + ["create"]
    any_lab.ok("audit")


def test_8_first_runs_share_one_version_one_freeze_and_one_opening(study):
    assert run_concurrently(8, lambda _: study.call("run", "toy.toml", "--open").code) == [0] * 8
    kinds = study.column("SELECT kind FROM events")
    assert [kinds.count(kind) for kind in ("register", "freeze", "open", "reserve", "commit")] == [
        1,
        1,
        1,
        7,
        7,
    ]


def test_a_stale_draft_reuses_the_version_that_another_run_registered_and_opened(study):
    draft = prepare_draft(
        resolve_database_location(study.db), None, StudyOptions(str(study.directory / "toy.toml"))
    )
    study.ok("run", "toy.toml", "--open")
    with study.open_registry() as registry:
        assert register_draft(registry, draft, None).number == 1


def kill_after_call(module, function_name, condition=lambda *_: True):
    """Patch `function_name` in `module` to SIGKILL the process after a call whose arguments satisfy
    `condition`.
    """
    original_function = getattr(module, function_name)

    def call_and_kill(*args):
        result = original_function(*args)
        if condition(*args):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(module, function_name, call_and_kill)


@pytest.mark.parametrize(
    "patch_target", [(revisions, "apply_migrations"), (ledger, "append_event")], ids=["tables", "first event"]
)
def test_a_process_killed_while_creating_the_registry_does_not_block_the_next_run(study, patch_target):
    def create_registry(_):
        kill_after_call(*patch_target)
        study.call("run", "toy.toml")

    assert run_concurrently(1, create_registry) == [-signal.SIGKILL]
    assert "no registry" in study.call("status").err
    study.ok("run", "toy.toml", "--open")


def test_a_process_killed_inside_a_commit_of_5000_rows_leaves_none(any_lab, inline_jobs):
    protocol = toy.write_one_stage(any_lab, 'for step in range(5000): job.log({"loss": step}, step)')

    def run_until_killed(_):
        kill_after_call(bulk, "insert_columns", lambda _, table, columns: table is schema.metric)
        any_lab.call("run", protocol)

    assert run_concurrently(1, run_until_killed) == [-signal.SIGKILL]
    assert any_lab.column("SELECT count(*) FROM metric") == [0]
    any_lab.ok("run", protocol)
    assert any_lab.column("SELECT count(*) FROM metrics") == [5000]
    assert any_lab.column("SELECT status FROM attempts ORDER BY attempt_id") == ["lost", "done"]
