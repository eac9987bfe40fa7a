"""A job that receives a termination signal is interrupted, and other uses of signals do not affect it."""

import pytest

from tests.lab import Lab
from tests.registry.execution.scenarios import STAGE_KINDS, list_attempts, list_metric_names, write_scenarios

pytestmark = pytest.mark.slow

HELPERS = """
    def send(name, handler=None):
        if handler:
            signal.signal(signal.Signals[name], handler)
        os.kill(os.getpid(), signal.Signals[name])

    async def wait_for_signal(name):
        received = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.Signals[name], received.set)
        send(name)
        await received.wait()
    """
# Maps a scenario's name to the signal that it sends and to its stage body.
INTERRUPTED_SCENARIOS = {
    "exit_zero": ("SIGTERM", 'send("SIGTERM", lambda *_: sys.exit(0))'),
    "exit_one": ("SIGTERM", 'send("SIGTERM", lambda *_: sys.exit(1))'),
    "immediate_exit": ("SIGTERM", 'send("SIGTERM", lambda *_: os._exit(0))'),
    "handler_error": ("SIGTERM", 'send("SIGTERM", lambda *_: 1 / 0)'),
    "early_return": ("SIGHUP", 'send("SIGHUP", lambda *_: None)'),
    "swallowed": ("SIGINT", 'try:\n    send("SIGINT")\nexcept KeyboardInterrupt:\n    pass'),
    "event_loop": ("SIGTERM", 'asyncio.run(wait_for_signal("SIGTERM"))'),
    "during_exit": ("SIGTERM", 'atexit.register(send, "SIGTERM", lambda *_: None)'),
    "preemption_notice": ("SIGUSR1", 'send("SIGUSR1", lambda *_: sys.exit(0))'),
}
COMPLETED_SCENARIOS = {
    "alarm": 'send("SIGALRM", lambda *_: None)',
    "child_exit": 'signal.signal(signal.SIGCHLD, lambda *_: None)\nsubprocess.run(["true"])',
    "status_request": 'asyncio.run(wait_for_signal("SIGUSR1"))',
    "ignored": 'send("SIGHUP", signal.SIG_IGN)',
    "terminated_worker": """
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        worker = multiprocessing.get_context("fork").Process(target=send, args=["SIGTERM"])
        worker.start()
        worker.join()
        assert worker.exitcode == 7
        """,
    "timeout_decorator": """
        try:
            _thread.interrupt_main()
            time.sleep(60)
        except KeyboardInterrupt:
            pass
        """,
    "restored_handler": """
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.signal(signal.SIGTERM, print) is signal.SIG_DFL
        assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is print
        """,
}
SNAPSHOT_IN_HANDLER = """
    def save_and_exit(*_):
        job.log({"from_handler": 1})
        job.snapshot()
        sys.exit(0)

    def signal_during_snapshot(event, arguments):
        if event == "open" and str(arguments[0]).endswith("trigger") and os.path.exists(arguments[0]):
            os.remove(arguments[0])
            send("SIGTERM", save_and_exit)

    if not job.resumed:
        (job.workdir / "trigger").touch()
        sys.addaudithook(signal_during_snapshot)
        job.snapshot()
    job.log({"finished": 1})
    """


@pytest.fixture(scope="module")
def signal_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("signals"))
    bodies = {name: body for name, (_, body) in INTERRUPTED_SCENARIOS.items()} | COMPLETED_SCENARIOS
    assert lab.call("run", write_scenarios(lab, bodies, HELPERS), "--max-jobs", 1).code == 1
    return lab


@pytest.mark.parametrize("kind", STAGE_KINDS)
def test_a_handled_termination_signal_interrupts_the_job(signal_lab, kind):
    for name, (signal_name, _) in INTERRUPTED_SCENARIOS.items():
        (attempt,) = list_attempts(signal_lab, f"{kind}_{name}")
        assert attempt["status"] == "interrupted", name
        if name == "handler_error":
            assert "received SIGTERM" in attempt["reason"] and "ZeroDivisionError" in attempt["reason"]
        else:
            assert attempt["reason"] == f"its process received {signal_name}", name


@pytest.mark.parametrize("kind", STAGE_KINDS)
def test_other_uses_of_signals_leave_the_job_done(signal_lab, kind):
    attempts = {name: list_attempts(signal_lab, f"{kind}_{name}") for name in COMPLETED_SCENARIOS}
    assert attempts == {name: [{"status": "done", "reason": None}] for name in COMPLETED_SCENARIOS}


def test_a_handler_can_take_a_snapshot_during_another_and_the_next_run_resumes_from_it(lab):
    protocol = write_scenarios(lab, {"save": SNAPSHOT_IN_HANDLER}, HELPERS)
    assert lab.call("run", protocol, "--max-jobs", 1).code == 1
    lab.ok("run", protocol, "--max-jobs", 1)
    for kind in STAGE_KINDS:
        assert [attempt["status"] for attempt in list_attempts(lab, f"{kind}_save")] == [
            "interrupted",
            "done",
        ]
        assert list_metric_names(lab, f"{kind}_save") == ["finished", "from_handler"]
