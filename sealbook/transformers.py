"""A callback for the `Trainer` of Transformers that records metrics and progress in the running job."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from registry import InputError, Job, current_job
from registry.job.sharing import list_current_jobs
from registry.job.values import to_optional_float

if not find_spec("transformers"):
    raise ModuleNotFoundError(
        'sealbook.transformers needs Transformers. Install it with: pip install "transformers[torch]"',
        name="transformers",
    )

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

__all__ = ["SealbookCallback"]


class SealbookCallback(TrainerCallback):
    """A Transformers `Trainer` callback that records training metrics and progress in a Sealbook job.

    In distributed training, only the process with global rank 0 records. The callback does nothing when the
    code is not running inside a job.

    Args:
        job: The job to record in. Defaults to `current_job()`.
    """

    def __init__(self, job: Job | None = None) -> None:
        self._job = job

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Update the trainer's saved path of its best checkpoint to the current output directory.

        The saved path is out of date if the job has resumed in a different directory, for example on another
        host.

        Args:
            args: The training arguments, whose `output_dir` holds the checkpoints.
            state: The trainer's state, whose `best_model_checkpoint` is updated.
            control: Unused.
        """
        best_checkpoint = Path(str(args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")
        if state.best_global_step and best_checkpoint.is_dir() and list_current_jobs():
            state.best_model_checkpoint = str(best_checkpoint)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Pass `logs` to `job.log`, at the global step.

        Args:
            args: Unused.
            state: The trainer's state, which has the global step.
            control: Unused.
            logs: The values by name. Those that are None or not a single number are skipped.

        Raises:
            InputError: A name is invalid, or the callback has no `job` and the stage runs several at once.
        """
        if job := self._get_job_on_rank_zero(state):
            numbers = {}
            for name, value in (logs or {}).items():
                with suppress(InputError):
                    if value is not None:
                        numbers[name] = to_optional_float(name, value)
            job.log(numbers, state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Report the fraction of steps that are complete to `job.progress`.

        Args:
            args: Unused.
            state: The trainer's state, which has the global step and the number of steps.
            control: Unused.
        """
        if state.max_steps > 0 and (job := self._get_job_on_rank_zero(state)):
            job.progress(state.global_step / state.max_steps)

    def _get_job_on_rank_zero(self, state: TrainerState) -> Job | None:
        return (self._job or current_job()) if state.is_world_process_zero else None
