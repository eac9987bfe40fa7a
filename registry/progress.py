"""Progress reporting for long operations. Listeners decide whether and how to display it."""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

BYTES_UNIT = "bytes"


@dataclass(eq=False)
class Task:
    """The progress of one operation: `completed` out of `total` (None if unknown), counted in `unit`."""

    description: str  # such as "Checking stored files"
    total: int | None
    unit: str
    completed: int = 0
    start_time: float = field(default_factory=time.monotonic)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def advance(self, amount: int = 1) -> None:
        """Add `amount` to `completed`. This is thread-safe."""
        with self._lock:
            self.completed += amount

    def track_chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each of the `chunks`, and add its length in bytes to this task's progress."""
        for chunk in chunks:
            self.advance(len(chunk))
            yield chunk


class ProgressListener(Protocol):
    """An object that is notified when a `Task` starts or ends, for example to draw a progress bar.

    Its methods may be called from any thread.
    """

    def on_task_start(self, task: Task, /) -> None:
        """Handle the start of `task`."""

    def on_task_end(self, task: Task, /) -> None:
        """Handle the end of `task`, whether it succeeded or failed."""


_listeners: list[ProgressListener] = []
os.register_at_fork(after_in_child=_listeners.clear)


@contextmanager
def track_task(description: str, total: int | None = None, unit: str = BYTES_UNIT) -> Iterator[Task]:
    """Report the progress of the operation in the `with` block, and yield the `Task` that counts it.

    Every attached listener, such as a progress bar, is notified when the block starts and when it ends.

    Args:
        description: The text that describes the operation to the user.
        total: The total amount of work, or None if it is unknown.
        unit: The unit in which the work is counted, such as "bytes".
    """
    task = Task(description, total, unit)
    with ExitStack() as stack:
        for listener in _listeners:
            listener.on_task_start(task)
            stack.callback(listener.on_task_end, task)
        yield task


@contextmanager
def attach_listener(listener: ProgressListener) -> Iterator[None]:
    """Notify `listener` of the tasks that start within the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners[:] = [other for other in _listeners if other is not listener]
