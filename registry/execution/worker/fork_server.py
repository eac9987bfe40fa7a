"""The fork server: a process that imports libraries once, and then forks the process of each job.

Jobs therefore do not wait for those imports. The server runs none of the user's code, and uses neither the
database nor a GPU. It answers each request with the message `exited` and the job's exit code, or with
`fork_unsafe` if importing a library has made it unsafe to fork.
"""

import ctypes
import gc
import importlib
import os
import pickle
import shutil
import sys
import traceback
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import current_process, util
from multiprocessing.connection import Connection as Pipe
from multiprocessing.reduction import recv_handle

import fsspec
import psutil
from threadpoolctl import ThreadpoolController

from registry.db.engine.database import Database
from registry.db.engine.location import resolve_database_location
from registry.execution.worker import job_process
from registry.execution.worker.descendants import kill_descendants
from registry.execution.worker.messages import MessageType
from registry.execution.worker.stage_runner import Assignment
from registry.handle import Registry
from registry.job.exposure import OUTPUT
from registry.log import get_logger
from registry.project.boundary import ProjectBoundary
from registry.project.tracing import set_environment_variable

logger = get_logger(__name__)

_SET_CHILD_SUBREAPER = 36
_CUDA_NOT_INITIALIZED = 3
# With this variable set, `torch.cuda.is_available` does not initialize CUDA.
_NVML_CHECK_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Importing pyarrow, as pandas does, starts jemalloc's background thread, which no forked job would have.
_ARROW_ALLOCATOR_VARIABLE = "JE_ARROW_MALLOC_CONF"


def serve_fork_requests(pipe: Pipe) -> None:
    """Fork a job process for each request received on `pipe`, and reply with that process's exit code.

    A request holds a list of modules to import before the fork, and an `Assignment` that describes the jobs
    to run. This function loops until such an import makes this process unsafe to fork. It then replies with
    "fork_unsafe" and returns.
    """
    registry = _build_unconnected_registry(**pickle.loads(pipe.recv_bytes()))
    if sys.platform == "linux":  # then a job's orphans become its children, even those that left the session
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    thread_pools = None
    while True:
        modules, assignment = pickle.loads(pipe.recv_bytes())
        with Pipe(recv_handle(pipe)) as supervisor_pipe:
            os.set_inheritable(supervisor_pipe.fileno(), False)
            _redirect_output(assignment)
            module_count = len(sys.modules)
            if modules and not _preload_modules(modules):
                _send_message(pipe, "fork_unsafe")
                return
            if thread_pools is None or len(sys.modules) > module_count:
                # Find the native thread pools here: in each job, that would take longer than the fork.
                thread_pools = ThreadpoolController()
                _disable_exit_finalizers()
                # This call fills caches that each job uses.
                ProjectBoundary(assignment.order.tracking.project).list_root_directories()
            socket_directory = _create_socket_directory()
            gc.freeze()  # a collection in the child would otherwise copy every page that holds an object
            if not (pid := os.fork()):
                try:
                    pipe.close()
                    gc.enable()
                    if sys.version_info >= (3, 15):
                        sys.set_lazy_imports_filter(None)
                    job_process.run_job_process(registry, assignment, supervisor_pipe, thread_pools)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        exit_code = _wait_for_job(pid)
        shutil.rmtree(socket_directory, ignore_errors=True)
        _send_message(pipe, "exited", exit_code)


def _send_message(pipe: Pipe, message_type: MessageType, exit_code: int | None = None) -> None:
    pipe.send((message_type, exit_code))


def _build_unconnected_registry(database: str, store: str, registry_id: str) -> Registry:
    """Return a `Registry` with no open database connection, so that each forked job can open its own.

    Args:
        database: The database's path or URL.
        store: The file store's path or URL.
    """
    registry = Registry(Database(resolve_database_location(database)), store)
    registry.id = registry_id
    importlib.import_module("tenacity")  # these imports only preload what every job would import
    if "://" in store:
        fsspec.get_filesystem_class(store.partition("://")[0].partition("::")[0])
        importlib.import_module("registry.store.cache")
    return registry


def _create_socket_directory() -> str:
    """Create a temporary directory for the next job's `multiprocessing` sockets, and return its path.

    The fork server creates and removes the directory, because a job that is killed could not remove it.
    """
    current_process()._config.pop("tempdir", None)  # type: ignore[attr-defined]
    return util.get_temp_dir()


def _redirect_output(assignment: Assignment) -> None:
    descriptor = os.open(assignment.attempt_path / OUTPUT, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _preload_modules(modules: Sequence[str]) -> bool:
    """Import `modules`, and return whether this process is still safe to fork.

    It is unsafe if an import raised, started a thread or initialized CUDA.
    """
    thread_count = psutil.Process().num_threads()  # this includes native threads, unlike `threading`
    allocator_options = ",".join(
        filter(None, [os.environ.get(_ARROW_ALLOCATOR_VARIABLE), "background_thread:false"])
    )
    try:
        with (
            set_environment_variable(_NVML_CHECK_VARIABLE, "1"),
            set_environment_variable(_ARROW_ALLOCATOR_VARIABLE, allocator_options),
        ):
            for name in modules:
                _import_module_or_attribute(name)
    except BaseException as error:  # the job's import raises it again, and reports it
        logger.debug("Preloading modules raised %s", type(error).__name__)
        return False
    return psutil.Process().num_threads() <= thread_count and not _has_started_cuda()


def _import_module_or_attribute(name: str) -> None:
    """Import the module `name` or, if it is not found, access it as an attribute of its parent package.

    Some packages load such an attribute on first access. Nothing happens if the attribute is missing too.
    """
    parent_name, _, attribute = name.rpartition(".")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not (parent_name and error.name and f"{name}.".startswith(f"{error.name}.")):
            raise
        getattr(sys.modules.get(parent_name), attribute, None)


def _disable_exit_finalizers() -> None:
    """Prevent the `weakref.finalize` callbacks registered so far from running when a forked job exits.

    Their objects belong to the fork server, and every later job inherits them, so no job may finalize them.
    """
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)


def _wait_for_job(pid: int) -> int:
    """Wait for the job's process `pid`, kill its descendants, and return its exit code."""
    while (wait_result := os.wait())[0] != pid:
        pass
    kill_descendants(pid)
    return os.waitstatus_to_exitcode(wait_result[1])


def main() -> None:
    """Run the fork server on the pipe whose file descriptor is the last command-line argument, then exit."""
    pipe = Pipe(int(sys.argv.pop()))
    os.set_inheritable(pipe.fileno(), False)
    with suppress(EOFError, ConnectionError):
        serve_fork_requests(pipe)
    os._exit(0)
