"""Regular expressions that find secrets whose values are not known in advance.

They match a provider's token format, or the text before a secret, such as "password=". They use RE2, which
runs in linear time, so no input can make a search slow.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import re2

from registry.redaction.classification import Secret, is_credential_name, is_placeholder, is_secret_literal

_PEM_BODY = r"(?:[A-Za-z0-9+/=:,\s]|\\[rn]|-[A-Za-z0-9])"
_TOKEN_FORMATS = {
    "anthropic-key": r"\bsk-ant-[\w-]{32,}",
    "github-token": r"\b(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{50,})",
    "gitlab-token": r"\bglpat-[\w-]{20,}",
    "google-key": r"\bAIzaSy[\w-]{33}",
    "groq-key": r"\bgsk_[A-Za-z0-9]{48,}",
    "huggingface-token": r"\bhf_[A-Za-z0-9]{34,40}\b",
    "json-web-token": r"\beyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{20,}",
    "nvidia-key": r"\bnvapi-[\w-]{50,}",
    "openai-key": r"\bsk-(?:(?:proj|svcacct|admin|or-v1)-[\w-]{32,}|[A-Za-z0-9]{32,})",
    "private-key": rf"-----BEGIN [A-Z ]*PRIVATE KEY-----{_PEM_BODY}{{64,}}-----END [A-Z ]*PRIVATE KEY-----",
    "pypi-token": r"\bpypi-AgE[\w-]{50,}",
    "replicate-token": r"\br8_[A-Za-z0-9]{37}\b",
    "slack-token": r"\bxox[abprs]-\d[\w-]{20,}|\bhooks\.slack\.com/services/T\w+/B\w+/\w{20,}",
    "wandb-key": r"\bwandb_v1_\w{50,}",
    "xai-key": r"\bxai-[A-Za-z0-9]{60,}",
}
_CREDENTIAL_NAME_END = r"(?i:key|secret|token|passw(?:or)?d)"


class SecretMatch(NamedTuple):
    """One occurrence of a secret in the bytes that were scanned.

    Attributes:
        start: The offset of the secret's first byte.
        end: The offset just after its last byte.
        secret: The secret's name, origin and confidence, without its value.
    """

    start: int
    end: int
    secret: Secret


def _compile_pattern(pattern: str) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # the content need not be valid UTF-8
    return re2.compile(pattern.encode(), options)


_TOKEN = _compile_pattern("|".join(f"({pattern})" for pattern in _TOKEN_FORMATS.values()))
_CREDENTIAL_WORD = _compile_pattern(rf"""{_CREDENTIAL_NAME_END}\w*["']? ?[:=]""")
_LONG_LITERAL = _compile_pattern(r"""["']([\w+/=.-]{16,})["']""")
_URL_PASSWORD = _compile_pattern(r"""://([^\s/:@"']*):([^\s/?#"']+)@(sha256:)?""")
_ASSIGNMENT = _compile_pattern(
    rf"""([\w-]*{_CREDENTIAL_NAME_END})\\?["']?[ \t]?[:=][ \t]?(?:\\?["'])?"""
    rf"""([\w+/.~!@#$%^*=-]{{8,}})([(\[])?"""
)
_REQUEST_CREDENTIAL = _compile_pattern(
    r"(?:[?&]((?i:key|sig|[\w-]*signature))=|\b(Bearer|Basic) )([\w+/.~%=-]{16,})"
)
_UNFINISHED_END = _compile_pattern(
    r"\S*(?:\w\S*[./+=:@%~?&-]|\w|://\S*"
    rf"""|(?:{_CREDENTIAL_NAME_END}|Bearer|Basic)\\?["']?[ \t]?[:=]?[ \t]?\\?["']?[^\s"']*"""
    rf"|-----BEGIN [A-Z ]*(?:-{{1,5}}{_PEM_BODY}*(?:\\|-{{1,5}}[A-Z ]*-{{0,4}})?)?|-)$"
)


def has_credential_assignment(content: bytes) -> bool:
    """Return whether `content` assigns to a name that contains "key", "secret", "token" or "password"."""
    return _CREDENTIAL_WORD.search(content) is not None


def has_long_literal(content: bytes) -> bool:
    """Return whether `content` has a long quoted string that could be an API key.

    This is a fast check of whether `content` is worth parsing as Python to look for secrets.
    """
    return any(is_secret_literal("", match[1].decode()) for match in _LONG_LITERAL.finditer(content))


def find_tokens(content: bytes) -> Iterator[SecretMatch]:
    """Yield each match in `content` for the API token format of a known provider, such as GitHub."""
    for match in _TOKEN.finditer(content):
        name = list(_TOKEN_FORMATS)[match.lastindex - 1]
        # A long random string may spell a word such as "your" by chance, so only both ends are tested.
        if not is_placeholder((match[0][:24] + match[0][-8:]).decode("latin-1")):
            yield SecretMatch(match.start(), match.end(), Secret(name))


def find_url_passwords(content: bytes) -> Iterator[SecretMatch]:
    """Yield each password in a `scheme://user:password@host` URL in `content`, except placeholders."""
    for match in _URL_PASSWORD.finditer(content):
        user, password, image_digest = match.groups()
        if not (image_digest or password == user or is_placeholder(password.decode("latin-1"))):
            yield SecretMatch(match.start(2), match.end(2), Secret("url-password"))


def find_assignments(content: bytes) -> Iterator[SecretMatch]:
    """Yield each secret-looking value in `content` that follows text that introduces a credential.

    That text is an assignment such as `api_key=`, a URL parameter such as `?sig=`, or `Bearer` or `Basic`.
    """
    for match in _ASSIGNMENT.finditer(content):
        name, is_expression = match[1].decode().lstrip("-"), bool(match[3])
        if not is_expression and is_credential_name(name) and is_secret_literal(name, match[2].decode()):
            yield SecretMatch(match.start(2), match.end(2), Secret(name))
    for match in _REQUEST_CREDENTIAL.finditer(content):
        if is_secret_literal("", match[3].decode()):
            yield SecretMatch(
                match.start(3), match.end(3), Secret("url-key" if match[1] else "authorization")
            )


def find_partial_match_start(content: bytes) -> int:
    """Return the offset at which an incomplete secret may start at the end of `content`.

    `content` is the part of a stream that has arrived so far. The bytes from the returned offset onward could
    become part of an API token, a password or another credential once more text arrives. Return
    `len(content)` if there are no such bytes.
    """
    match = _UNFINISHED_END.search(content)
    return int(match.start()) if match else len(content)
