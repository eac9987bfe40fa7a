"""Classify messages by running the language model only until a stopping rule accepts an answer."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from runners.earlyexit.backbone.decoder import Decoder
from runners.earlyexit.backbone.prompt import Prompt
from runners.earlyexit.backbone.record import Backbone
from runners.earlyexit.exits.decisions import (
    REVIEW,
    Decisions,
    SignalReader,
    apply_policy,
    compute_decision_margin,
    create_signal_reader,
)
from runners.earlyexit.exits.readout import Readout
from runners.earlyexit.exits.rules import Policy
from sealbook import InputError, connect

Verdict = Literal["SAFE", "BLOCK", "REVIEW"]
_VERDICTS: dict[int, Verdict] = {0: "SAFE", 1: "BLOCK", REVIEW: "REVIEW"}


@dataclass(frozen=True)
class Answer:
    """The result of classifying one message with a language model that may stop at an early layer.

    Attributes:
        verdict: The predicted class, "SAFE" or "BLOCK", or "REVIEW" if the classifier abstained.
        depth: The number of decoder blocks that ran for the message.
        p_block: The predicted probability of the class BLOCK after those blocks.
    """

    verdict: Verdict
    depth: int
    p_block: float


@dataclass(frozen=True)
class Classifier:
    """A message classifier that runs a language model only until a prediction can be accepted.

    Create one with `load`.

    Attributes:
        prompt: The tokenizer, and the prompt text around each message.
        decoder: The pretrained language model, which runs one decoder block at a time.
        readout: The small trained networks that predict, from a block's hidden state, the class and the risk
            that this prediction is wrong.
        policy: The rule that decides after which block a prediction is accepted, as the study stored it.
    """

    prompt: Prompt
    decoder: Decoder
    readout: Readout
    policy: Policy

    @classmethod
    def load(
        cls, study: str, policy: str, *, head: str = "mlp", db: str | Path | None = None, device: str = "cpu"
    ) -> "Classifier":
        """Load a classifier that a frozen early-exit study trained, with its language model and prompt.

        Args:
            study: The name of an early-exit study that has been frozen.
            policy: The name of the rule that decides after which decoder block to stop, such as
                "certified_learned".
            head: The kind of network that classifies the hidden states: "linear" or "mlp".
            db: The path or URL of the registry's database. With None, the default database is used.
            device: The PyTorch device on which the model runs.

        Returns:
            The classifier.

        Raises:
            InputError: The study is not a frozen early-exit study, it has no such policy for `head`, or the
                model's files cannot be loaded or differ from their recorded hashes.
        """
        with connect(db) as registry:
            rows = registry.sql(
                "SELECT name, arm, spec FROM policies WHERE study = :study AND freeze_sha256 IS NOT NULL",
                study=study,
            )
            all_specs = {(row["name"], row["arm"]): json.loads(row["spec"]) for row in rows}
            specs = {key: spec for key, spec in all_specs.items() if "exits" in spec}
            if (backbone := all_specs.get(("backbone", None))) is None:
                raise InputError(f'"{study}" is not a frozen early-exit study here. Run it up to its freeze.')
            if (policy, head) not in specs:
                names, heads = (", ".join(sorted(set(part))) for part in zip(*specs, strict=True))
                raise InputError(
                    f'{study} has no policy "{policy}" for the head "{head}". '
                    f"Its policies are {names}, and its heads are {heads}."
                )
            (weights,) = registry.sql(
                "SELECT sha256 FROM checkpoints WHERE study = :study AND arm = :head", study=study, head=head
            )
            readout = Readout.from_arrays(registry.arrays(weights["sha256"]))
        return cls(*Backbone(**backbone).load_decoder(device), readout, specs[policy, head])

    def classify(self, messages: Iterable[str], *, batch: int = 16) -> list[Answer]:
        """Classify `messages`, running each through decoder blocks only until a prediction is accepted.

        Args:
            messages: The texts to classify. A single string is rejected.
            batch: The number of messages that run together.

        Returns:
            One answer for each message, in the same order.

        Raises:
            InputError: `messages` is a string or contains anything but strings, or `batch` is below 1.
        """
        texts = list(messages)
        if isinstance(messages, str) or not all(isinstance(text, str) for text in texts):
            raise InputError('classify() takes a list of strings, such as ["Hello"].')
        if batch < 1:
            raise InputError(f"batch is {batch}. Give 1 or more.")
        answers: list[Answer] = []
        for start in range(0, len(texts), batch):
            decisions = self.classify_batch(texts[start : start + batch])
            verdicts = (_VERDICTS[prediction] for prediction in decisions.prediction.tolist())
            answers += map(Answer, verdicts, decisions.depth.tolist(), decisions.p_block.tolist())
        return answers

    def classify_batch(self, messages: Sequence[str]) -> Decisions:
        """Classify `messages` as one batch, and return each one's class, depth and probability of BLOCK.

        The depth is the number of decoder blocks that ran. Once a message's prediction is accepted, that
        message skips all later blocks.
        """
        return apply_policy(self.policy, len(messages), self._create_message_signal_reader(messages))

    def measure_margin(self, message: str, depth: int) -> float:
        """Return the smallest change in a predicted probability that could alter how `message` is handled.

        Such a change either flips the predicted class, or changes whether the model stops after decoder block
        `depth`.
        """
        return compute_decision_margin(self.policy, self._create_message_signal_reader([message]), depth)

    def _create_message_signal_reader(self, messages: Sequence[str]) -> SignalReader:
        pack = self.decoder.embed_prompts([self.prompt.encode_message(message) for message in messages])

        def compute_hidden_states(depth: int, rows: np.ndarray) -> np.ndarray:
            pack.keep_rows(rows.tolist())
            return self.decoder.run_to_depth(pack, depth)

        return create_signal_reader(self.readout, len(messages), compute_hidden_states)
