"""A Llama- or Qwen-style decoder, run block by block on messages packed end to end.

The blocks are transformers' own. Only their attention function is ours: it lets every message attend to
the prompt's prefix, whose keys and values are computed once, and it needs no padding.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sealbook import InputError

_ATTENTION = "sealbook_packed"
_PARTS = ("embed_tokens", "layers", "norm", "rotary_emb")


@dataclass(frozen=True)
class Span:
    """One message's position and attention mask within a `PackedBatch`."""

    row: int  # Its index in the original batch.
    shared_token_count: int  # How many of its leading tokens come from the cached prefix.
    mask: Tensor  # [unshared tokens, all tokens]

    def __len__(self) -> int:
        return self.mask.shape[0]


@dataclass
class PackedBatch:
    """The hidden states of several messages after `depth` decoder blocks, concatenated without padding."""

    spans: list[Span]
    hidden: Tensor  # [1, tokens, width]
    rotation: tuple[Tensor, ...]  # cos and sin, each [1, tokens, head width]
    prefix: dict[int, tuple[Tensor, Tensor]] = field(repr=False)  # Keys and values by block.
    depth: int = 0

    @property
    def lengths(self) -> list[int]:
        """The number of tokens of each message, excluding the shared prompt prefix, which is cached."""
        return [len(span) for span in self.spans]

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Remove every message whose index in the original batch is not in `rows`."""
        if len(rows) == len(self.spans):
            return
        keep_mask = np.isin([span.row for span in self.spans], rows)
        tokens = torch.from_numpy(np.flatnonzero(np.repeat(keep_mask, self.lengths))).to(self.hidden.device)
        self.spans = [span for span, is_kept in zip(self.spans, keep_mask, strict=True) if is_kept]
        self.hidden = self.hidden[:, tokens]
        self.rotation = tuple(part[:, tokens] for part in self.rotation)


def _compute_packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, pack: PackedBatch, **options: Any
) -> tuple[Tensor, None]:
    # The prefix is run first, in `Decoder.__init__`, so that call fills the cache of keys and values.
    prefix_key, prefix_value = pack.prefix.setdefault(module.layer_idx, (key, value))
    window = options.get("sliding_window")
    outputs = []
    pieces = (torch.split(x, pack.lengths, dim=2) for x in (query, key, value))  # [1, heads, tokens, d]
    for span, q, k, v in zip(pack.spans, *pieces, strict=True):
        k = torch.cat([prefix_key[:, :, : span.shared_token_count], k], dim=2)
        v = torch.cat([prefix_value[:, :, : span.shared_token_count], v], dim=2)
        mask = span.mask.triu(span.shared_token_count - window + 1) if window else span.mask
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=options["scaling"], enable_gqa=True))
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def load_model(directory: Path, device: str) -> Any:
    """Load the decoder in `directory` onto `device`, frozen, in float32 and without its language head.

    Raises:
        InputError: It cannot be loaded, lacks weights, or is not a Llama- or Qwen-style decoder.
    """
    import transformers

    library: Any = transformers
    library.logging.set_verbosity_error()  # Hide the expected warning about the unused language head.
    library.logging.disable_progress_bar()
    try:
        model, loading_info = library.AutoModel.from_pretrained(
            directory,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the model in {directory}: {error}") from None
    if not all(hasattr(model, part) for part in _PARTS):
        raise InputError(
            f"A {model.config.model_type} model is not a Llama- or Qwen-style decoder. "
            "Choose another data.model."
        )
    if loading_info["missing_keys"]:
        raise InputError(
            f"The weights in {directory} lack {min(loading_info['missing_keys'])}. Save the model again."
        )
    return model.requires_grad_(False).eval().to(device)


class Decoder:
    """Runs a transformers decoder block by block, caching the keys and values of the prompt's `prefix`."""

    def __init__(self, model: Any, prefix: Sequence[int]) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, _compute_packed_attention)
        model.set_attn_implementation(_ATTENTION)
        self.model = model
        self.blocks = len(model.layers)
        self._prefix: list[int] = []
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}
        if prefix:
            self.run_to_depth(self.embed_prompts([prefix]), self.blocks)
            self._prefix = list(prefix)

    @torch.inference_mode()
    def embed_prompts(self, prompts: Sequence[Sequence[int]]) -> PackedBatch:
        """Embed the tokenized `prompts`, and return them as a batch that has passed through no decoder block.

        Leading tokens that a prompt shares with the cached prompt prefix are left out.
        """
        device = self.model.device
        spans, tokens, positions = [], list[int](), list[int]()
        for row, prompt in enumerate(prompts):
            shared_count = self._count_shared_tokens(prompt)
            mask = torch.ones(len(prompt) - shared_count, len(prompt), dtype=torch.bool, device=device)
            spans.append(Span(row, shared_count, mask.tril(shared_count)))
            tokens += prompt[shared_count:]
            positions += range(shared_count, len(prompt))
        hidden = self.model.embed_tokens(torch.tensor([tokens], device=device))
        rotation = self.model.rotary_emb(hidden, torch.tensor([positions], device=device))
        return PackedBatch(spans, hidden, rotation, self._cache)

    @torch.inference_mode()
    def run_to_depth(self, pack: PackedBatch, depth: int) -> np.ndarray:
        """Advance the batch `pack`, in place, until it has passed through `depth` decoder blocks.

        Returns:
            The hidden state of each message's last token, as [messages, width].
        """
        for block in self.model.layers[pack.depth : depth]:
            pack.hidden = block(pack.hidden, position_embeddings=pack.rotation, pack=pack)
        pack.depth = depth
        last_token_vectors = pack.hidden[0, (np.cumsum(pack.lengths) - 1).tolist()]
        return np.asarray(
            (self.model.norm(last_token_vectors) if depth == self.blocks else last_token_vectors).cpu()
        )

    @contextmanager
    def trace_blocks(self) -> Iterator[list[tuple[int, int]]]:
        """Record which decoder blocks run for which messages while the context is active.

        Yields:
            A list to which forward hooks append (message index, block number) as each block finishes.
        """
        log: list[tuple[int, int]] = []
        numbers = {block: number for number, block in enumerate(self.model.layers, start=1)}

        def record_block(block: Any, _args: Any, options: dict[str, Any], _output: Any) -> None:
            log.extend((span.row, numbers[block]) for span in options["pack"].spans)

        hooks = [block.register_forward_hook(record_block, with_kwargs=True) for block in numbers]
        try:
            yield log
        finally:
            for hook in hooks:
                hook.remove()

    def _count_shared_tokens(self, prompt: Sequence[int]) -> int:
        """Count the leading tokens that `prompt` shares with the cached prompt prefix.

        The count may be less than the prefix's length, because the tokenizer can merge the end of the prefix
        with the first characters of the message.
        """
        limit = min(len(self._prefix), len(prompt) - 1)
        return next((i for i in range(limit) if prompt[i] != self._prefix[i]), limit)
