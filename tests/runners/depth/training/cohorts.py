"""A small cohort of every kind of run."""

from itertools import cycle

from runners.depth.training.settings import Settings, Trial
from runners.depth.training.trainer import Trainer
from tests.runners.depth.engines.cases import make_examples

WIDTHS = (30, 40, 36, 32, 28, 24, 5)
ARMS = ("unit_dropout", "subset5", "plain")


def make_trainer(factory, device, runs, epochs=2, arms=ARMS, widths=WIDTHS, steps=3, batch=4):
    settings = Settings(hidden=widths[1:-1], epochs=epochs, batch=batch, validate_every=1)
    trials = [Trial(arm=arm, seed=seed, rate=0.05) for arm, seed in zip(cycle(arms), range(runs))]
    data = make_examples(widths, device, n=steps * batch)
    return Trainer(settings, trials, data, data, factory)


def train_cohort(*args, **options):
    trainer = make_trainer(*args, **options)
    while not trainer.is_finished:
        trainer.train_epoch()
    return trainer
