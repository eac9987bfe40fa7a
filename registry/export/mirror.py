"""Upload of a study's parameters, metrics and results to Weights & Biases."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from registry.errors import InputError, SealbookError
from registry.export.tracker_runs import GROUP_TIME_METRIC, TIME_METRIC, TrackerRun

_DELETED_ID_MESSAGE = "previously created and deleted"  # W&B's error for a run ID that cannot be reused
_MAX_ID_ATTEMPTS = 20


def mirror_to_wandb(
    runs: Iterable[TrackerRun], *, group: str, project: str, entity: str | None
) -> Iterator[TrackerRun]:
    """Write `runs` to Weights & Biases (W&B), and yield each one after it is written.

    W&B's environment variables, such as `WANDB_MODE`, select the destination.

    Args:
        group: The name of the W&B run group that contains all the runs.
        project: The name of the W&B project.
        entity: The W&B user or team that owns the project, or None for W&B's default.

    Raises:
        InputError: The `wandb` package is not installed.
        SealbookError: W&B reported an error.
    """
    try:
        import wandb
    except ImportError:
        raise InputError(
            'The mirror needs the wandb package. In Sealbook\'s directory, run: pip install ".[wandb]"'
        ) from None

    # The machine that mirrors is not the one that trained, so nothing about it is recorded.
    settings = wandb.Settings(
        silent=True,
        console="off",
        disable_git=True,
        disable_code=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    try:
        for run in runs:
            init_run = partial(
                wandb.init,
                project=project,
                entity=entity,
                group=group,
                name=run.name,
                job_type=run.kind,
                config=run.config,
                resume="allow",
                settings=settings,
            )
            with _init_wandb_run_with_id_fallback(init_run, run.id, wandb.Error) as wandb_run:
                if run.history:
                    wandb_run.define_metric("epoch")
                    metric_names = {name for row in run.history for name in row}
                    for time_metric in {TIME_METRIC, GROUP_TIME_METRIC} & metric_names:
                        wandb_run.define_metric(time_metric)
                    wandb_run.define_metric("*", step_metric="epoch")
                for step, row in enumerate(run.history):
                    wandb_run.log(row, step=step, commit=True)
                wandb_run.summary.update(run.summary)
            yield run
    except wandb.Error as error:
        raise SealbookError(
            f"Weights & Biases reports: {error}\n"
            "Run `wandb login`, or set WANDB_MODE=offline to write files.\n"
            # Some releases of wandb answer a deleted ID with nothing but a timeout.
            "If you have deleted mirrored runs, W&B may refuse their IDs: choose another --project."
        ) from None
    finally:
        wandb.teardown()


def _init_wandb_run_with_id_fallback(
    init_run: Callable[..., Any], first_id: str, error_type: type[Exception]
) -> Any:
    """Start a Weights & Biases (W&B) run by calling `init_run(id=...)`, and return that run.

    W&B rejects the ID of a deleted run by raising `error_type`. The IDs tried are `first_id`, then `first_id`
    plus "-2", "-3" and so on. The sequence is fixed, so that a later upload resumes the same W&B run.
    """
    *earlier, last = [first_id, *(f"{first_id}-{number}" for number in range(2, _MAX_ID_ATTEMPTS + 1))]
    for run_id in earlier:
        try:
            return init_run(id=run_id)
        except error_type as error:
            if _DELETED_ID_MESSAGE not in str(error):
                raise
    return init_run(id=last)
