"""The stages `tune` and `train`."""

from runners.depth.evaluation import compute_cross_entropy, compute_logits
from runners.depth.model import Network
from runners.depth.training.jobs import TrainingPause, train_jobs
from runners.depth.training.settings import Trial
from sealbook import Arrays, InputError, Job


def tune(jobs: list[Job]) -> None:
    """Train each of `jobs` at its candidate learning rate, logging curves but saving no weights."""
    for _ in train_jobs(jobs, [Trial.from_params(job.params) for job in jobs]):
        pass


def train(jobs: list[Job]) -> None:
    """Train each of `jobs` at its chosen learning rate, and save its best and its final checkpoint."""
    trials = [Trial.from_params({**job.params, "rate": _get_learning_rate(job)}) for job in jobs]
    for pause in train_jobs(jobs, trials, save_checkpoints=True):
        if pause.is_last:
            _save_validation_outcomes(pause)


def _get_learning_rate(job: Job) -> object:
    """Return the learning rate for the training `job`.

    If the job has the parameter `rates`, the rate is looked up there under the name of the job's experimental
    condition (`arm`). Otherwise it is the rate that the earlier stage named `rates` chose.
    """
    arm, rates = job.params["arm"], job.params.get("rates")
    if not rates:
        return job.input("rates").policy("rate")["rate"]
    if not isinstance(rates, dict) or arm not in rates:
        raise InputError(
            f'The parameter "rates" gives no rate for {arm}. Write rates = {{ {arm} = 0.01, ... }}.'
        )
    return rates[arm]


def _save_validation_outcomes(pause: TrainingPause) -> None:
    """Save the validation predictions and losses of each run's best and final weights.

    A later stage checks that it reproduces them when it skips no layer.
    """
    validation = pause.trainer.validation

    def compute_predictions_and_losses(network: Network) -> Arrays:
        outputs = compute_logits(network.copy(validation.inputs.device), validation.inputs)
        record = {"predictions": outputs.argmax(1), "ce": compute_cross_entropy(outputs, validation.labels)}
        return {name: tensor.cpu().numpy() for name, tensor in record.items()}

    for job, endpoint, record in pause.map_checkpoints(compute_predictions_and_losses):
        job.save(f"validation_{endpoint.name}", record)
