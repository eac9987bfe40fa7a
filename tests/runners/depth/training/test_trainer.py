from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F

from registry import InputError
from runners.depth.engines.interface import Epoch, Examples, Run
from runners.depth.engines.reference import ReferenceEngine
from runners.depth.evaluation import score_network
from runners.depth.model import initialise_network
from runners.depth.training.settings import Settings, Trial
from runners.depth.training.trainer import Trainer

WIDTHS = (6, 16, 14, 12, 10, 8, 3)


def make_random_examples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return Examples(torch.randn(count, 6, generator=generator), torch.arange(count) % 3)


TRAINING, VALIDATION = make_random_examples(27, 0), make_random_examples(12, 1)


def make_reference_trainer(*trials, epochs=3, batch=8, validate_every=1):
    settings = Settings(hidden=WIDTHS[1:-1], epochs=epochs, batch=batch, validate_every=validate_every)
    trials = [Trial(arm=arm, seed=5, rate=rate) for arm, rate in trials]
    return Trainer(settings, trials, TRAINING, VALIDATION, ReferenceEngine)


def train_all_epochs(trainer):
    reports = []
    while not trainer.is_finished:
        reports.append(trainer.train_epoch())
    return reports


def test_decreasing_stochastic_depth_matches_a_textbook_loop():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        layers = torch.nn.ModuleList(torch.nn.Linear(a, b) for a, b in pairwise(WIDTHS))
    optimiser = torch.optim.SGD(layers.parameters(), lr=0.05, momentum=0.9)
    order, gates = (torch.Generator().manual_seed(seed) for seed in (100_005, 200_005))
    losses = []
    for epoch in range(3):
        batches = torch.randperm(27, generator=order)[:24].view(3, 8)
        for rows, draws in zip(batches, torch.rand(3, 4, generator=gates), strict=True):
            h = layers[0](TRAINING.inputs[rows]).relu()
            for j in range(1, 5):
                p = 0.8 * j / 4 * (1 - epoch / 2)
                h = (h[:, : WIDTHS[j + 1]] + (layers[j](h) / (1 - p) if draws[j - 1] >= p else 0)).relu()
            loss = F.cross_entropy(layers[5](h), TRAINING.labels[rows])
            optimiser.zero_grad(set_to_none=True)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())

    trainer = make_reference_trainer(("sd_decreasing", 0.05))
    assert train_all_epochs(trainer)[-1][0].loss == pytest.approx(sum(losses[-3:]) / 3, rel=1e-5)
    for actual, expected in zip(trainer.engine.get_network(0).layers, layers, strict=True):
        torch.testing.assert_close(tuple(actual), (expected.weight, expected.bias))


def test_a_skipped_branch_keeps_its_weights_and_momentum():
    engine = ReferenceEngine([Run(initialise_network(WIDTHS, 1), 0.1)], TRAINING)
    rows = torch.arange(8)[None]
    engine.train_epoch([Epoch(rows, torch.ones(1, 4))])
    weights = engine.get_network(0).copy().layers
    momentum = [layer.weight.clone() for layer in engine.get_momentum(0)]
    engine.train_epoch([Epoch(rows, torch.tensor([[2.0, 0, 1, 1]]))])
    skipped = [False, False, True, False, False, False]
    after = engine.get_network(0).layers
    assert [torch.equal(a.weight, b.weight) for a, b in zip(weights, after, strict=True)] == skipped
    assert [
        torch.equal(a, b.weight) for a, b in zip(momentum, engine.get_momentum(0), strict=True)
    ] == skipped
    assert [gradient is None for gradient in engine.compute_gradient(0)] == skipped


def test_the_selected_weights_are_those_of_the_lowest_validation_loss():
    trainer = make_reference_trainer(("residual", 0.1), epochs=12)
    losses = [reports[0].validation.ce for reports in train_all_epochs(trainer)]
    selected = trainer.selected[0]
    assert selected.epoch == 1 + losses.index(min(losses)) < 12
    assert score_network(selected.network, VALIDATION).ce == min(losses)


def test_a_tie_selects_the_earliest_epoch():
    trainer = make_reference_trainer(("residual", 1e-30))
    assert len({reports[0].validation.ce for reports in train_all_epochs(trainer)}) == 1
    assert trainer.selected[0].epoch == 1


def test_a_diverged_run_stops_without_affecting_the_rest_of_its_cohort():
    cohort, single = (
        make_reference_trainer(("residual", 1e20), ("unit_dropout", 0.05)),
        make_reference_trainer(("unit_dropout", 0.05)),
    )
    first, *later = train_all_epochs(cohort)
    train_all_epochs(single)
    assert first[0].divergence == "the training loss is not finite"
    assert [list(reports) for reports in later] == [[1], [1]]
    torch.testing.assert_close(
        cohort.engine.get_network(1).layers, single.engine.get_network(0).layers, rtol=0, atol=0
    )


def test_a_last_step_that_overflows_is_divergence_too():
    [reports] = train_all_epochs(make_reference_trainer(("residual", 1e30), epochs=1, batch=27))
    assert reports[0].divergence == "a validation logit is not finite"


def test_a_batch_larger_than_the_training_split_is_refused():
    with pytest.raises(InputError, match="27 training examples do not fill a batch of 64"):
        make_reference_trainer(("plain", 0.1), batch=64)
