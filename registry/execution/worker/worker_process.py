"""Handles for controlling job processes, and the fork server process from which they are forked."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from multiprocessing.connection import wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

from registry.execution.devices import discovery
from registry.execution.devices.discovery import THREAD_VARIABLES
from registry.execution.worker.failures import Failure
from registry.execution.worker.messages import MessageType
from registry.execution.worker.stage_runner import Assignment, describe_interruption
from registry.handle import Registry
from registry.job import signals
from registry.model.states import JobState, Status

RUN_DIRECTORY_VARIABLE = "SEALBOOK_RUN_FOLDER"  # a directory that the jobs of one run share on one host

_EXTERNAL_SIGNALS = (signal.SIGKILL, *signals.TERMINATION_SIGNALS, *signals.USER_SIGNALS)


class ForkServer:
    """A handle on a fork server, a process that preloads libraries and forks job processes.

    The constructor starts the process.
    """

    def __init__(self, registry: Registry, version_id: int, run_directory: Path) -> None:
        self.version_id = version_id
        self.loaded_modules: set[str] = set()  # the modules that it has been told to preload
        registry_settings = {
            "database": registry.db.location.address,
            "store": registry.store_url,
            "registry_id": registry.id,
        }
        variables = (
            discovery.get_cuda_environment()
            | dict.fromkeys(THREAD_VARIABLES, "1")
            | {RUN_DIRECTORY_VARIABLE: str(run_directory)}
        )
        local_socket, remote_socket = socket.socketpair()
        with remote_socket:
            # In a new session it does not receive Ctrl-C, which the supervisor must record.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "registry.execution.worker", str(remote_socket.fileno())],
                pass_fds=[remote_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
                env=os.environ | variables,
            )
        self.pipe = Pipe(local_socket.detach())
        with suppress(ConnectionError):
            self.pipe.send(registry_settings)

    def fork_job(self, assignment: Assignment, modules: Sequence[str]) -> "JobProcess":
        """Fork the process for `assignment` once the server has imported `modules`, and return its handle."""
        local_socket, remote_socket = socket.socketpair()
        with remote_socket, suppress(ConnectionError):  # `JobProcess` reports the fork server's death
            self.pipe.send((modules, assignment))
            send_handle(self.pipe, remote_socket.fileno(), self._process.pid)
        self.loaded_modules.update(modules)
        return JobProcess(self, Pipe(local_socket.detach()), assignment.attempt_path)

    def is_alive(self) -> bool:
        """Return whether the fork server is still running."""
        return self._process.poll() is None

    def terminate(self) -> int:
        """Kill the fork server's process group if it is running, and return its exit code."""
        if self.is_alive():
            _kill_process_group(self._process.pid)
        self.pipe.close()
        return self._process.wait()


class JobProcess:
    """A handle on the process that runs a job or group of jobs, to receive its messages and kill it."""

    def __init__(self, fork_server: ForkServer, pipe: Pipe, attempt_path: Path) -> None:
        self._fork_server, self._pipe, self._attempt_path = fork_server, pipe, attempt_path
        self._pid: int | None = None
        self._exit_code: int | None = None

    def receive_message(self, timeout: float) -> tuple[MessageType | None, Any]:
        """Return the next `(type, content)` message from the job's process or the server that forked it.

        Return `(None, None)` if no message arrives within `timeout` seconds. The last message has the type
        `exited`.
        """
        pipes = [pipe for pipe in (self._pipe, self._fork_server.pipe) if not pipe.closed]
        ready = wait(pipes, timeout)
        if self._pipe in ready:
            try:
                message_type, content = pickle.loads(self._pipe.recv_bytes())
            except (EOFError, OSError):
                self._pipe.close()
                return None, None
            if message_type == "started":
                self._pid = content
            return message_type, content
        return self._receive_from_fork_server() if ready else (None, None)

    def is_paused(self) -> bool:
        """Return whether the process is stopped, as by SIGSTOP."""
        with suppress(psutil.Error):
            return self._pid is not None and psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False

    def describe_exit(self) -> Failure:
        """Return the failure to record for a process that exited without sending a result."""
        code = self._exit_code or 0
        if -code in _EXTERNAL_SIGNALS:
            cause = f"{signal.Signals(-code).name}{' (out of memory?)' * (-code == signal.SIGKILL)}"
            return Failure.from_state(JobState(Status.INTERRUPTED, f"its process was ended by {cause}", 1))
        if received_signal := signals.read_received_signal(self._attempt_path):
            return describe_interruption(received_signal)
        if code < 0:
            return Failure.from_state(
                JobState(Status.FAILED, f"its process crashed ({signal.strsignal(-code)}).", 1)
            )
        full = JobState(Status.FAILED, f"its process exited with code {code}.", 1)
        return Failure(full, JobState(Status.FAILED, "its process exited.", 1))

    def terminate(self) -> None:
        """Kill the process if it is still running, and wait until it and its descendants have exited."""
        if self._exit_code is None:
            if self._pid is None:  # the fork server is still importing libraries
                self._exit_code = self._fork_server.terminate()
            else:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)  # the fork server then kills its descendants
                self._receive_from_fork_server()
        self._pipe.close()

    def _receive_from_fork_server(self) -> tuple[MessageType, Any]:
        try:
            message_type, self._exit_code = self._fork_server.pipe.recv()
        except (EOFError, OSError):
            if self._pid is not None:
                _kill_process_group(self._pid)
            message_type, self._exit_code = "exited", self._fork_server.terminate()
        return message_type, None


def _kill_process_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
