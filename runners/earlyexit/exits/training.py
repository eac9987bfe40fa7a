"""The `heads` stage, which trains the early-exit classifiers on stored hidden states, always on the CPU.

The classifier heads are trained on the split `train`. Their temperatures, and the gates that predict their
mistakes, are fitted on the split `tune`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor, nn

from runners.earlyexit.exits.readout import NumpyMlp, Readout, build_gate_inputs
from sealbook import Arrays, InputError, Job

TEMPERATURES = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
_DEVIATION_FLOOR = 0.05
_WEIGHT_DECAY = 0.1
_LOG_EVERY = 10


@dataclass(frozen=True)
class Recipe:
    """How to train one kind of small network.

    Attributes:
        build: Creates the network from its input width.
        rate: The learning rate.
        steps: The number of optimiser steps.
    """

    build: Callable[[int], nn.Module]
    rate: float
    steps: int


def _build_mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Dropout(0.25), nn.Linear(64, 2))


HEADS = {
    "linear": Recipe(lambda width: nn.Linear(width, 2), 0.01, 300),
    "mlp": Recipe(_build_mlp, 0.002, 200),
}
GATE = Recipe(lambda width: nn.Linear(width, 2), 0.02, 300)


def compute_class_weights(labels: np.ndarray) -> np.ndarray:
    """Return a weight for each of the two classes, inversely proportional to its count, with a mean of 1."""
    inverse = 1 / np.bincount(labels, minlength=2)
    return np.asarray(inverse / inverse.mean())


def select_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the entry of `TEMPERATURES` that gives `logits` the lowest cross-entropy on `labels`."""

    def compute_loss(temperature: float) -> float:
        return -float(log_softmax(logits / temperature, axis=1)[np.arange(len(labels)), labels].mean())

    return min(TEMPERATURES, key=compute_loss)


def build_gate_targets(
    exit_predictions: np.ndarray, full_predictions: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the training targets [messages, 2] of a gate, the model that predicts an early exit's mistakes.

    The first column is whether `exit_predictions` differs from `labels`. The second is whether it does so
    while `full_predictions`, from the last decoder block, is correct.
    """
    return np.column_stack(
        [exit_predictions != labels, (exit_predictions != labels) & (full_predictions == labels)]
    )


def train_network(
    recipe: Recipe, inputs: np.ndarray, targets: Tensor, criterion: nn.Module
) -> tuple[NumpyMlp, list[float]]:
    """Train a small network with full-batch AdamW, and return it and the loss of each step.

    Args:
        recipe: The network's constructor, the learning rate and the number of steps.
        inputs: The features [examples, width], which are standardised before training.
        criterion: The loss function, which compares the network's outputs with `targets`.
    """
    mean = inputs.mean(axis=0)
    deviation = np.maximum(inputs.std(axis=0, ddof=1), _DEVIATION_FLOOR)
    x = torch.tensor((inputs - mean) / deviation, dtype=torch.float32)
    model = recipe.build(x.shape[1])
    optimiser = torch.optim.AdamW(model.parameters(), lr=recipe.rate, weight_decay=_WEIGHT_DECAY)
    losses = []
    for _ in range(recipe.steps):
        optimiser.zero_grad()
        loss = criterion(model(x), targets)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    affine = (module for module in model.modules() if isinstance(module, nn.Linear))
    layers = tuple((layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in affine)
    return NumpyMlp(mean, deviation, layers), losses


def fit_heads(
    recipe: Recipe, features: Arrays, seed: int
) -> tuple[dict[int, NumpyMlp], dict[int, list[float]]]:
    """Train one classifier head for each decoder depth, on a language model's stored hidden states.

    Args:
        recipe: The head's constructor, the learning rate and the number of steps.
        features: The hidden states at each depth, and the labels.
        seed: The seed of the initial weights.

    Returns:
        The heads and their training loss curves, both by depth.
    """
    criterion = nn.CrossEntropyLoss(
        torch.tensor(compute_class_weights(features["label"]), dtype=torch.float32)
    )
    heads, losses = {}, {}
    torch.manual_seed(seed)
    for depth, vectors in zip(features["depths"].tolist(), features["vectors"], strict=True):
        heads[depth], losses[depth] = train_network(
            recipe, vectors, torch.tensor(features["label"]), criterion
        )
    return heads, losses


def fit_gates(probabilities: Sequence[np.ndarray], labels: np.ndarray, seed: int) -> list[NumpyMlp]:
    """Train a gate, a model that predicts an early exit's mistakes, for each exit but the last.

    Args:
        probabilities: Each exit's class probabilities [messages, 2], in order of depth.
    """
    full = probabilities[-1].argmax(axis=1)
    gates = []
    torch.manual_seed(seed)
    for current, previous in zip(probabilities[:-1], [None, *probabilities], strict=False):
        targets = torch.tensor(build_gate_targets(current.argmax(axis=1), full, labels), dtype=torch.float32)
        gates.append(
            train_network(GATE, build_gate_inputs(current, previous), targets, nn.BCEWithLogitsLoss())[0]
        )
    return gates


def fit_temperatures_and_gates(heads: dict[int, NumpyMlp], tune: Arrays, seed: int) -> Readout:
    """Fit a temperature for each classifier, train models that predict its mistakes, and return them all.

    Args:
        heads: The trained classifier of each decoder depth. The last one gets no model of its mistakes.
        tune: The stored hidden states and labels of the tuning split, which both steps use.
        seed: The seed for training the models that predict mistakes.
    """
    vectors = dict(zip(heads, tune["vectors"], strict=True))
    temperatures = {d: select_temperature(head(vectors[d]), tune["label"]) for d, head in heads.items()}
    ungated = Readout(heads, temperatures, {})
    gates = fit_gates([ungated.compute_probabilities(d, vectors[d]) for d in heads], tune["label"], seed)
    return Readout(heads, temperatures, dict(zip(heads, gates, strict=False)))


def fit(job: Job) -> None:
    """Train the early-exit classifiers on stored hidden states, and save them as the checkpoint `final`.

    The checkpoint also holds their temperatures, and the models that predict their mistakes. The job
    parameter `arm` is the kind of classifier, "linear" or "mlp".
    """
    kind, seed = job.params["arm"], job.params["seed"]
    if kind not in HEADS:
        raise InputError(f'There is no head of the kind "{kind}". Use {" or ".join(HEADS)}.')
    if type(seed) is not int:
        raise InputError(f"heads.seed is {seed!r}. Give one whole number.")
    heads, losses = fit_heads(HEADS[kind], job.input("train_features").load("features"), seed)
    readout = fit_temperatures_and_gates(heads, job.input("tune_features").load("features"), seed + 1)
    job.checkpoint("final", readout.to_arrays(), epoch=HEADS[kind].steps)
    for step in range(_LOG_EVERY, HEADS[kind].steps + 1, _LOG_EVERY):
        job.log({f"loss_at_{depth}": curve[step - 1] for depth, curve in losses.items()}, step=step)
    job.log({f"temperature_at_{depth}": value for depth, value in readout.temperatures.items()})
