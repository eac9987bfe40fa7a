"""Records that a job's process received a termination signal, whatever the signal's handler then does.

A handler can turn SIGTERM into `sys.exit(0)` or an early return, which would look like success. So each
Python handler is wrapped, when it is installed, in a function that first records the signal. Signal
dispositions and masks are not changed, because child processes inherit them. `signal.set_wakeup_fd` is not
used, because asyncio needs it.
"""

import _thread
import importlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
# Schedulers send these before a preemption, but programs also use them to request a status report or a
# checkpoint. They count only if the handler exits.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

_MARKER_PREFIX = "signal-"


@dataclass
class _State:
    # Only the job's main process records signals, since a pool terminates its workers with SIGTERM.
    pid: int | None = None
    attempt_path: Path = Path()
    received: signal.Signals | None = None
    # signals from `_thread.interrupt_main` not yet handled
    simulated: set[int] = field(default_factory=set)
    deferred_calls: dict[int, ExitStack] = field(default_factory=dict)  # by process ID


_state = _State()


@dataclass(frozen=True)
class _RecordingHandler:
    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in _state.simulated:
            _state.simulated.discard(number)
        elif number in TERMINATION_SIGNALS:
            _record_signal(number)
        if (deferred := _state.deferred_calls.get(os.getpid())) is not None:
            deferred.callback(self._call_handler, number, frame)
        else:
            self._call_handler(number, frame)

    def _call_handler(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except (SystemExit, KeyboardInterrupt):
            if number in USER_SIGNALS:
                _record_signal(number)
            raise


def install_signal_recorder(attempt_path: Path) -> None:
    """Wrap all current and future Python signal handlers, so that a termination signal is recorded.

    Call this on the main thread. It stays in effect until the process exits.

    Args:
        attempt_path: The directory in which a marker file is created when such a signal arrives.
    """
    _state.pid, _state.attempt_path = os.getpid(), attempt_path
    # `signal.signal` calls this module, even from a library that imported the function before the fork.
    native: Any = importlib.import_module("_signal")
    set_native_handler, get_native_handler = native.signal, native.getsignal
    interrupt_main = _thread.interrupt_main

    def set_handler(number: int, handler: Any, /) -> Any:
        return _unwrap_handler(
            set_native_handler(number, _RecordingHandler(handler) if callable(handler) else handler)
        )

    def simulate_signal(number: signal.Signals = signal.SIGINT, /) -> None:
        """Call `_thread.interrupt_main`, marking the signal as simulated so that it is not recorded.

        Timeout decorators use that function to raise `KeyboardInterrupt` without a real signal.
        """
        if callable(get_native_handler(number)):
            _state.simulated.add(number)
        interrupt_main(number)

    native.signal, native.getsignal = set_handler, lambda number: _unwrap_handler(get_native_handler(number))
    vars(_thread)["interrupt_main"] = simulate_signal
    for number in signal.valid_signals():
        if callable(handler := get_native_handler(number)):
            set_handler(number, handler)


def get_received_signal() -> signal.Signals | None:
    """Return the first termination signal that this process has recorded, or None."""
    return _state.received


def read_received_signal(attempt_path: Path) -> signal.Signals | None:
    """Return the termination signal that a job's process received, or None if it recorded none.

    The signal is read from a marker file in the attempt's directory `attempt_path`. The file remains after
    the process exits, so this works even if the signal's handler called `os._exit`.
    """
    numbers = (*TERMINATION_SIGNALS, *USER_SIGNALS)
    return next((n for n in numbers if (attempt_path / f"{_MARKER_PREFIX}{n.name}").exists()), None)


@contextmanager
def defer_signal_handlers() -> Iterator[None]:
    """Delay Python signal handlers until the `with` block ends.

    The block can then hold a lock that a handler also takes, without risking a deadlock.
    """
    if threading.current_thread() is not threading.main_thread():  # handlers run only on the main thread
        yield
        return
    with ExitStack() as deferred:
        try:
            _state.deferred_calls[os.getpid()] = deferred
            yield
        finally:
            _state.deferred_calls.clear()


def _record_signal(number: int) -> None:
    if os.getpid() == _state.pid and _state.received is None:
        _state.received = signal.Signals(number)
        with suppress(OSError):  # a full disk must not keep the handler from running
            (_state.attempt_path / f"{_MARKER_PREFIX}{_state.received.name}").touch()


def _unwrap_handler(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _RecordingHandler) else handler
