"""A Lightning logger that records metrics in the running job."""

import os
import pickle
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from registry import InputError, Job, current_job
from registry.job.checkpoint_paths import allocate_version_name, relocate_paths
from registry.job.running import EndedJob
from registry.job.values import to_optional_float

# The Trainer of either package accepts a logger of the other, and both store the rank in the same attribute.
if TYPE_CHECKING or find_spec("lightning"):
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.utilities import rank_zero_only
elif find_spec("pytorch_lightning"):
    from pytorch_lightning.loggers import Logger
    from pytorch_lightning.utilities import rank_zero_only
else:
    raise ModuleNotFoundError(
        "sealbook.lightning needs Lightning. Install it with: pip install lightning", name="lightning"
    )

__all__ = ["SealbookLogger"]


class SealbookLogger(Logger):
    """A Lightning logger that records the numeric metrics of the rank 0 process with `Job.log`.

    It records nothing when the code is not running inside a Sealbook job.

    Args:
        job: The job to record in. Defaults to `current_job()`.
        save_dir: The root directory for Lightning's own files, such as checkpoints. Each logger gets a
            separate subdirectory, so that concurrent jobs never load each other's checkpoints.
    """

    def __init__(
        self, job: Job | None = None, *, save_dir: str | os.PathLike[str] = "lightning_logs"
    ) -> None:
        super().__init__()
        _patch_checkpoint_path_loading()
        self._job = job
        self._root = os.fspath(save_dir)  # it may be a URL
        self._unique_name = uuid.uuid4().hex[:12]
        self._directory: str | None = None

    @property
    def save_dir(self) -> str:
        """The directory in which Lightning writes this logger's files, such as checkpoints.

        It is chosen at first access, when the process's rank is known. In distributed training, Lightning
        sends the directory of rank 0 to the other ranks.
        """
        if self._directory is None:
            job = self._job or _get_single_job_or_none()
            name = (
                allocate_version_name(job, self._root) if job and vars(rank_zero_only)["rank"] == 0 else None
            )
            self._directory = f"{self._root}/{name or self._unique_name}"
        return self._directory

    # Lightning puts checkpoints under save_dir/name/version, and `save_dir` is already unique.
    @property
    def name(self) -> str:
        """The experiment name, which is empty."""
        return ""

    @property
    def version(self) -> str:
        """The experiment version, which is empty."""
        return ""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Pass `metrics` to `job.log`, on rank zero only.

        Args:
            metrics: The values by name. Those that are None or not a single number are skipped.
            step: The step to record them at.

        Raises:
            InputError: A name is invalid, or the logger has no `job` and the stage runs several jobs at once.
        """
        if job := self._job or current_job():
            numbers = {}
            for name, value in metrics.items():
                with suppress(InputError):
                    if value is not None:
                        numbers[name] = to_optional_float(name, value)
            job.log(numbers, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, because Sealbook already records a job's parameters from the study's definition.

        Args:
            params: Ignored, as are all other arguments.
        """

    def __getstate__(self) -> dict[str, Any]:
        """Return the logger's state for pickling, with its `Job` serialized as nested pickle bytes.

        The processes that Lightning spawns need the job. But a checkpoint that contains this logger must also
        load after the job has ended, so `__setstate__` restores the job only if it is still running.
        """
        return self.__dict__ | {"_job": pickle.dumps(self._job)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A logger that Sealbook 0.2.0 pickled into a checkpoint has `_folder`.
        self.__dict__ |= {"_directory": state.get("_folder")} | state | {"_job": None}
        job = pickle.loads(state["_job"])
        if job and not isinstance(job._running, EndedJob):
            self._job = job
        _patch_checkpoint_path_loading()


def _get_single_job_or_none() -> Job | None:
    with suppress(InputError):  # a stage with `together` runs several jobs at once
        return current_job()
    return None


def _patch_checkpoint_path_loading() -> None:
    """Patch Lightning's `ModelCheckpoint` to update the paths in its saved state when it loads that state.

    A resumed job may have a different working directory, for example on another host. Without the patch,
    `ModelCheckpoint` forgets its best models if its `dirpath` differs from the saved one. Lightning gives a
    logger no hook to prevent that.
    """
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if callbacks := sys.modules.get(f"{package}.callbacks"):
            _wrap_load_state_dict(callbacks.ModelCheckpoint)


@cache
def _wrap_load_state_dict(callback_class: Any) -> None:
    load_state_dict = callback_class.load_state_dict

    @wraps(load_state_dict)
    def load_state_with_updated_paths(callback: Any, state_dict: dict[str, Any]) -> None:
        load_state_dict(callback, relocate_paths(state_dict))

    callback_class.load_state_dict = load_state_with_updated_paths
