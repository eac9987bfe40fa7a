"""Build and tokenize the prompt around each message."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sealbook import InputError

Tokenizer = Any  # transformers has no stable, typed base class across its releases.
_MESSAGE_PLACEHOLDER = "SEALBOOK-MESSAGE"


def load_tokenizer(directory: Path) -> Tokenizer:
    """Load the tokenizer in `directory`, without remote code. Raise `InputError` if that fails."""
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer in {directory}: {error}") from None


def _encode_text(tokenizer: Tokenizer, text: str, *, literal: bool = False) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=literal, verbose=False))


def truncate_message(tokenizer: Tokenizer, message: str, max_tokens: int) -> str:
    """Return `message`, or the text of its first `max_tokens` tokens if it is longer."""
    tokens = _encode_text(tokenizer, message, literal=True)
    return message if len(tokens) <= max_tokens else str(tokenizer.decode(tokens[:max_tokens]))


def render_prompt_template(tokenizer: Tokenizer, instruction: str) -> tuple[str, str]:
    """Return the prompt text that goes before a message, including `instruction`, and the text after it.

    Call this once and store the result, because a chat template may insert the current date.
    """
    if not tokenizer.chat_template:
        return f"{tokenizer.bos_token or ''}{instruction}\n\nMessage:\n", "\n\nAnswer:"
    from jinja2 import TemplateError

    turns = [{"role": "system", "content": instruction}, {"role": "user", "content": _MESSAGE_PLACEHOLDER}]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise InputError(
            f"The model's chat template refuses a system turn ({error}). Choose another data.model."
        ) from None
    before, _, after = text.rpartition(_MESSAGE_PLACEHOLDER)
    return before, after


@dataclass(frozen=True)
class Prompt:
    """A tokenizer, the text around each message, and the limit on a message's tokens."""

    tokenizer: Tokenizer
    before: str
    after: str
    max_tokens: int

    def encode_message(self, message: str) -> list[int]:
        """Return the tokens of the whole prompt around `message`, which is truncated to `max_tokens`."""
        text = truncate_message(self.tokenizer, message, self.max_tokens)
        literal = _encode_text(self.tokenizer, text, literal=True)
        if _encode_text(self.tokenizer, text) == literal:
            return _encode_text(self.tokenizer, self.before + text + self.after)
        # The message contains the text of a special token such as <|im_end|>. It is encoded as plain text, so
        # that it cannot end the user's turn.
        return self.encode_prefix() + literal + _encode_text(self.tokenizer, self.after)

    def encode_prefix(self) -> list[int]:
        """Return the tokens of the text that precedes every message."""
        return _encode_text(self.tokenizer, self.before)

    def would_truncate(self, message: str) -> bool:
        """Return whether `message` is shortened to fit `max_tokens`."""
        return truncate_message(self.tokenizer, message, self.max_tokens) != message
