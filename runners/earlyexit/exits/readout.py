"""The small networks that turn a hidden state into the values (signals) that early-exit rules test.

An exit is a decoder depth at which a message may be classified. Its head predicts the class. Its gate
predicts the probability that the head is wrong (`error`), and that it is wrong while the last head is right
(`benefit`).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import erf, expit, softmax

from sealbook import Arrays

Signals = dict[str, np.ndarray]
"""One value a message for each of: label, confidence, p_block, agrees and, at a gate, error and benefit."""


def build_gate_inputs(current: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
    """Return the input features [messages, 6] of a gate, the model that predicts an early exit's mistakes.

    Args:
        current: The class probabilities [messages, 2] at this exit.
        previous: The same at the previous exit, or None at the first exit.
    """
    entropy = -np.sum(current * np.log(np.maximum(current, 1e-9)), axis=1)
    current_features = [current[:, 1], current.max(axis=1), entropy]
    if previous is None:
        return np.column_stack([*current_features, np.zeros((len(current), 3))])
    agrees = current.argmax(axis=1) == previous.argmax(axis=1)
    return np.column_stack([*current_features, previous.max(axis=1), agrees, current[:, 1] - previous[:, 1]])


def compute_head_signals(current: np.ndarray, previous: np.ndarray | None) -> Signals:
    """Return the per-message values that early-exit rules test, computed from class probabilities.

    Args:
        current: The class probabilities [messages, 2] at this exit.
        previous: The same at the previous exit, or None at the first exit.

    Returns:
        The predicted `label`, its probability `confidence`, the positive class's probability `p_block`, and
        `agrees`: whether the previous exit predicted the same label.
    """
    label = current.argmax(axis=1)  # SAFE on a tie.
    agrees = np.zeros(len(current), dtype=bool) if previous is None else label == previous.argmax(axis=1)
    return {"label": label, "confidence": current.max(axis=1), "p_block": current[:, 1], "agrees": agrees}


@dataclass(frozen=True)
class NumpyMlp:
    """An MLP evaluated in NumPy: input standardisation, then affine layers with GELU between them."""

    mean: np.ndarray
    deviation: np.ndarray
    layers: tuple[tuple[np.ndarray, np.ndarray], ...]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        x: np.ndarray = (inputs.astype(np.float64) - self.mean) / self.deviation
        for index, (weight, bias) in enumerate(self.layers):
            if index:
                x = x * (1 + erf(x / np.sqrt(2))) / 2
            # einsum avoids NumPy's BLAS, whose idle threads would busy-wait and compete with the decoder's.
            x = np.einsum("ni,oi->no", x, weight) + bias
        return x

    def to_arrays(self, name: str) -> Arrays:
        """Return the parameters as arrays whose keys start with `name`."""
        arrays = {f"{name}.mean": self.mean, f"{name}.deviation": self.deviation}
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"{name}.weight{index}": weight, f"{name}.bias{index}": bias}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays, name: str) -> "NumpyMlp":
        """Rebuild the network that `to_arrays` stored in `arrays` under `name`."""
        count = sum(key.startswith(f"{name}.weight") for key in arrays)
        layers = tuple((arrays[f"{name}.weight{i}"], arrays[f"{name}.bias{i}"]) for i in range(count))
        return cls(arrays[f"{name}.mean"], arrays[f"{name}.deviation"], layers)


@dataclass(frozen=True)
class Readout:
    """The trained networks that read a language model's hidden states for early exit, by decoder depth.

    Attributes:
        heads: The classifier at each depth.
        temperatures: The temperature that scales each classifier's logits.
        gates: For each depth but the last, a model that predicts the classifier's mistakes.
    """

    heads: dict[int, NumpyMlp]
    temperatures: dict[int, float]
    gates: dict[int, NumpyMlp]

    @property
    def depths(self) -> list[int]:
        """The numbers of the decoder blocks that are followed by a classifier head."""
        return list(self.heads)

    def compute_probabilities(self, depth: int, vectors: np.ndarray) -> np.ndarray:
        """Return the temperature-scaled class probabilities [messages, 2] of the hidden states `vectors`.

        `depth` is the number of the decoder block that produced them, which selects the classifier head.
        """
        return np.asarray(softmax(self.heads[depth](vectors) / self.temperatures[depth], axis=1))

    def compute_signals(self, depth: int, current: np.ndarray, previous: np.ndarray | None) -> Signals:
        """Return the per-message values that decide whether to stop after decoder block `depth`.

        Args:
            current: The class probabilities [messages, 2] at `depth`.
            previous: The class probabilities at the previous depth that has a classifier, or None at the
                first.

        Returns:
            The predicted `label`, its probability `confidence`, the positive class's probability `p_block`,
            and `agrees`: whether `previous` predicts the same label. Before the last depth there are two more
            predicted probabilities: `error`, that this prediction is wrong, and `benefit`, that it is wrong
            while the full-depth prediction is right.
        """
        signals = compute_head_signals(current, previous)
        if depth in self.gates:
            signals["error"], signals["benefit"] = expit(
                self.gates[depth](build_gate_inputs(current, previous))
            ).T
        return signals

    def to_arrays(self) -> Arrays:
        """Return all parameters as named arrays, which can be saved as a checkpoint."""
        arrays = {"depths": np.array(self.depths), "temperatures": np.array([*self.temperatures.values()])}
        for role, networks in (("head", self.heads), ("gate", self.gates)):
            for depth, network in networks.items():
                arrays |= network.to_arrays(f"{role}{depth}")
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Readout":
        """Rebuild a readout from the checkpoint `arrays` that `to_arrays` returns."""
        depths = arrays["depths"].tolist()
        return cls(
            heads={depth: NumpyMlp.from_arrays(arrays, f"head{depth}") for depth in depths},
            temperatures=dict(zip(depths, arrays["temperatures"].tolist(), strict=True)),
            gates={depth: NumpyMlp.from_arrays(arrays, f"gate{depth}") for depth in depths[:-1]},
        )
