"""Starting job processes from a fork server, a process that has already imported the stage's libraries."""

import threading
from collections import Counter, defaultdict

from registry.execution.worker import preload
from registry.execution.worker.attempt_directory import AttemptDirectory, LockedDirectory
from registry.execution.worker.preload import PreloadPlan
from registry.execution.worker.stage_runner import Assignment
from registry.execution.worker.worker_process import ForkServer, JobProcess
from registry.handle import Registry
from registry.job import packages
from registry.model.order import DeviceSlot, WorkOrder
from registry.model.source import Source


class HostContext:
    """The state that all jobs of one run share on one machine.

    It holds a temporary directory, a cache of the stages' source code, and a record of the modules that jobs
    have imported, which are then preloaded for later jobs.
    """

    def __init__(self, registry: Registry) -> None:
        self.registry, self._lock = registry, threading.Lock()
        self._run_directory: LockedDirectory | None = None
        self._stages: dict[tuple[str, str], tuple[Source, PreloadPlan]] = {}
        # The modules that each stage function's jobs imported, in import order.
        self._modules_by_function: dict[str, dict[str, None]] = defaultdict(dict)
        self._import_counts: Counter[str] = Counter()
        self._fork_unsafe_modules: set[str] = set()
        packages.clear_version_cache()

    def get_run_directory(self) -> LockedDirectory:
        """Return the temporary directory that the run's jobs share on this host, creating it on first use."""
        with self._lock:
            self._run_directory = self._run_directory or LockedDirectory.create(self.registry.id, "run")
            return self._run_directory

    def load_stage(self, order: WorkOrder) -> tuple[Source, PreloadPlan]:
        """Return the stored source code of the stage that `order` runs, and which modules to preload.

        The result is cached for each stage function and source hash.
        """
        if (key := (order.function, order.source_sha256)) not in self._stages:
            files = {path: self.registry.store.get(digest) for path, digest in order.source_files.items()}
            source = Source(order.function, files, order.source_directory, order.from_other_release)
            self._stages[key] = source, preload.plan_preload(source)
        return self._stages[key]

    def list_preload_modules(self, order: WorkOrder, plan: PreloadPlan) -> list[str]:
        """Return the modules to import in the parent process before forking the job process for `order`.

        The list starts with `plan.modules`, which static analysis of the stage's source found. Unless
        `plan.is_strict` forbids other modules, it continues with those that earlier jobs imported while
        running, because libraries such as torch take seconds to load submodules at first use. Such a module
        is included if a job of the same stage imported it, or if at least two jobs did.

        Modules whose import has made a process unsafe to fork are excluded.
        """
        with self._lock:
            observed_modules = [
                *self._modules_by_function[order.function],
                *(name for name, count in self._import_counts.items() if count > 1),
            ]
        usable = (
            []
            if plan.is_strict
            else [name for name in observed_modules if name.partition(".")[0] not in plan.project_modules]
        )
        return [
            name for name in dict.fromkeys([*plan.modules, *usable]) if name not in self._fork_unsafe_modules
        ]

    def record_loaded_modules(self, order: WorkOrder, modules: list[str]) -> None:
        """Record that the job process for `order` imported `modules`, to preload them for later jobs."""
        with self._lock:
            self._modules_by_function[order.function] |= dict.fromkeys(modules)
            self._import_counts.update(modules)

    def mark_fork_unsafe(self, modules: list[str]) -> None:
        """Stop preloading `modules` in this run, since importing them made the process unsafe to fork."""
        self._fork_unsafe_modules.update(modules)

    def close(self) -> None:
        """Remove the temporary directory that the run's jobs shared, if it was created."""
        if self._run_directory:
            self._run_directory.remove()
            self._run_directory = None


class Launcher:
    """A launcher of job processes, which forks them from a server process that has preloaded their libraries.

    One such fork server is reused for consecutive jobs of the same study version.
    """

    def __init__(self, host_context: HostContext) -> None:
        self._host_context = host_context
        self._fork_server: ForkServer | None = None
        self._last_loaded: list[str] = []

    def launch_process(
        self, order: WorkOrder, device_slot: DeviceSlot, directory: AttemptDirectory
    ) -> JobProcess:
        """Fork the process that runs `order` on `device_slot`, and return a handle on that process.

        The fork server (the parent process) is first replaced if it has died, was started for another study
        version, or has imported modules that this stage must not have preloaded.

        Args:
            directory: The temporary directory for the process's output and other files.
        """
        source, plan = self._host_context.load_stage(order)
        fork_server = self._fork_server
        if fork_server and not (
            fork_server.version_id == order.version_id
            and fork_server.is_alive()
            and plan.is_compatible_with(fork_server.loaded_modules)
        ):
            self.close()
        self._fork_server = self._fork_server or ForkServer(
            self._host_context.registry, order.version_id, self._host_context.get_run_directory().path
        )
        self._last_loaded = [
            m
            for m in self._host_context.list_preload_modules(order, plan)
            if m not in self._fork_server.loaded_modules
        ]
        assignment = Assignment(
            order, device_slot, directory.metadata.attempts, directory.path, source, plan.imports
        )
        return self._fork_server.fork_job(assignment, self._last_loaded)

    def discard_unsafe_server(self) -> None:
        """Stop the fork server after its latest imports have made it unsafe to fork.

        Those modules are no longer preloaded, so each later job imports them itself.
        """
        self._host_context.mark_fork_unsafe(self._last_loaded)
        self.close()

    def close(self) -> None:
        """Stop the fork server, if there is one."""
        if self._fork_server:
            self._fork_server.terminate()
            self._fork_server = None
