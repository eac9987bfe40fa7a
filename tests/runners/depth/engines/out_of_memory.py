"""Tests of an engine on a fake GPU with too little memory. A subclass supplies the fixture `factory`."""

import gc

import pytest
import torch

from registry import SealbookError
from runners.depth.engines.interface import Epoch
from tests.runners.depth.engines.cases import assert_same_bits, copy_run_state
from tests.runners.depth.training.cohorts import make_trainer, train_cohort


class MemoryContract:
    RUNS, STEPS = 6, 3
    # Fractions of the cohort's peak memory, each of which causes the error at a different allocation.
    SHARES = (0.9, 0.7, 0.5)

    def copy_outcome(self, trainer):
        selected = {run: (best.epoch, best.validation.ce) for run, best in trainer.selected.items()}
        return [copy_run_state(trainer.engine, run) for run in range(self.RUNS)], selected

    def test_a_cohort_that_does_not_fit_is_halved_and_reaches_the_same_weights(
        self, fake_gpu, factory, capsys
    ):
        unlimited = train_cohort(factory, "cuda", self.RUNS, steps=self.STEPS)
        peak_bytes, expected = fake_gpu.peak, self.copy_outcome(unlimited)
        assert (unlimited.engine.max_resident_runs, capsys.readouterr().err) == (self.RUNS, "")
        del unlimited
        for share in self.SHARES:
            gc.collect()  # Triton's interpreter leaves tensors in cycles
            fake_gpu.memory = share * peak_bytes
            limited = train_cohort(factory, "cuda", self.RUNS, steps=self.STEPS)
            assert limited.engine.max_resident_runs < self.RUNS
            assert f"training goes on with {limited.engine.max_resident_runs}." in capsys.readouterr().err
            assert_same_bits(self.copy_outcome(limited), expected)
            del limited

    def test_running_out_of_memory_during_training_loses_no_epoch(self, fake_gpu, factory):
        expected = self.copy_outcome(train_cohort(factory, "cuda", self.RUNS, steps=self.STEPS))
        trainer = make_trainer(factory, "cuda", self.RUNS, steps=self.STEPS)
        trainer.train_epoch()
        fake_gpu.memory = fake_gpu.allocated  # another program has taken all the rest
        trainer.train_epoch()
        assert trainer.engine.max_resident_runs < self.RUNS
        fake_gpu.memory *= 2
        assert_same_bits(self.copy_outcome(trainer), expected)

    def test_a_gpu_too_small_for_one_run_suggests_the_cpu(self, fake_gpu, factory):
        fake_gpu.memory = 10_000
        with pytest.raises(SealbookError, match=r"(?s)even one run.*--device cpu"):
            train_cohort(factory, "cuda", self.RUNS, steps=self.STEPS)

    def test_another_error_is_not_treated_as_out_of_memory(self, fake_gpu, factory):
        engine = make_trainer(factory, "cuda", self.RUNS).engine
        out_of_range_epoch = Epoch(torch.full((1, 4), 999), torch.ones(1, 4))
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            engine.train_epoch([out_of_range_epoch] * self.RUNS)
        assert engine.max_resident_runs == self.RUNS
