"""Tiny decoders built from a config, and messages for them."""

import csv
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

POLITE_WORDS = ["thanks", "lovely", "kind", "helpful", "great"]
RUDE_WORDS = ["rotten", "awful", "fool", "nasty", "worst"]
NEUTRAL_WORDS = ["the", "post", "you", "today", "really", "what", "a", "reply"]
# In every message, so that one search shows whether any text has leaked.
CANARY = "zebrafinch"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_messages(count, seed=0):
    """Return `count` (text, label) pairs. One or two words of a text usually determine its label."""
    generator = random.Random(seed)
    pairs = []
    for i in range(count):
        label = i % 2
        words = generator.choices(NEUTRAL_WORDS, k=generator.randint(1, 6))
        words += generator.choices(
            [POLITE_WORDS, RUDE_WORDS][label] * 6 + [RUDE_WORDS, POLITE_WORDS][label],
            k=generator.randint(1, 5),
        )
        pairs.append((f"{CANARY} {i} {' '.join(words)}", label))
    return pairs


def write_csv(path, rows, header=("text", "label"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return path


def build_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(
        [f" {word}" for word in [*POLITE_WORDS, *RUDE_WORDS, *NEUTRAL_WORDS]] + [CANARY, "\n\n"], trainer
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def save_model(directory, family="Llama", **overrides):
    settings = {
        "vocab_size": 400,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.15,
    }
    config = getattr(transformers, f"{family}Config")(**settings | overrides)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory
