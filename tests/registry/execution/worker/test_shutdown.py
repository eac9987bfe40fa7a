"""A job ends as a Python program does, and keeps all that it recorded until then."""

import gzip

import pytest

from registry.job import metric_writer
from registry.job.metric_reader import MetricReader
from tests.lab import Lab
from tests.registry.execution.scenarios import STAGE_KINDS, list_attempts, list_metric_names, write_scenarios

pytestmark = pytest.mark.slow

HELPERS = """
    def call_after_return(function, *arguments):
        threading.main_thread().join()
        function(*arguments)

    def shorten_exit_timeout():
        sys.modules["registry.execution.worker.shutdown"].EXIT_SECONDS = 0.1

    class BufferedLogger:
        def __init__(self, job):
            self.job = job

        def __del__(self):
            self.job.log({"late": 1})

    loggers = []
    """
# Each logs the metric "late" once its stage has returned.
LATE_LOGGERS = {
    "thread": 'threading.Thread(target=call_after_return, args=[job.log, {"late": 1}]).start()',
    "executor": """
        def log_at_shutdown():
            while not threading._SHUTTING_DOWN:
                time.sleep(0.01)
            job.log({"late": 1})

        ThreadPoolExecutor().submit(log_at_shutdown)
        """,
    "exit_handler": 'atexit.register(lambda: sealbook.current_job().log({"late": 1}))',
    "thread_pool_at_exit": 'atexit.register(lambda: asyncio.run(asyncio.to_thread(job.log, {"late": 1})))',
    "finalizer": "loggers.append(BufferedLogger(job))",
    "child_process": """
        reader, writer = os.pipe()
        context = multiprocessing.get_context("fork")
        context.Process(target=lambda: os.read(reader, 1) and job.log({"late": 1})).start()
        atexit.register(os.write, writer, b"1")
        """,
    "blocked_thread_after_divergence": """
        shorten_exit_timeout()
        threading.Thread(target=threading.Event().wait).start()
        atexit.register(job.log, {"late": 1})
        job.diverged("too large")
        """,
}
OTHER_SCENARIOS = {
    "blocked_thread_after_error": """
        shorten_exit_timeout()
        threading.Thread(target=threading.Event().wait).start()
        atexit.register(job.log, {"late": 1})
        raise ValueError("the original error")
        """,
    "open_files": """
        import gzip
        name = pathlib.Path(__file__).stem
        loggers.append(gzip.open(f"{name}.gz", "wt"))
        atexit.register(loggers[0].write, "compressed")
        atexit.register(lambda: job.file("main", sys.modules["__main__"].__file__.encode()))
        sys.stdout = open(1, "w", closefd=False)
        print("buffered output", end="")
        """,
    "closed_job": """
        import io

        class ClosedLast(io.FileIO, io.IOBase):
            def close(self):
                for method, *arguments in [(job.log, {"late": 1}), (job.policy, "p", 1), (job.engine, "e")]:
                    try:
                        method(*arguments)
                    except sealbook.RefusedError as error:
                        print(error)

        sys.closed_last = ClosedLast(f"{pathlib.Path(__file__).stem}.txt", "w")
        """,
}


@pytest.fixture(scope="module")
def shutdown_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("shutdown"))
    assert (
        lab.call("run", write_scenarios(lab, LATE_LOGGERS | OTHER_SCENARIOS, HELPERS), "--max-jobs", 1).code
        == 1
    )
    return lab


def read_log(lab, stage):
    return lab.ok("logs", *lab.column("SELECT job_id FROM jobs WHERE stage = :stage", stage=stage))


@pytest.mark.parametrize("kind", STAGE_KINDS)
def test_what_is_logged_after_the_stage_returns_is_committed(shutdown_lab, kind):
    metric_names = {name: list_metric_names(shutdown_lab, f"{kind}_{name}") for name in LATE_LOGGERS}
    assert metric_names == {name: ["late"] for name in LATE_LOGGERS}


@pytest.mark.parametrize("kind", STAGE_KINDS)
def test_a_blocked_thread_does_not_hide_an_error(shutdown_lab, kind):
    stage = f"{kind}_blocked_thread_after_error"
    (attempt,) = list_attempts(shutdown_lab, stage)
    assert attempt["status"] == "failed" and attempt["reason"].endswith("ValueError: the original error")
    assert shutdown_lab.column("SELECT name FROM attempt_metrics WHERE stage = :stage", stage=stage) == [
        "late"
    ]


@pytest.mark.parametrize("kind", STAGE_KINDS)
def test_open_files_and_buffered_output_are_flushed(shutdown_lab, kind):
    assert gzip.decompress((shutdown_lab.directory / f"{kind}_open_files.gz").read_bytes()) == b"compressed"
    assert "buffered output" in read_log(shutdown_lab, f"{kind}_open_files")


def test_a_script_is_still_the_main_module_at_exit(shutdown_lab):
    (digest,) = shutdown_lab.column("SELECT sha256 FROM files WHERE stage = 'script_open_files'")
    with shutdown_lab.open_registry() as registry:
        assert registry.store.get(digest).endswith(b"script_open_files.py")


@pytest.mark.parametrize("kind", STAGE_KINDS)
def test_a_call_after_the_job_has_closed_raises(shutdown_lab, kind):
    assert read_log(shutdown_lab, f"{kind}_closed_job").count("outlived its job") == 3


def test_a_point_that_a_signal_handler_logs_during_a_write_is_kept(tmp_path, monkeypatch):
    log, write_at = metric_writer.MetricWriter(tmp_path, 1), metric_writer._write_at_offset

    def write_and_log(*arguments):
        write_at(*arguments)
        log.append_call(("from_handler",), None, [2.0])

    monkeypatch.setattr(metric_writer, "_write_at_offset", write_and_log)
    log.append_call(("loss",), None, [1.0])
    log.flush()
    assert [names for names, _, _ in MetricReader([log.get_segment()]).iter_calls()] == [
        ("loss",),
        ("from_handler",),
    ]
