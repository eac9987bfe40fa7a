"""Workers that a stage or a loader starts with `multiprocessing`, whose default is a fork server."""

import json
from pathlib import Path

import pytest

from tests.registry import toy
from tests.registry.execution.timeouts import expire_timeout_when

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_core")]

WORKERS = """
import inspect, multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
import sealbook
from package import helper

IMPORTING_PID = os.getpid()

def describe_source():
    has_text = "def describe_source" in inspect.getsource(describe_source)
    return ["captured", helper.VALUE, __file__, helper.__file__, has_text]

def get_imports():
    return [IMPORTING_PID == os.getppid(), "sqlalchemy" in sys.modules]

def call_in_worker(method, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()

DECORATOR
def work(job):
    files = [Path(__file__), Path(helper.__file__)]
    for file in files:
        file.write_text(file.read_text().replace("capt" + "ured", "edited"))
    seen = {"edited": call_in_worker("forkserver", describe_source)}
    seen["imports"] = call_in_worker("forkserver", get_imports)
    for file in files:
        file.unlink()
    seen["deleted"] = call_in_worker("spawn", describe_source)
    seen["nested"] = call_in_worker("forkserver", call_in_worker, "spawn", describe_source)
    job.policy("seen", seen)

if __name__ == "__main__":
    work(sealbook.current_job())
"""


@pytest.mark.parametrize("target", ["stage.py", "stage.py:work", None], ids=["script", "function", "excerpt"])
def test_workers_run_the_captured_source_under_its_original_path(lab, target):
    helper = lab.write("package/helper.py", 'VALUE = "captured"')
    decorator = "" if target else 'study = sealbook.Study("one")\n\n@study.stage()'
    stage = lab.write("stage.py", WORKERS.replace("DECORATOR", decorator))
    if target:
        lab.write("one.toml", f'name = "one"\n[[stage]]\nname = "work"\nrun = "{target}"')
    lab.ok("run", "one.toml" if target else "stage.py")

    observations = json.loads(*lab.column("SELECT spec FROM policy"))
    # The fork server has imported the stage for its workers, and none of them has imported the registry.
    assert observations.pop("imports") == [True, False]
    expected = ["captured", "captured", str(stage), str(helper), True]
    assert observations == {"edited": expected, "deleted": expected, "nested": expected}


@pytest.mark.usefixtures("inline_jobs")
def test_an_unrelated_subprocess_imports_its_local_module_that_has_a_captured_name(lab):
    lab.write("helper.py", "VALUE = 1")
    lab.write("tool/helper.py", "VALUE = 2")
    lab.write("tool/main.py", "import helper\nprint(helper.VALUE)")
    body = """
        import helper, subprocess, sys
        job.log({"sum": helper.VALUE + int(subprocess.check_output([sys.executable, "tool/main.py"]))})
        """
    lab.ok("run", toy.write_one_stage(lab, body))
    assert lab.column("SELECT value FROM metrics") == [3]


@pytest.mark.usefixtures("inline_jobs")
def test_the_workers_of_each_loader_in_one_process_have_their_reads_traced(lab):
    loader = """
        import multiprocessing
        from pathlib import Path

        def load():
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                text = pool.apply(Path("{name}.txt").absolute().read_text)
            return {{"train": {{"x": [int(text)]}}, "test": {{"x": [0]}}}}
        """
    for name in ("first", "second"):
        protocol = toy.write_one_stage(lab, f'open("{name}.txt").close()', name=name, data=True)
        lab.write("data.py", loader.format(name=name))
        lab.write(f"{name}.txt", "1")
        lab.ok("run", protocol)
    reads = lab.sql("SELECT path, how FROM reads ORDER BY path")
    assert reads == [{"path": "first.txt", "how": "data"}, {"path": "second.txt", "how": "data"}]


def test_a_timeout_leaks_no_semaphore_shared_memory_socket_or_source_copy(lab):
    body = """
        import json, multiprocessing, signal, sys
        from multiprocessing import shared_memory, util
        context = multiprocessing.get_context("forkserver")
        queue, memory = context.Queue(), shared_memory.SharedMemory(create=True, size=1)
        context.Process(target=queue.get).start()
        names = [f"sem.{queue._rlock._semlock.name[1:]}", memory.name]
        paths = [*(f"/dev/shm/{name}" for name in names), util.get_temp_dir()]
        paths += [path for path in sys.path if "sealbook-source-" in path]
        pathlib.Path("paths.json").write_text(json.dumps({path: os.path.exists(path) for path in paths}))
        signal.pause()
        """
    report = lab.directory / "paths.json"
    with expire_timeout_when(lambda: report.exists() and report.read_text()):
        assert "past its timeout" in lab.call("run", toy.write_one_stage(lab, body, "timeout = 600")).err
    existed_by_path = json.loads(report.read_text())
    assert list(existed_by_path.values()) == [True] * 4
    assert [path for path in existed_by_path if Path(path).exists()] == []
