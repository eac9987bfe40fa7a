"""Load a sweep: the stored predictions and exit depths of every candidate early-exit policy on one split."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from analyses.earlyexit.measures import Measures, compute_measures
from sealbook import Arrays

GATES = ("asymmetric", "agreement", "learned")


@dataclass(frozen=True)
class Sweep:
    """The decisions of every candidate early-exit or abstention policy on the messages of one split.

    Attributes:
        exits: The depths, in model blocks, at which the model can stop.
        policies: The candidates, each a dict with a decision rule's name and thresholds.
        prediction: Each candidate's decision for each message.
        depth: The number of blocks that ran, for each candidate and message.
    """

    id: np.ndarray
    labels: np.ndarray
    exits: list[int]
    policies: list[dict[str, Any]]
    prediction: np.ndarray  # [candidates, messages]
    depth: np.ndarray
    seed: int  # The seed that the heads were trained with.

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Sweep":
        """Build a `Sweep` from the `arrays` that a stage saved as its artifact "sweep"."""
        policies = [json.loads(text) for text in arrays["policy"]]
        return cls(
            arrays["id"],
            arrays["label"],
            arrays["exits"].tolist(),
            policies,
            arrays["prediction"],
            arrays["depth"],
            int(arrays["seed"][0]),
        )

    def list_rule_indices(self, rule: str) -> list[int]:
        """Return the indices in `policies`, in ascending order, of the candidates whose rule is `rule`."""
        return [index for index, policy in enumerate(self.policies) if policy["rule"] == rule]

    @property
    def full_depth_index(self) -> int:
        """The index of the candidate that always runs to full depth."""
        return self.list_rule_indices("full")[0]

    @property
    def always_abstain_index(self) -> int:
        """The index of the candidate that always abstains, because its confidence threshold is above 1."""
        return self.list_rule_indices("review")[-1]

    def measure_candidates(self) -> list[Measures]:
        """Return the `Measures` of each of `policies`, relative to the predictions at full depth."""
        full = self.prediction[self.full_depth_index]
        return [
            compute_measures(self.labels, prediction, depth, full, self.exits[-1])
            for prediction, depth in zip(self.prediction, self.depth, strict=True)
        ]
