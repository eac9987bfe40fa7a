"""The secrets whose values this host knows: from the environment, dotenv files and credential files."""

import hashlib
import io
import json
import operator
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from registry import limits
from registry.project.boundary import is_secret_path_name
from registry.project.private_files import find_private_files, has_credential_name
from registry.redaction import patterns
from registry.redaction.classification import (
    MIN_LENGTH,
    Confidence,
    Secret,
    get_dotenv_secret_confidence,
    get_variable_secret_confidence,
    is_random_string,
    is_secret_in_source,
    list_embedded_api_keys,
)
from registry.redaction.python_literals import list_named_literals

ENVIRONMENT = "the environment"

_DOTENV_NAME = re.compile(r"\.env(?:rc|[._-].*)?|.*\.env", re.IGNORECASE)
_DOTENV_TEMPLATE_NAME = re.compile(r"example|sample|template|dist", re.IGNORECASE)
_HOME_CREDENTIAL_FILES = ("~/.netrc", "~/.aws/credentials", "~/.cache/huggingface/token")
# Python, JSON, YAML, TOML and INI assignments, and netrc's "password VALUE".
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]+)["']?(?:(?:: *str)? *[:=] *|(?<=password) +)(?:(["'])(.*?)\2|([^\s,"']+))"""
)
_FINGERPRINT_PREFIX_LENGTH = 3
_FRAGMENT_LENGTH = 12


@dataclass(frozen=True)
class KnownValue:
    """The bytes to search for in order to find one secret in one encoding, such as verbatim or URL-escaped.

    An instance holds either the whole value, or a fingerprint of it: its first bytes, length and hash.

    Attributes:
        prefix: The whole value, or only its first bytes in a fingerprint.
        length: The length of the whole value, in bytes.
        digest: The SHA-256 of the whole value in a fingerprint, and otherwise None.
    """

    secret: Secret
    prefix: bytes
    length: int
    digest: str | None = None

    def find_offsets(self, content: bytes) -> Iterator[int]:
        """Yield the offset of each occurrence of this value in `content`."""
        offset = -1
        while (offset := content.find(self.prefix, offset + 1)) >= 0:
            end = offset + self.length
            is_equal = self.digest is None or self.digest == _hash_value(content[offset:end])
            # The password "postgres" is not in "postgresql".
            is_in_word = content[max(0, offset - 1) : offset].isalnum() or content[end : end + 1].isalnum()
            is_word = self.secret.confidence is Confidence.POSSIBLE and content[offset:end].isalnum()
            if is_equal and not (is_word and is_in_word):
                yield offset

    def find_secret_substrings(self, content: bytes) -> Iterator[tuple[int, int]]:
        """Yield the start and end offsets of each long substring of this secret that occurs in `content`.

        This finds a secret that was split, for example by line wrapping. It applies only to long secrets that
        look random.
        """
        value = self.prefix
        if len(value) < 2 * _FRAGMENT_LENGTH or not is_random_string(value.decode(errors="replace")):
            return
        for index in range(0, len(value) - MIN_LENGTH + 1, MIN_LENGTH // 2):
            offset = -1
            while (offset := content.find(value[index : index + MIN_LENGTH], offset + 1)) >= 0:
                before = _count_equal_bytes(
                    value[:index][::-1], content[max(0, offset - index) : offset][::-1]
                )
                if before < MIN_LENGTH // 2:  # otherwise the previous index has found this span
                    after = _count_equal_bytes(value[index:], content[offset : offset + len(value)])
                    if before + after >= _FRAGMENT_LENGTH:
                        yield offset - before, offset + after

    def to_utf_32(self) -> "KnownValue":
        """Return a copy of this secret encoded as UTF-32, so that it can be found in NumPy string arrays."""
        encoded = self.prefix.decode(errors="replace").encode("utf-32-le")
        return KnownValue(self.secret, encoded, len(encoded))

    def find_partial_match_start(self, content: bytes) -> int:
        """Return the offset of the longest suffix of `content` that could be the beginning of this secret.

        Return `len(content)` if there is no such suffix.
        """
        offset = max(0, len(content) - self.length + 1) - 1
        while (offset := content.find(self.prefix[:1], offset + 1)) >= 0:
            if self.prefix.startswith(content[offset : offset + len(self.prefix)]):
                return offset
        return len(content)

    def to_fingerprint(self) -> "KnownValue":
        """Return a copy that keeps only the secret's first bytes, length and hash.

        The copy still finds whole occurrences of the secret, and can be written to a file without revealing
        it.
        """
        prefix = self.prefix[:_FINGERPRINT_PREFIX_LENGTH]
        return KnownValue(self.secret, prefix, self.length, self.digest or _hash_value(self.prefix))


def read_environment_secrets() -> list[KnownValue]:
    """Return the secrets in this process's environment variables."""
    return [known for name, value in os.environ.items() for known in parse_environment_variable(name, value)]


@lru_cache(maxsize=4096)
def parse_environment_variable(name: str, value: str) -> tuple[KnownValue, ...]:
    """Return the secrets in the environment variable `name`, which is set to `value`.

    Each secret is returned verbatim and in its escaped forms, such as for JSON and URLs.
    """
    return tuple(
        _extract_variable_secrets(name, value, ENVIRONMENT, get_variable_secret_confidence(name, value))
    )


def list_secret_files(directories: Iterable[Path]) -> list[Path]:
    """List the credential files in `directories`, and the dotenv files in and above them."""
    project_directories = set(directories)
    paths = [Path(os.path.expanduser(path)) for path in _HOME_CREDENTIAL_FILES]
    for directory in sorted(
        project_directories.union(*(directory.parents for directory in project_directories)), reverse=True
    ):
        is_included = is_secret_file_name if directory in project_directories else _DOTENV_NAME.fullmatch
        with suppress(OSError):  # a parent directory need not be readable
            paths += [directory / name for name in sorted(filter(is_included, os.listdir(directory)))]
    return paths


def is_secret_file_name(name: str) -> bool:
    """Return whether `name` is the name of a dotenv file or a credential file."""
    return bool(_DOTENV_NAME.fullmatch(name)) or is_secret_path_name(name)


def read_file_secrets(path: Path, project_directory: Path) -> tuple[KnownValue, ...]:
    """Read the file at `path`, and return the secrets, such as API keys, that are defined in it.

    The file may be a dotenv file, a credential file, a config or a Python module. The result is empty if it
    is unreadable, too large, or not a regular file.

    Args:
        project_directory: The directory of the user's project. It is used to decide whether the user keeps
            the file private, in which case more of its values count as secrets.
    """
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= limits.MAX_FILE_COPY_BYTES:
            return parse_file_secrets(path, path.read_bytes(), project_directory)
    except OSError:  # a job cannot print a file that its user cannot read
        pass
    return ()


def _parse_private_file(name: str, content: bytes) -> list[KnownValue]:
    """Return the secrets in `content`, the content of a file called `name` that may hold credentials.

    Each assignment in the file is classified by its variable's name and its value. If the file contains only
    a single word, that word is treated as the value, and the file's name as the variable's name.
    """
    text = content.decode(errors="replace").strip()
    assignments = [
        (match[1], match[3] or match[4] or "")
        for match in _ASSIGNMENT.finditer(text)
        if match[2] or not name.endswith(".py")
    ]
    if name.endswith(".py") and patterns.has_long_literal(content):
        assignments += list_named_literals(content)
    if len(text.split()) == 1 and not any(value.strip("=") for _, value in assignments):
        assignments = [(name.removesuffix(".txt"), text)]  # the file holds nothing but the value
    return [
        known
        for variable, value in assignments
        for known in _extract_variable_secrets(
            variable, value, name, get_variable_secret_confidence(variable, value)
        )
    ]


@lru_cache(maxsize=2048)
def parse_file_secrets(path: Path, content: bytes, project_directory: Path) -> tuple[KnownValue, ...]:
    """Return the secrets that are defined in `content`, the content of the file at `path`.

    In a private file (a dotenv file, a credential file or a file that git ignores), a value can count as a
    secret merely because its variable has a name such as API_KEY. In any other file, the value itself must
    also look like a secret.

    Args:
        project_directory: The directory of the user's project, which is needed to decide whether the file is
            private.
    """
    if _DOTENV_NAME.fullmatch(path.name):
        return tuple(_parse_dotenv(path.name, content))
    is_credential_file = has_credential_name(path, project_directory)
    if (
        is_credential_file
        or patterns.has_credential_assignment(content)
        or patterns.has_long_literal(content)
    ):
        assigned = _parse_private_file(path.name, content)
        if assigned and (is_credential_file or find_private_files([path], project_directory)):
            return tuple(assigned)
    return parse_hardcoded_secrets(path.name, content)


def parse_hardcoded_secrets(name: str, content: bytes) -> tuple[KnownValue, ...]:
    """Return the secrets that are hard-coded in `content`, the config file or Python module called `name`.

    Such files have many harmless literals, so only these count: tokens in a provider's format, passwords in
    URLs, and secret-looking values that are assigned to credential-like names.
    """
    finders = (patterns.find_assignments, patterns.find_url_passwords, patterns.find_tokens)
    matches = [match for find_matches in finders for match in find_matches(content)]
    assignments = [
        (secret.name, content[start:end].decode(errors="replace")) for start, end, secret in matches
    ]
    if name.endswith(".py") and patterns.has_long_literal(content):
        assignments += [pair for pair in list_named_literals(content) if is_secret_in_source(*pair)]
    return tuple(
        known
        for variable, value in assignments
        for known in _list_encoded_forms(Secret(variable, name), value)
    )


def _parse_dotenv(file_name: str, content: bytes) -> Iterator[KnownValue]:
    from dotenv.parser import parse_stream

    limit = Confidence.POSSIBLE if _DOTENV_TEMPLATE_NAME.search(file_name) else Confidence.CERTAIN
    for binding in parse_stream(io.StringIO(content.decode("utf-8-sig", "replace"))):
        if binding.key and binding.value:
            confidence = min(limit, get_dotenv_secret_confidence(binding.key, binding.value))
            yield from _extract_variable_secrets(binding.key, binding.value, file_name, confidence)


def _extract_variable_secrets(
    name: str, value: str, origin: str, confidence: Confidence
) -> Iterator[KnownValue]:
    if confidence:
        yield from _list_encoded_forms(Secret(name, origin, confidence), value)
    for key in list_embedded_api_keys(name, value):
        yield from _list_encoded_forms(Secret(name, origin), key)
    encoded = os.fsencode(value)
    for start, end, _ in patterns.find_tokens(encoded):
        yield from _list_encoded_forms(Secret(name, origin), os.fsdecode(encoded[start:end]))
    for start, end, _ in patterns.find_url_passwords(encoded):
        password = unquote(os.fsdecode(encoded[start:end]))
        if strength := get_variable_secret_confidence("password", password):
            yield from _list_encoded_forms(Secret(name, origin, strength), password)


def _list_encoded_forms(secret: Secret, value: str) -> list[KnownValue]:
    """Return the byte strings to search for in order to find the secret text `value` in a job's output.

    They are `value` itself, and `value` escaped for `repr`, JSON and URLs. Each line of a multi-line value is
    included too, but is marked as only possibly a secret.

    Args:
        secret: The secret's name, origin and confidence, which are attached to the results.
    """
    encoded = os.fsencode(value)
    spellings = {value, value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1]}
    spellings |= {quote(encoded, safe=""), quote(encoded), quote_plus(encoded)}
    known = [
        _build_known_secret_value(secret, spelling)
        for spelling in sorted(spellings)
        if len(spelling) >= MIN_LENGTH
    ]
    line_secret = Secret(secret.name, secret.origin, Confidence.POSSIBLE)
    lines = {line.strip() for line in value.splitlines()} - spellings
    return known + [
        _build_known_secret_value(line_secret, line) for line in sorted(lines) if len(line) >= MIN_LENGTH
    ]


def _build_known_secret_value(secret: Secret, spelling: str) -> KnownValue:
    encoded = os.fsencode(spelling)
    return KnownValue(secret, encoded, len(encoded))


def _count_equal_bytes(first: bytes, second: bytes) -> int:
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def _hash_value(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()
