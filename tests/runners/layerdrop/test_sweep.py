from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from registry import CheckError
from runners.depth.engines.interface import Examples
from runners.depth.inference.sweep import compute_all_mask_logits
from runners.depth.model import initialise_network
from runners.layerdrop import sweep
from runners.layerdrop.outcomes import Outcomes
from runners.layerdrop.states import State

WIDTHS = (9, 12, 10, 8, 7, 6, 3)
VALIDATION = Examples(torch.rand(20, 9, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 3)


def verify_checkpoint(*, recorded_seed=1, epoch=5):
    logits = initialise_network(WIDTHS, recorded_seed).forward(VALIDATION.inputs)
    ce = F.cross_entropy(logits, VALIDATION.labels, reduction="none")
    record = {"validation_final": {"predictions": logits.argmax(1).numpy(), "ce": ce.numpy()}}
    run = SimpleNamespace(
        params={"arm": "residual", "seed": 1},
        load=record.get,
        rows={"checkpoints": [{"endpoint": "final", "epoch": epoch}]}.get,
        history={"validation_ce": [(5, float(ce.mean())), (10, float(ce.mean()) - 0.001)]}.get,
    )
    state = State(run, "final", initialise_network(WIDTHS, 1))
    sweep.verify_full_network_outcomes(
        state,
        VALIDATION,
        Outcomes.from_logits(compute_all_mask_logits(state.network, VALIDATION.inputs), VALIDATION.labels),
    )


def test_weights_other_than_those_that_training_validated_are_refused():
    verify_checkpoint(recorded_seed=1)
    with pytest.raises(CheckError, match="residual/1/final does not reproduce"):
        verify_checkpoint(recorded_seed=2)


def test_weights_of_another_epoch_than_the_checkpoint_claims_are_refused():
    with pytest.raises(CheckError, match="at its epoch, 10"):
        verify_checkpoint(epoch=10)


def test_a_sweep_one_bit_away_from_the_forward_pass_is_refused(monkeypatch):
    monkeypatch.setattr(
        sweep,
        "compute_all_mask_logits",
        lambda *args: compute_all_mask_logits(*args).nextafter(torch.tensor(9.0)),
    )
    with pytest.raises(CheckError, match="bit for bit"):
        verify_checkpoint(recorded_seed=1)
