"""Running Python's exit steps (joining threads, `atexit` handlers, flushing files) without exiting.

A job's process needs this because it must send its result after those steps.
"""

import atexit
import ctypes
import gc
import io
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from registry.log import get_logger

logger = get_logger(__name__)

EXIT_SECONDS = 10  # the timeout of each wait at exit, once a stage has raised or its result is sent
_FILE_LAYERS: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2}


class ExitTimeout(BaseException):
    """Raised to interrupt the wait for a thread or an `atexit` handler.

    It derives from `BaseException`, so that `except Exception` does not catch it.
    """


def run_exit_handlers(*, has_timeout: bool) -> None:
    """Wait for executors and non-daemon threads, and then call the `atexit` handlers.

    Args:
        has_timeout: Whether to abort each wait after at most `EXIT_SECONDS`. Set it if the stage raised an
            exception, since the stage may then never have told its threads and child processes to stop.
    """
    _patch_executor_submit()
    with suppress(ExitTimeout), _raise_timeout_periodically() if has_timeout else _warn_if_shutdown_is_slow():
        with suppress(ExitTimeout):
            threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()


def flush_files() -> list[io.IOBase]:
    """Flush the standard streams and each file that is open for writing, and return those files."""
    files = _list_open_files()
    for file in (sys.stdout, sys.stderr, *files):
        try:
            file.flush()
        except Exception as error:
            logger.debug("Flushing a file at the job's exit raised %s", type(error).__name__)
    return files


def close_files(files: list[io.IOBase]) -> None:
    """Close `files`, which writes the trailers of compressed ones, and flush the C library's buffers."""
    for file in files:
        try:
            if file.fileno() > 2:
                file.close()
            else:
                file.flush()
        except Exception as error:
            logger.debug("Closing a file at the job's exit raised %s", type(error).__name__)
    ctypes.CDLL(None).fflush(None)


def _patch_executor_submit() -> None:
    """Patch `ThreadPoolExecutor.submit` to run its task in the calling thread during interpreter shutdown.

    At that point every thread pool rejects new tasks. But a thread or an `atexit` handler may still upload a
    file, and the clients of remote storage need a thread pool even to resolve a host name.
    """
    submit_to_pool = ThreadPoolExecutor.submit

    def submit_task(pool: ThreadPoolExecutor, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return submit_to_pool(pool, task, *args, **kwargs)
        except RuntimeError as error:
            if "interpreter shutdown" not in str(error):
                raise
        if threading.current_thread() not in pool._threads:
            for worker in pool._threads:  # earlier tasks finish first
                worker.join()
        future: Future[Any] = Future()
        try:
            future.set_result(task(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    ThreadPoolExecutor.submit = submit_task  # type: ignore[method-assign, assignment]


@contextmanager
def _raise_timeout_periodically() -> Iterator[None]:
    def raise_timeout(*_: object) -> None:
        raise ExitTimeout(f"the job did not wait longer than {EXIT_SECONDS} s, since its stage ended early")

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, EXIT_SECONDS, EXIT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def _warn_if_shutdown_is_slow() -> Iterator[None]:
    def print_notice() -> None:
        main = threading.main_thread()
        names = [thread.name for thread in threading.enumerate() if not (thread.daemon or thread is main)]
        awaited = (
            f"non-daemon threads: {', '.join(names)}" if names else "atexit handlers and child processes"
        )
        print(f"The stage has returned, and its job is waiting for {awaited}.", file=sys.stderr)

    timer = threading.Timer(EXIT_SECONDS, print_notice)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _list_open_files() -> list[io.IOBase]:
    """Return this process's open writable file objects, with each wrapper before the file that it wraps.

    Objects inherited from the parent process are not listed, because it called `gc.freeze` before forking.
    """
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase in kind.__mro__ or kind in _FILE_LAYERS}
    files = (
        [candidate for candidate in objects if type(candidate) in kinds and _is_writable_file(candidate)]
        if kinds
        else []
    )
    return sorted(files, key=lambda file: _FILE_LAYERS.get(type(file), 1))


def _is_writable_file(file: io.IOBase) -> bool:
    try:
        return file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except Exception as error:  # it is closed, or is no file on a disk
        logger.debug("A stream is not flushed at exit, since inspecting it raised %s", type(error).__name__)
        return False
