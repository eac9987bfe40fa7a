import compileall
import gc
import importlib.util
import os
import sys
from pathlib import Path
from py_compile import PycInvalidationMode

import pytest
from hypothesis import HealthCheck, settings

from registry.execution.devices import discovery
from tests import process_caches, schedule
from tests.fake_cuda import ROOT, STARTUP, T4
from tests.lab import Lab
from tests.postgres import Postgres, find_binaries
from tests.registry.inline import run_jobs_inline

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
process_caches.share_compiled_statements()
process_caches.share_sqlite_schema()
sys.dont_write_bytecode = False  # pytest would rewrite the assertions of every test file in every run

for name in ("SEALBOOK_DB", "SEALBOOK_STORE", "SEALBOOK_LEASE", "COLUMNS", "FORCE_COLOR"):
    os.environ.pop(name, None)
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # tests run in parallel, and spinning threads would starve each other
    "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


def skip_or_fail_in_ci(reason):
    """Skip because a program is missing. Fail in CI, where a skip would hide that nothing was tested."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def is_xdist_worker(config):
    return hasattr(config, "workerinput")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


def is_quick(config):
    return config.option.markexpr == "not slow"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """The slow tests often wait for a lease or another process, so they get one more worker than cores."""
    return discovery.count_available_cores() + (not is_quick(config))


def pytest_ignore_collect(collection_path, config):
    """Keep `make quick` from importing the slow files."""
    is_listed = any(collection_path == ROOT / path for path in schedule.SLOW_PATHS)
    return (is_quick(config) and is_listed) or None


def pytest_sessionstart(session):
    """Compile the packages once. With PYTHONDONTWRITEBYTECODE, hundreds of workers would each do it."""
    if not is_xdist_worker(session.config):
        for package in ("sealbook", "registry", "runners", "analyses", "migrations", "benchmarks"):
            # Invalidation by mtime and size would miss an edit within a second of the previous one.
            compileall.compile_dir(
                ROOT / package, quiet=2, invalidation_mode=PycInvalidationMode.CHECKED_HASH
            )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if schedule.is_extended(item):
            item.add_marker("extended")
        if schedule.is_slow(item):
            item.add_marker("slow")
    yield  # `-m` selects here
    if is_xdist_worker(config):
        items.sort(key=schedule.get_slow_path_index)


def pytest_collection_finish(session):
    if is_xdist_worker(session.config) and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)  # other workers use the other cores
    # Otherwise every full garbage collection scans the imported modules, which takes half a second.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep job directories and cached hashes out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEALBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def fake_gpu():
    """A simulated T4 GPU in this process."""
    from tests.fake_cuda.runtime import simulate_gpu

    with simulate_gpu(**T4) as gpu:
        yield gpu


@pytest.fixture
def inline_jobs():
    with run_jobs_inline():
        yield


@pytest.fixture
def one_core(monkeypatch):
    """Limit runs to one worker with one thread. A second worker would import torch again and save no time."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def postgres():
    if not (binaries := find_binaries()) or not importlib.util.find_spec("psycopg"):
        skip_or_fail_in_ci("Postgres (initdb) or psycopg is not installed")
    with Postgres(binaries) as server:
        yield server


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def new_lab(request):
    """A factory that creates a `Lab` in a directory. A test that uses it runs once on each database."""
    if request.param == "sqlite":
        return Lab
    server = request.getfixturevalue("postgres")
    return lambda directory: Lab(directory, server.create())


@pytest.fixture
def any_lab(new_lab, tmp_path):
    return new_lab(tmp_path)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("SEALBOOK_TEST_DATA", "/nonexistent"))
    if not directory.is_dir():
        pytest.skip("SEALBOOK_TEST_DATA does not name a directory that holds the real data")
    return directory.resolve()
