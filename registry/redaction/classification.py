"""Deciding from a name and a value whether the value is a secret."""

import os
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise

MIN_LENGTH = 8  # a shorter value, such as "true" or a port, would be found in any text

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CREDENTIAL_WORD = re.compile(
    r"\w*(?:password|passwd|passphrase|secrets?|(?:api|access|secret|private)keys?|(?:api|access|auth)token)"
    r"|token|credentials?|auth|authorization|pass|pat"
)
_KEY_QUALIFIERS = frozenset(["access", "account", "api", "encryption", "license", "private", "signing"])
# After a credential's word, these describe the credential, as in TOKEN_FILE.
_DESCRIPTOR_WORD = re.compile(
    "column|dir|directory|endpoint|env|field|file|header|ids?|index|len|length|limit|method|mode|name|path|"
    "prefix|sock|type|uri|url|user|username|var"
)
# Before "token" or "key", these are about tokenizers, pagination or tables.
_HARMLESS_QUALIFIER = re.compile(
    "answer|bos|cache|cls|continuation|eos|mask|max|next|pad|page|partition|public|sep|sort|special|stop|unk"
)
_IDENTIFIER_WORD = re.compile("checksum|commit|digest|etag|hash|md|model|rev|revision|run|sha|uuid|version")
_SETTING_WORD = re.compile("dataset|device|env|level|mode|model|name|project|seed|split|type")
_FILE_NAME = re.compile(r"\S+\.(?:json|ya?ml|toml|pem|key|p12|txt)")
_NUMBER = re.compile(r"[+-]?\d*\.\d+(?:e[+-]?\d+)?", re.IGNORECASE)
_CAPITALIZED_WORD = re.compile("[A-Z][a-z]{2,}")
_WEAK_PASSWORD = re.compile(r"[A-Za-z][a-z]{0,11}\d{0,4}|\D{0,15}|\d{0,15}")
_PLACEHOLDER = re.compile(
    r"your|example|placeholder|change.?me|redacted|x{6}|\*{3}|\.{3}|^\W?(?:my.?)?(?:pass(?:word|wd)?|pwd?|secret)\W?$"
    r"|no.?key|not.?needed|^<.*>$|^\[.*\]$|^\$[A-Z_]+$|\{[^{}]*\}|%\(?\w*\)?s$",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(
    r"(?:(?:[a-z]+\d{0,4}|\d{1,4}[a-z]{0,2})(?:[_./-]+|$))+|(?:[A-Z]+\d{0,4}_)+[A-Z]*\d{0,6}|\S*\.[a-z]{2,11}"
)
_RANDOM_STRING = re.compile(r"[\w+=-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}[\w+/=-]*", re.ASCII)


class Confidence(IntEnum):
    """How certain it is that a value is a secret."""

    NONE = 0
    POSSIBLE = 1  # redacted in what a job prints, but never a reason to refuse anything
    CERTAIN = 2


@dataclass(frozen=True)
class Secret:
    """Describes a detected secret, such as an API key, without holding its value.

    Attributes:
        name: The name of the variable that holds the secret, or of its token format, such as "github-token".
            Users list this name in SEALBOOK_ALLOW_SECRETS to allow the value.
        origin: Where the variable is defined, or "" if the secret was recognised from the text alone.
        confidence: How certain it is that the value is a secret.
    """

    name: str
    origin: str = ""
    confidence: Confidence = Confidence.CERTAIN

    def __str__(self) -> str:
        return f"{self.name} from {self.origin}" if self.origin else self.name


def get_variable_secret_confidence(name: str, value: str) -> Confidence:
    """Return how certain it is that `value` is a secret.

    `name` is the environment variable, or the entry of a credential file, that has this value.
    """
    if len(value) < MIN_LENGTH or not (is_credential_name(name) or _is_secret_key_name(name)):
        return Confidence.NONE
    if is_placeholder(value) or "://" in value.split()[0] or _is_path(value):
        return Confidence.NONE
    # OPENAI_KEY and API_KEY_PROD are secrets. METRIC_KEY=eval_loss and TOKEN_POOLING=mean_last4 are not.
    last_word = _split_name(name)[-1]
    is_explicit = is_credential_name(name) and (
        last_word in ("key", "keys") or _CREDENTIAL_WORD.fullmatch(last_word)
    )
    if not is_explicit and _IDENTIFIER.fullmatch(value):
        return Confidence.NONE
    return _classify_password_strength(value)


def get_dotenv_secret_confidence(name: str, value: str) -> Confidence:
    """Return how certain it is that `value`, assigned to `name` in a dotenv file, is a secret.

    The result is CERTAIN if `value` looks random, or if `name` suggests a credential and `value` is not a
    weak password. It is NONE for a short value, a path, a decimal number, or an ordinary setting such as
    MODEL. Otherwise it is POSSIBLE.
    """
    if len(value) < MIN_LENGTH or _is_path(value):
        return Confidence.NONE
    is_identifier = _has_word(name, _IDENTIFIER_WORD) or _has_word(name, _DESCRIPTOR_WORD)
    if not is_identifier and is_random_string(value):
        return Confidence.CERTAIN
    is_setting = _has_word(name, _SETTING_WORD) or _NUMBER.fullmatch(value)
    return max(
        Confidence.NONE if is_setting else Confidence.POSSIBLE, get_variable_secret_confidence(name, value)
    )


def list_embedded_api_keys(name: str, value: str) -> list[str]:
    """Return the separate API keys in `value` if it lists several, as in API_KEYS=first,second.

    Return an empty list unless the variable's `name` suggests a credential.
    """
    if not (is_credential_name(name) or _is_secret_key_name(name)):
        return []
    return [
        word for word in re.split(r"""[\s,;:"'\[\]{}]+""", value) if word != value and is_random_string(word)
    ]


def is_random_string(value: str) -> bool:
    """Return whether `value` looks randomly generated, like an API key.

    It must contain no white space, and have a run of at least 20 alphanumeric characters that mixes letters
    and digits. Placeholders and CamelCase identifiers do not count.
    """
    if not _RANDOM_STRING.fullmatch(value) or is_placeholder(value):
        return False
    return len(_CAPITALIZED_WORD.sub("", value)) > 0.3 * len(value)  # unlike Qwen2ForSequenceClassification


def is_secret_in_source(name: str, value: str) -> bool:
    """Return whether `value`, a string literal assigned to `name` in Python source, looks like a secret."""
    if is_credential_name(name):
        return not re.search(r"[^\w+/.~!@#$%^*=-]", value) and is_secret_literal(name, value)
    is_hash = value == value.lower() or value == value.upper()
    return _is_secret_key_name(name) and is_random_string(value) and not is_hash


def is_secret_literal(name: str, value: str) -> bool:
    """Return whether the text `name = value`, in source, a config or a log, appears to assign a secret."""
    if is_placeholder(value) or _IDENTIFIER.fullmatch(value) or not any(map(str.isalpha, value)):
        return False
    digit_count = sum(map(str.isdigit, value))
    if is_password_name(name):
        return digit_count >= 1 and len(value) >= MIN_LENGTH
    return (digit_count >= 3 and len(value) >= 16) or is_random_string(value)


@lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    """Return whether `name` suggests a credential, like HF_TOKEN or apiKey but not max_tokens."""
    words = _split_name(name)
    if _is_non_secret_variable_name(name):
        return False
    is_qualified_key = _is_secret_key_name(name) and not _KEY_QUALIFIERS.isdisjoint(words)
    return is_qualified_key or _has_word(name, _CREDENTIAL_WORD) or words[1:] == ("pwd",)


def is_password_name(name: str) -> bool:
    """Return whether the variable name `name` suggests a credential and ends in "password" or "passwd"."""
    return is_credential_name(name) and _split_name(name)[-1].endswith(("password", "passwd"))


def is_placeholder(value: str) -> bool:
    """Return whether `value` is a placeholder for a secret, such as "your-key-here", "${TOKEN}" or "***"."""
    return not value.strip() or bool(_PLACEHOLDER.search(value))


def _is_path(value: str) -> bool:
    return bool(_FILE_NAME.fullmatch(value)) or ("/" in value and os.path.exists(os.path.expanduser(value)))


def _is_secret_key_name(name: str) -> bool:
    words = _split_name(name)
    return ("key" in words or "keys" in words) and not _is_non_secret_variable_name(name)


def _is_non_secret_variable_name(name: str) -> bool:
    """Return whether the variable `name` has a word such as "key" or "token" but does not name a secret.

    For example, this is true for API_KEY_FILE and eos_token, and false for INDEX_API_KEY.
    """
    for preceding, word in reversed(list(pairwise(("", *_split_name(name))))):
        if word in ("token", "key", "keys"):
            return bool(_HARMLESS_QUALIFIER.fullmatch(preceding))
        if _CREDENTIAL_WORD.fullmatch(word):
            return False
        if _DESCRIPTOR_WORD.fullmatch(word):
            return True
    return False


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, _split_name(name)))


def _classify_password_strength(value: str) -> Confidence:
    """Return how certain it is that an occurrence of the password `value` in text reveals a secret.

    The result is only POSSIBLE for a weak password, such as "postgres", since that also occurs in ordinary
    text. Otherwise it is CERTAIN.
    """
    return Confidence.POSSIBLE if _WEAK_PASSWORD.fullmatch(value) else Confidence.CERTAIN


@lru_cache(maxsize=4096)
def _split_name(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _NAME_WORD.findall(name))
