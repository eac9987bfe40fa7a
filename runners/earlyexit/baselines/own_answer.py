"""The baseline that classifies a message by the language model's own next-token prediction.

The prompt offers two answer words, and the one whose first token has the larger logit wins. The language head
reads the last block's hidden states, which are already stored. So two rows of that head give both logits, and
no message passes through the model again.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from runners.earlyexit.backbone.files import ModelSource
from runners.earlyexit.backbone.prompt import Prompt
from runners.earlyexit.backbone.record import Backbone
from runners.earlyexit.exits.readout import NumpyMlp
from sealbook import Arrays, InputError, Job

NAME = "own_answer"


class BaselineUnavailableError(Exception):
    """The model's next-token logits cannot serve as a baseline classifier. The study continues without it."""


def find_first_tokens(prompt: Prompt, words: list[str]) -> list[int]:
    """Return the ID of the first token of each of two `words` with which a language model may answer.

    Each word is tokenized as a continuation of the text that ends `prompt`.

    Raises:
        BaselineUnavailableError: The tokenizer merges a word with the prompt's last token, or both words
            start with the same token.
    """
    space = "" if prompt.tokenizer.chat_template else " "  # Without a template the prompt ends in a colon.
    suffix_tokens, *replies = (
        prompt.tokenizer.encode(prompt.after + reply, add_special_tokens=False)
        for reply in ("", *(space + word for word in words))
    )
    if any(reply[: len(suffix_tokens)] != suffix_tokens or reply == suffix_tokens for reply in replies):
        raise BaselineUnavailableError("an answer word merges with the prompt's last token")
    safe, block = (reply[len(suffix_tokens)] for reply in replies)
    if safe == block:
        raise BaselineUnavailableError("both answer words start with the same token")
    return [safe, block]


def load_language_head(directory: Path, tokens: list[int]) -> NumpyMlp:
    """Load the language model in `directory`, and return a linear layer that gives the logits of `tokens`.

    Raises:
        BaselineUnavailableError: The model was saved without its language head.
    """
    import transformers

    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    model, loading_info = library.AutoModelForCausalLM.from_pretrained(
        directory,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if loading_info["missing_keys"]:
        raise BaselineUnavailableError("the model was saved without its language head")
    head = model.get_output_embeddings().requires_grad_(False)
    weight = head.weight[tokens].numpy()
    bias = np.zeros(len(tokens)) if head.bias is None else head.bias[tokens].numpy()
    return NumpyMlp(np.zeros(weight.shape[1]), np.ones(weight.shape[1]), ((weight, bias),))


def compute_logit_difference(head: NumpyMlp, features: Arrays) -> np.ndarray:
    """Return, for each message, the language model's logit for the answer BLOCK minus that for SAFE.

    Args:
        head: A linear layer that maps a hidden state to those two logits.
        features: The messages' stored hidden states. Those of the last decoder block are used.
    """
    safe, block = head(features["vectors"][-1]).T
    return np.asarray(block - safe)


def record_next_token_predictions(job: Job, split: str, head: NumpyMlp) -> None:
    """Classify each message by the language model's next-token logits, and record the results on `job`.

    Args:
        split: The name of the split whose stored hidden states are classified.
        head: A linear layer that maps the last decoder block's hidden state to the logits of the two answers,
            SAFE and BLOCK.
    """
    features = job.input(f"{split}_features").load("features")
    gap = compute_logit_difference(head, features)
    job.policy_outcome(
        NAME,
        split,
        labels=features["label"],
        predictions=(gap > 0).astype(np.int64),
        extra={"id": features["id"], "logit_gap": gap},
    )


def prepare(job: Job) -> None:
    """Build the baseline that classifies a message by the language model's logits for two answer words.

    The job parameter `words` lists the two words. The rows of the model's output layer that give their logits
    are saved, and the baseline's predictions on the splits `tune` and `calibration` are recorded. If the
    model cannot provide this baseline, the reason is recorded instead.
    """
    words = job.params["words"]
    if not (isinstance(words, list) and len(words) == 2 and all(isinstance(w, str) and w for w in words)):
        raise InputError(f"own_answer.words is {words!r}. Give the prompt's two answers, as in SAFE,BLOCK.")
    backbone = Backbone.from_job(job)
    # Loading checks the model's files against their recorded hashes.
    prompt = backbone.load_decoder("cpu")[0]
    try:
        tokens = find_first_tokens(prompt, words)
        head = load_language_head(ModelSource(backbone.model, backbone.revision).fetch_directory(), tokens)
    except BaselineUnavailableError as cause:
        print(f"The model's own answer is left out of the baselines, because {cause}.")
        job.policy(NAME, {"words": words, "unavailable": str(cause)})
        return
    job.policy(NAME, {"words": words, "tokens": tokens})
    job.save(NAME, head.to_arrays(NAME))
    for split in ("tune", "calibration"):
        record_next_token_predictions(job, split, head)
