"""The `backbone` stage, which records the language model, prompt and exit depths for later stages to load."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from runners.earlyexit.backbone.decoder import Decoder, load_model
from runners.earlyexit.backbone.files import ModelSource, hash_model_files
from runners.earlyexit.backbone.prompt import Prompt, load_tokenizer, render_prompt_template
from sealbook import InputError, Job

_TEST_MESSAGE = "Thank you, that was a clear answer."


@dataclass(frozen=True)
class Backbone:
    """The language model, prompt and decoder depths that determine which hidden states are extracted.

    These settings are stored in the registry as a JSON record named `backbone`, which the study's freeze
    covers.

    Attributes:
        sha256: The hash of each model file, by name.
        instruction: The text that tells the model how to classify a message.
        before: The prompt text before each message. It includes `instruction`.
        after: The prompt text after each message.
        max_tokens: The number of tokens to which a message is truncated.
        depths: The numbers of the decoder blocks after which a message may be classified.
    """

    model: str
    revision: str | None
    sha256: dict[str, str]
    instruction: str
    before: str
    after: str
    max_tokens: int
    depths: list[int]

    @classmethod
    def from_job(cls, job: Job) -> "Backbone":
        """Return the model and prompt settings that the stage `backbone`, an input of `job`, recorded."""
        return cls(**job.input("backbone").policies["backbone"])

    def load_decoder(self, device: str) -> tuple[Prompt, Decoder]:
        """Load the recorded language model onto `device`, and return its `Prompt` and its `Decoder`.

        Raises:
            InputError: A model file's hash differs from the recorded one.
        """
        directory = ModelSource(self.model, self.revision).fetch_directory()
        actual_hashes = hash_model_files(directory)
        if changed := [name for name, digest in self.sha256.items() if actual_hashes.get(name) != digest]:
            raise InputError(
                f"{', '.join(changed)} of {self.model} changed since the study recorded it. "
                "Restore the model, or run the study again."
            )
        prompt = Prompt(load_tokenizer(directory), self.before, self.after, self.max_tokens)
        return prompt, Decoder(load_model(directory, device), prompt.encode_prefix())


def resolve_exit_depths(block_count: int, requested_depths: Sequence[int] = ()) -> list[int]:
    """Return the sorted numbers of the decoder blocks after which a message may be classified.

    They are `requested_depths` and the last block, `block_count`. If none are requested, the blocks at a
    quarter, a half and three quarters of `block_count` are used.

    Raises:
        InputError: A depth is out of range, or there is no depth before the last block.
    """
    if not isinstance(requested_depths, list | tuple) or not all(
        type(d) is int and 1 <= d <= block_count for d in requested_depths
    ):
        raise InputError(
            f"backbone.depths is {requested_depths!r}. Give a list of block numbers from 1 to {block_count}."
        )
    depths = sorted(
        {*(requested_depths or (max(1, round(block_count * k / 4)) for k in (1, 2, 3))), block_count}
    )
    if len(depths) < 2:
        raise InputError(
            f"There is no exit before the last block, {block_count}. Name one in backbone.depths."
        )
    return depths


def create_verified_decoder(model: Any, prompt: Prompt) -> Decoder:
    """Return a `Decoder` that runs the language model `model` one block at a time, after testing it.

    The test encodes one message with `prompt`, and compares the result with the model's ordinary forward
    pass.

    Raises:
        InputError: The model cannot be run block by block, or doing so changes its output.
    """
    tokens = prompt.encode_message(_TEST_MESSAGE)
    with torch.inference_mode():
        expected = model(torch.tensor([tokens], device=model.device)).last_hidden_state[0, -1].cpu().numpy()
    try:
        decoder = Decoder(model, prompt.encode_prefix())
        actual = decoder.run_to_depth(decoder.embed_prompts([tokens]), decoder.blocks)[0]
        if np.linalg.norm(actual - expected) <= 1e-3 * np.linalg.norm(expected):
            return decoder
        cause = "its output changes"
    except (TypeError, KeyError, AttributeError) as error:
        cause = str(error)
    raise InputError(
        f"This {model.config.model_type} model cannot be run block by block ({cause}). "
        "Set data.model to a Llama- or Qwen-style decoder."
    )


def record(job: Job) -> None:
    """Load and test the study's language model, and record on `job` how later stages must run it.

    The record holds the model's file hashes, the prompt, and the decoder blocks after which a message may be
    classified. Later stages read it with `Backbone.from_job`.
    """
    model_settings = json.loads(job.split("train")["reader"][0])
    source = ModelSource.parse(model_settings["model"])
    directory = source.fetch_directory()
    tokenizer = load_tokenizer(directory)
    instruction = str(job.params["prompt"])
    prompt = Prompt(tokenizer, *render_prompt_template(tokenizer, instruction), model_settings["max_tokens"])
    decoder = create_verified_decoder(load_model(directory, job.device), prompt)
    backbone = Backbone(
        model=source.name,
        # The hub's cache names each snapshot's directory after its commit.
        revision=None if source.is_local else directory.name,
        sha256=hash_model_files(directory),
        instruction=instruction,
        before=prompt.before,
        after=prompt.after,
        max_tokens=prompt.max_tokens,
        depths=resolve_exit_depths(decoder.blocks, job.params["depths"]),
    )
    job.policy("backbone", asdict(backbone))
    job.log({"prefix_tokens": len(prompt.encode_prefix())})
