"""Apply an early-exit policy, a rule that decides after which decoder block each message is classified.

`apply_policy` does this both for stored hidden states and for the running language model.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runners.earlyexit.exits.readout import Readout, Signals
from runners.earlyexit.exits.rules import Clause, Policy
from sealbook import Arrays

REVIEW = -1
_COMPARE = {"==": operator.eq, ">=": operator.ge, "<=": operator.le}

SignalReader = Callable[[int, np.ndarray], Signals]
"""Takes a depth and the rows still running, and returns their signals. Depths must come in rising order."""


@dataclass(frozen=True)
class Decisions:
    """The results of classifying several messages with early exit, as arrays with one entry per message.

    Attributes:
        prediction: The predicted class, or `REVIEW` if the classifier abstained.
        depth: The number of decoder blocks that ran.
        p_block: The predicted probability that the message should be blocked.
    """

    prediction: np.ndarray  # 0 SAFE, 1 BLOCK, -1 REVIEW
    depth: np.ndarray
    p_block: np.ndarray  # At that depth.


def _evaluate_clause(clause: Clause, signals: Signals) -> np.ndarray:
    is_satisfied = np.ones(len(signals["label"]), dtype=bool)
    for name, comparison, value in clause:
        is_satisfied &= _COMPARE[comparison](signals[name], value)
    return is_satisfied


def apply_policy(policy: Policy, message_count: int, read_signals: SignalReader) -> Decisions:
    """Classify `message_count` messages with an early-exit rule, and return the decisions.

    A message stops at the first decoder depth where it meets the rule's conditions. If it never does, its
    prediction is `REVIEW`, which means that the classifier abstains.

    Args:
        policy: The rule. It lists decoder depths, each with the conditions for accepting a prediction there.
        read_signals: Takes a depth and the indices of the remaining messages, and returns their predictions
            and the values that the conditions test, such as the confidence.
    """
    decisions = Decisions(
        np.full(message_count, REVIEW), np.zeros(message_count, dtype=np.int64), np.zeros(message_count)
    )
    rows = np.arange(message_count)
    for exit_spec in policy["exits"]:
        if not len(rows):
            break
        signals = read_signals(exit_spec["depth"], rows)
        accepted = np.any([_evaluate_clause(clause, signals) for clause in exit_spec["accept"]], axis=0)
        decisions.depth[rows] = exit_spec["depth"]
        decisions.p_block[rows] = signals["p_block"]
        decisions.prediction[rows[accepted]] = signals["label"][accepted]
        rows = rows[~accepted]
    return decisions


def compute_decision_margin(policy: Policy, read_signals: SignalReader, depth: int) -> float:
    """Return the smallest change in a probability that could alter one message's early-exit decision.

    This is the least of two kinds of distance. One is from each probability that `policy` tests at `depth` to
    its threshold. The other is from the positive class's probability to 0.5, at `depth` and at earlier exits,
    because a condition can depend on an earlier prediction.

    Args:
        policy: The rule that decides after which decoder block the message is classified.
        read_signals: Takes a depth and message indices, and returns the probabilities there by name.
        depth: The number of the decoder block after which the decision is made.
    """
    gaps = []
    for exit_spec in (exit_spec for exit_spec in policy["exits"] if exit_spec["depth"] <= depth):
        signals = read_signals(exit_spec["depth"], np.arange(1))
        gaps.append(signals["p_block"] - 0.5)
        if exit_spec["depth"] == depth:
            conditions = (condition for clause in exit_spec["accept"] for condition in clause)
            gaps += [signals[name] - value for name, comparison, value in conditions if comparison != "=="]
    return float(np.abs(gaps).min())


def create_signal_reader(
    readout: Readout, message_count: int, get_vectors: Callable[[int, np.ndarray], np.ndarray]
) -> SignalReader:
    """Return a function that computes the values that early-exit rules test, such as the confidence.

    The returned function takes a decoder depth and message indices. Call it once for each depth, in
    increasing order, because some values depend on the class probabilities of the previous call.

    Args:
        readout: The trained networks that classify a hidden state.
        message_count: The total number of messages.
        get_vectors: Takes a decoder depth and message indices, and returns those messages' hidden states.
    """
    previous: np.ndarray | None = None

    def read_signals(depth: int, rows: np.ndarray) -> Signals:
        nonlocal previous
        current = readout.compute_probabilities(depth, get_vectors(depth, rows))
        signals = readout.compute_signals(depth, current, None if previous is None else previous[rows])
        previous = np.empty((message_count, 2))
        previous[rows] = current
        return signals

    return read_signals


def create_cached_reader(readout: Readout, features: Arrays) -> SignalReader:
    """Precompute the values that early-exit rules test, and return a function that looks them up.

    The returned function takes a decoder depth and message indices, and returns values such as the predicted
    class and its confidence. It can be called any number of times, in any order.

    Args:
        readout: The trained networks that classify a hidden state.
        features: The stored hidden states of all messages at every depth.
    """
    count = len(features["label"])
    vectors = dict(zip(readout.depths, features["vectors"], strict=True))
    read_signals = create_signal_reader(readout, count, lambda depth, rows: vectors[depth][rows])
    table = {depth: read_signals(depth, np.arange(count)) for depth in readout.depths}
    return lambda depth, rows: {name: values[rows] for name, values in table[depth].items()}
