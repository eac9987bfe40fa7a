"""Polling a user-supplied shell command that prints the total spent at a cloud provider."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from registry.attempts import budgets
from registry.errors import SealbookError
from registry.handle import Registry
from registry.model.money import parse_dollars

COMMAND_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Meter:
    """A shell command that prints the total dollars spent at a cloud provider, and how often to run it."""

    # This comes only from the command line, so that a database cannot make a host execute commands.
    command: str
    interval_seconds: float


@contextmanager
def poll_meter(
    registry: Registry, budget_name: str, meter: Meter, warn: Callable[[str], None]
) -> Iterator[None]:
    """Run the command of `meter` before, periodically during, and after the block, to track a budget's spend.

    Each dollar total that the command prints is recorded for the budget `budget_name`. If the command fails,
    a message is passed to `warn` and the block continues.
    """

    def poll_and_record_metered_total() -> None:
        try:
            output = subprocess.run(
                meter.command, shell=True, stdout=subprocess.PIPE, timeout=COMMAND_TIMEOUT_SECONDS, check=True
            ).stdout
            last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
            total = parse_dollars("Its last line", last_line)
            with registry.db.write(wait=False) as connection:
                if total != budgets.get_budget(connection, budget_name).metered:
                    budgets.record_metered_total(connection, budget_name, total)
        except subprocess.SubprocessError as error:  # its message repeats the command, which may hold a token
            warn(f"The meter command failed ({getattr(error, 'returncode', 'timed out')}); the work goes on.")
        except SealbookError as error:
            warn(f"The meter command gave no reading; the work goes on. {error}")

    def run_polling_loop() -> None:
        while not stop_event.wait(meter.interval_seconds):
            poll_and_record_metered_total()

    stop_event = threading.Event()
    poll_and_record_metered_total()
    thread = threading.Thread(target=run_polling_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        poll_and_record_metered_total()
