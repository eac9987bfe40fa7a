"""The telemetry that is recorded between epochs, batched over a cohort."""

from collections import Counter

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from runners.depth.engines.explicit import ExplicitEngine
from runners.depth.engines.graph import GraphEngine
from runners.depth.model import count_mask_macs
from runners.depth.training.jobs import TrainingPause
from runners.halfdrop.recorder import Recorder
from tests.runners.depth.training.cohorts import WIDTHS, make_trainer


class FakeJob:
    """The part of a job's interface that the recorder uses."""

    def __init__(self):
        self.params, self.logged = {"telemetry_every": 1}, {}

    def log(self, values, step=None):
        self.logged |= {(name, step): value for name, value in values.items() if "seconds" not in name}

    def save(self, name, arrays):
        self.logged[name] = {key: array.tolist() for key, array in arrays.items()}


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation] += not operation.is_view
        return operation(*args, **(kwargs or {}))


def create_recorder(trainer):
    jobs = {run: FakeJob() for run in range(len(trainer.trials))}
    pause = TrainingPause(trainer, jobs, {})
    return Recorder(pause), pause


def train_and_record(trainer):
    recorder, pause = create_recorder(trainer)
    recorder.record_epoch(pause)
    while not trainer.is_finished:
        pause = TrainingPause(trainer, pause.jobs, trainer.train_epoch())
        recorder.record_epoch(pause)
    recorder.log_final_training_scores(pause)
    return [job.logged for job in pause.jobs.values()]


def test_a_run_records_the_same_values_in_a_cohort_as_one_at_a_time():
    batched, sequential = (make_trainer(ExplicitEngine, "cpu", runs=5) for _ in range(2))
    sequential.engine.max_resident_runs = 1
    actual, expected = train_and_record(batched), train_and_record(sequential)
    for actual_log, expected_log in zip(actual, expected, strict=True):
        assert actual_log.pop("pairing") == expected_log.pop("pairing")
        assert list(actual_log) == list(expected_log)
        np.testing.assert_allclose(
            *(np.array([*run_log.values()], float) for run_log in (actual_log, expected_log)), rtol=1e-12
        )
    assert len({run_log["telemetry/stem.weight/displacement/l2", 2] for run_log in actual}) == 5
    assert ("telemetry/stem.weight/gradient/l2", 0) not in actual[0]


def test_each_further_run_adds_only_a_small_share_of_the_operations():
    def count_operations(runs):
        recorder, pause = create_recorder(make_trainer(ExplicitEngine, "cpu", runs))
        with OperationCounter() as counter:
            recorder.record_epoch(pause)
        return counter.counts.total()

    single_run_count = count_operations(1)
    assert (count_operations(11) - single_run_count) / 10 < single_run_count / 4


def test_the_previous_networks_are_stored_on_the_host(fake_gpu):
    trainer = make_trainer(GraphEngine, "cuda", runs=6)
    recorder, pause = create_recorder(trainer)
    before = fake_gpu.allocated
    recorder.record_epoch(pause)
    assert ("telemetry/train/ce", 0) in pause.jobs[5].logged
    assert fake_gpu.allocated - before < 4 * count_mask_macs(WIDTHS)  # the bytes of one network
