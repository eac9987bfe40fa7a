"""An Optuna callback that records each finished trial in the running job."""

from importlib.util import find_spec

from registry import InputError, Job, current_job
from registry.formats.values import to_json_text

if not find_spec("optuna"):
    raise ModuleNotFoundError(
        "sealbook.optuna needs Optuna. Install it with: pip install optuna", name="optuna"
    )

from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

__all__ = ["SealbookCallback"]


class SealbookCallback:
    """An Optuna callback that records each finished trial with `Job.trial`.

    It does nothing when the code is not running inside a Sealbook job.

    Args:
        job: The job to record in. Defaults to `current_job()`.
    """

    def __init__(self, job: Job | None = None) -> None:
        self._job = job

    def __call__(self, study: Study, trial: FrozenTrial) -> None:
        """Record `trial` if it has finished. A pruned or failed trial has None for each objective.

        Args:
            study: The Optuna study, which names the objectives.
            trial: The trial to record.

        Raises:
            InputError: The callback has no `job`, and the stage runs several jobs at once.
        """
        if trial.state.is_finished() and (job := self._job or current_job()):
            names = _list_objective_names(study)
            # Optuna gives a pruned trial its last intermediate value, which would pass for a final one.
            values = trial.values if trial.state == TrialState.COMPLETE else [None] * len(names)
            params = {name: _convert_to_json_value(value) for name, value in trial.params.items()}
            job.trial(params, dict(zip(names, values, strict=True)))


def _list_objective_names(study: Study) -> list[str]:
    count = len(study.directions)
    return study.metric_names or (["value"] if count == 1 else [f"value_{i}" for i in range(count)])


def _convert_to_json_value(value: object) -> object:
    """Return `value`, or its name or text if JSON cannot hold it.

    A categorical choice may be any object, such as a class.
    """
    try:
        to_json_text("A trial's parameter", value)
    except InputError:
        return str(getattr(value, "__name__", value))
    return value
