"""Record the halfdrop study's training metrics, detailed statistics and input hashes between epochs."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Annotated

import torch
from pydantic import Field

from runners.depth.checkpoints import THREADS
from runners.depth.engines.cuda import use_device
from runners.depth.evaluation import Score, compute_logits, score_logits, score_network
from runners.depth.examples import take_first_examples
from runners.depth.model import Network
from runners.depth.training import snapshots
from runners.depth.training.jobs import TrainingPause
from runners.depth.training.settings import Parameters, is_scheduled_epoch
from runners.halfdrop import telemetry
from runners.halfdrop.pairing import PairingHasher, hash_tensors

CURVE_EXAMPLES = 10_000
PROBE_EXAMPLES = 128
_PREVIOUS_WEIGHTS_NAME = "at-last-telemetry"


class TelemetrySettings(Parameters):
    """The job parameter that sets how often detailed telemetry is logged."""

    telemetry_every: Annotated[int, Field(strict=True, ge=0)] = 10
    """In epochs; 0 turns it off."""


class Recorder:
    """A logger of metrics for several networks that are trained together.

    It logs training loss and accuracy, statistics of weights, gradients and activations, and hashes of each
    network's training inputs. Construct it from the first `TrainingPause` that the training loop yields, and
    call `record_epoch` with that pause and every later one. When training is resumed, omit the call for the
    first pause, because that epoch was recorded before the interruption.
    """

    def __init__(self, pause: TrainingPause) -> None:
        self._trainer = trainer = pause.trainer
        self._telemetry_periods = {
            run: TelemetrySettings.from_params(job.params).telemetry_every for run, job in pause.jobs.items()
        }
        self._previous_networks: dict[int, Network] = {}  # on the host: at full width, 48 of them are 2.3 GB
        training, validation = trainer.training, trainer.validation
        data_sha256 = hash_tensors([training.inputs, training.labels, validation.inputs, validation.labels])

        def create_hashers(runs: Sequence[int]) -> list[PairingHasher]:
            initial = [
                trainer.initial[run] if trainer.epoch else trainer.engine.get_network(run).to("cpu")
                for run in runs
            ]
            with ThreadPoolExecutor(THREADS) as threads:
                return list(threads.map(partial(PairingHasher, data_sha256=data_sha256), initial))

        self._pairings = dict(trainer.map_runs(pause.runs, create_hashers))
        if trainer.epoch:
            self._restore_state(pause)

    def record_epoch(self, pause: TrainingPause) -> None:
        """Log the metrics that are scheduled for the epoch that just ended, for each network in training.

        They are the training loss and accuracy, and statistics of weights, gradients and activations. After
        the last epoch, the hashes of each network's initial weights, data and random numbers are also saved.

        Args:
            pause: The state of training after that epoch.
        """
        trainer, epoch = self._trainer, self._trainer.epoch
        for run, report in pause.reports.items():
            self._pairings[run].hash_epoch_draws(report.draws)
        validated_runs = [run for run, report in pause.reports.items() if report.validation]
        for run, curve in trainer.map_runs(validated_runs, self._score_training_sample):
            pause.jobs[run].log({"train_ce": curve.ce, "train_accuracy": curve.accuracy}, step=epoch)
        telemetry_runs = [run for run in pause.runs if self._telemetry_periods[run]]
        due_runs = [
            run
            for run in telemetry_runs
            if is_scheduled_epoch(epoch, self._telemetry_periods[run], trainer.settings.epochs)
        ]
        for run, values in trainer.map_runs(due_runs, self._collect_telemetry):
            pause.jobs[run].log({f"telemetry/{name}": value for name, value in values.items()}, step=epoch)
        if pause.is_last:
            for run, job in pause.jobs.items():
                job.save("pairing", self._pairings[run].to_arrays())
        if pause.is_snapshot_due:
            for run in telemetry_runs:
                snapshots.write_network(
                    pause.jobs[run].workdir, _PREVIOUS_WEIGHTS_NAME, self._previous_networks[run]
                )

    def log_final_training_scores(self, pause: TrainingPause) -> None:
        """Log the cross-entropy and accuracy of each run's best and final weights on the training split."""
        training = self._trainer.training

        def score_on_training_set(network: Network) -> Score:
            with self._use_training_precision():
                return score_network(network.copy(training.inputs.device), training)

        for job, endpoint, train_score in pause.map_checkpoints(score_on_training_set):
            job.log(
                {
                    f"{endpoint.name}/train_ce": train_score.ce,
                    f"{endpoint.name}/train_accuracy": train_score.accuracy,
                }
            )

    def _restore_state(self, pause: TrainingPause) -> None:
        # A running hash cannot be stored, so it is fed the same draws again.
        for by_run in self._trainer.regenerate_random_draws():
            for run, draws in by_run.items():
                self._pairings[run].hash_epoch_draws(draws)
        for run, job in pause.jobs.items():
            if self._telemetry_periods[run]:
                self._previous_networks[run] = snapshots.read_network(job.workdir, _PREVIOUS_WEIGHTS_NAME)

    def _score_training_sample(self, runs: Sequence[int]) -> list[Score]:
        sample = take_first_examples(self._trainer.training, CURVE_EXAMPLES)
        with self._use_training_precision():
            return score_logits(
                [compute_logits(self._trainer.copy_network(run), sample.inputs) for run in runs],
                sample.labels,
            )

    def _collect_telemetry(self, runs: Sequence[int]) -> list[telemetry.MetricValues]:
        start, trainer = time.perf_counter(), self._trainer
        networks = [trainer.copy_network(run) for run in runs]
        momenta = [trainer.engine.get_momentum(run) for run in runs]
        gradients = [trainer.engine.compute_gradient(run) for run in runs]
        previous_networks = [self._previous_networks[run] for run in runs] if trainer.epoch else []
        with self._use_training_precision():
            on_training = torch.stack(
                [compute_logits(network, trainer.training.inputs) for network in networks]
            )
        on_validation = torch.stack([trainer.get_validation_logits(run) for run in runs])
        metrics = (
            telemetry.prefix_names(
                "train", telemetry.compute_classification_metrics(on_training, trainer.training.labels)
            )
            | telemetry.prefix_names(
                "validation",
                telemetry.compute_classification_metrics(on_validation, trainer.validation.labels),
            )
            | telemetry.compute_parameter_metrics(networks, momenta, gradients, previous_networks)
            | telemetry.prefix_names(
                "probe",
                telemetry.compute_layer_metrics(
                    networks, take_first_examples(trainer.training, PROBE_EXAMPLES)
                ),
            )
        )
        values = list(
            map(
                telemetry.drop_skipped_layer_gradient_metrics,
                telemetry.copy_metrics_to_host(metrics),
                gradients,
            )
        )
        # The stored weights are replaced last, when nothing more can run out of device memory. Otherwise a
        # retry would measure the displacement from the new weights.
        for run, network in zip(runs, networks, strict=True):
            self._store_previous_network(run, network)
        time_share = {"seconds": (time.perf_counter() - start) / len(runs)}
        return [run_values | time_share for run_values in values]

    def _store_previous_network(self, run: int, network: Network) -> None:
        """Store a host copy of `network`, against which the next weight change of `run` is measured.

        An earlier copy is overwritten in place, because allocating memory costs more than copying.
        """
        if run not in self._previous_networks:
            self._previous_networks[run] = network.copy("cpu")
        else:
            for stored_layer, layer in zip(self._previous_networks[run].layers, network.layers, strict=True):
                stored_layer.copy_from(layer)

    def _use_training_precision(self) -> AbstractContextManager[None]:
        """Return a context manager that enables TF32 on a GPU, for scoring the training split.

        No decision depends on those scores, so they need not be exact.
        """
        return use_device(self._trainer.training.inputs.device, tf32=True)
