"""The work order, which describes the jobs that one worker process must run, and its result.

The scheduler submits work orders to a process pool, so these classes must be picklable.
"""

from dataclasses import dataclass, field

from registry.model.project import TraceSettings
from registry.model.states import JobState


@dataclass(frozen=True)
class WorkOrder:
    """Everything that a worker process needs to run one job, or several jobs of one stage at once."""

    study: str
    version_id: int
    stage: str
    job_ids: tuple[int, ...]
    labels: tuple[str, ...]
    params: tuple[str, ...]  # this and `contexts` have each job's canonical JSON, as its key hashes it
    contexts: tuple[str, ...]
    function: str
    source_sha256: str
    source_files: dict[str, str]  # the hash of each file, by path
    from_other_release: bool  # see `Source`
    held_out: tuple[str, ...]
    source_directory: str  # where the source was when it was registered
    together: int | None
    timed: bool
    timeout: float | None
    budget: str
    retry_until: int  # failures up to this ledger event are tried again
    tracking: TraceSettings
    threads: int = 1  # from `devices.discovery.choose_thread_count`
    args: list[str] | None = None  # the command-line arguments that a script's stage declares

    def get_job_label(self, job_id: int) -> str:
        """Return the display name, such as "train seed=1", of job `job_id`, which must be in this object."""
        return self.labels[self.job_ids.index(job_id)]


@dataclass(frozen=True)
class DeviceSlot:
    """A compute device (CPU or GPU) of this host, with the number of threads for a worker that uses it."""

    device: str
    hardware: str
    threads: int
    gpu_uuid: str | None = None  # with CUDA_VISIBLE_DEVICES, "cuda:0" may differ between processes

    @property
    def device_id(self) -> str:
        """An ID on which all processes of this host agree: the GPU's UUID, or else the device name."""
        return self.gpu_uuid or self.device


@dataclass(frozen=True)
class WorkOrderResult:
    """The states of the jobs in a `WorkOrder` after a worker process has handled it."""

    states: dict[int, JobState] = field(default_factory=dict)  # by job
    # The jobs that this work order attempted. The others were claimed elsewhere.
    attempted_job_ids: tuple[int, ...] = ()
