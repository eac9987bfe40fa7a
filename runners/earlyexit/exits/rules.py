"""The stopping rules, each written as a policy in the one form that `apply_policy` executes.

A policy is JSON. Its `exits` are visited in order. An exit answers a message when all the conditions of any
entry in its `accept` list hold. A message that no exit answers goes to REVIEW:

    {"rule": "review", "parameters": {"confidence": 0.8},
     "exits": [{"depth": 24, "accept": [[["confidence", ">=", 0.8]]]}]}
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

Policy = dict[str, Any]
Clause = list[list[Any]]

CONFIDENCES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99, 0.995, 1.01)
ERRORS = (-1, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2)
BENEFITS = (-1, 0.005, 0.01, 0.025, 0.05, 0.1)


def _make_early_exit_spec(depth: int, *accept: Clause) -> dict[str, Any]:
    return {"depth": depth, "accept": list(accept)}


def _make_gated_policy(
    rule: str, parameters: dict[str, float], depths: Sequence[int], *accept: Clause
) -> Policy:
    exits = [
        *(_make_early_exit_spec(depth, *accept) for depth in depths[:-1]),
        _make_early_exit_spec(depths[-1], []),
    ]
    return {"rule": rule, "parameters": parameters, "exits": exits}


def _make_confidence_clauses(safe: float, block: float) -> list[Clause]:
    return [[["label", "==", label], ["confidence", ">=", t]] for label, t in enumerate((safe, block))]


def make_fixed_policy(depths: Sequence[int], depth: int) -> Policy:
    """Return the early-exit rule that classifies every message after decoder block `depth`.

    Args:
        depths: The numbers of all decoder blocks that have a classifier, in increasing order. The rule is
            named "full" if `depth` is the last of them.
    """
    rule = "full" if depth == depths[-1] else f"fixed_{depth}"
    return {"rule": rule, "parameters": {}, "exits": [_make_early_exit_spec(depth, [])]}


def make_asymmetric_policy(depths: Sequence[int], safe: float, block: float) -> Policy:
    """Return an early-exit rule that accepts the first prediction that is confident enough for its class.

    Args:
        depths: The numbers of the decoder blocks after which a message may be classified. At the last one,
            every prediction is accepted.
        safe: The minimum confidence for a prediction of the class SAFE.
        block: The minimum confidence for a prediction of the class BLOCK.
    """
    return _make_gated_policy(
        "asymmetric", {"safe": safe, "block": block}, depths, *_make_confidence_clauses(safe, block)
    )


def make_agreement_policy(depths: Sequence[int], safe: float, block: float) -> Policy:
    """Return an early-exit rule that accepts a confident prediction if the previous depth gave the same.

    Args:
        depths: The numbers of the decoder blocks after which a message may be classified. No prediction is
            accepted at the first one, and every prediction is accepted at the last.
        safe: The minimum confidence for a prediction of the class SAFE.
        block: The minimum confidence for a prediction of the class BLOCK.
    """
    accept = ([*clause, ["agrees", "==", True]] for clause in _make_confidence_clauses(safe, block))
    return _make_gated_policy("agreement", {"safe": safe, "block": block}, depths, *accept)


def make_learned_policy(depths: Sequence[int], error: float, benefit: float) -> Policy:
    """Return an early-exit rule that accepts the first prediction that a trained model rates as low risk.

    Args:
        depths: The numbers of the decoder blocks after which a message may be classified. At the last one,
            every prediction is accepted.
        error: The maximum estimated probability that the prediction is wrong.
        benefit: The maximum estimated probability that the prediction is wrong while the one after the last
            decoder block is right.
    """
    accept: Clause = [["error", "<=", error], ["benefit", "<=", benefit]]
    return _make_gated_policy("learned", {"error": error, "benefit": benefit}, depths, accept)


def make_abstaining_policy(depths: Sequence[int], confidence: float) -> Policy:
    """Return a classification rule that runs all decoder blocks, and abstains when it is not confident.

    Args:
        depths: The numbers of the decoder blocks that have a classifier. Only the last one is used.
        confidence: The minimum probability of the predicted class. Below it, the result is `REVIEW`.
    """
    exits = [_make_early_exit_spec(depths[-1], [["confidence", ">=", confidence]])]
    return {"rule": "review", "parameters": {"confidence": confidence}, "exits": exits}


def list_candidate_policies(depths: Sequence[int]) -> list[Policy]:
    """Return every kind of early-exit rule, with each combination of its candidate thresholds.

    The order of the list is fixed, because it breaks ties when a rule is chosen.

    Args:
        depths: The numbers of the decoder blocks after which a message may be classified.
    """
    pairs = list(product(CONFIDENCES, CONFIDENCES))
    return [
        *(make_fixed_policy(depths, depth) for depth in depths),
        *(make_asymmetric_policy(depths, *pair) for pair in pairs),
        *(make_agreement_policy(depths, *pair) for pair in pairs),
        *(make_learned_policy(depths, *pair) for pair in product(ERRORS, BENEFITS)),
        *(make_abstaining_policy(depths, confidence) for confidence in CONFIDENCES),
    ]
