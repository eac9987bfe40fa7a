"""`SecretScanner`, which finds secrets in content, and either redacts them or raises an error."""

import os
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path

from registry.errors import RefusedError
from registry.redaction import known_values, patterns
from registry.redaction.classification import Confidence, Secret
from registry.redaction.known_values import KnownValue
from registry.redaction.patterns import SecretMatch

ALLOW_VARIABLE = "SEALBOOK_ALLOW_SECRETS"
_LONGEST_PATTERN_MATCH = 8192  # a private key of 8,192 bits fits


class ScanDepth(IntEnum):
    """How thoroughly to scan for secrets. Each level also finds everything that the lower levels find.

    KNOWN_VALUES finds the values of this host's secrets. TOKENS adds providers' token formats, and
    ASSIGNMENTS adds text such as `password=...`. Datasets and model outputs are scanned at a lower level,
    since they may legitimately contain other people's credentials, or invented ones.
    """

    KNOWN_VALUES = 1  # arrays, splits and other files
    TOKENS = 2  # other text files in an export, whose keys may no longer be known to this host
    ASSIGNMENTS = 3  # parameters, rows, source, configs and logs


class SecretError(RefusedError):
    """A secret was detected in content that is about to be recorded and cannot be redacted."""

    @classmethod
    def build(cls, location: str, secret: Secret, advice: str) -> "SecretError":
        """Create the error for a `secret` at `location`.

        Neither `location` nor `advice` may quote the secret's value.
        """
        rest = (
            f" holds a secret ({secret}), and what is recorded cannot be erased.\n{advice} "
            f"If it is no secret, set {ALLOW_VARIABLE}={secret.name}."
        )
        return cls(location + rest, without_values="a value that the job recorded holds a secret.\n" + advice)


class SecretScanner:
    """Finds and redacts secrets: the known secret `values`, and any text that looks like a credential.

    Attributes:
        margin: An upper bound on the length of a secret, in bytes. Truncating text can cut a secret in two,
            after which it is no longer recognised. Discarding `margin` more bytes next to the cut removes any
            such fragment.
    """

    def __init__(self, values: Iterable[KnownValue] = ()) -> None:
        self._allowed_names = {name.strip() for name in os.environ.get(ALLOW_VARIABLE, "").split(",")}
        self._values = sorted(dict.fromkeys(values), key=_get_secret_sort_key)
        self._certain = [known for known in self._values if known.secret.confidence is Confidence.CERTAIN]
        self._utf_32 = [known.to_utf_32() for known in self._certain if known.digest is None]
        self.margin = max(
            [_LONGEST_PATTERN_MATCH, *(known.length for known in (*self._values, *self._utf_32))]
        )

    @classmethod
    def from_directories(cls, *directories: Path) -> "SecretScanner":
        """Create a scanner for the secrets in environment variables, dotenv files and credential files.

        The files are looked for in `directories` and in the working directory.
        """
        paths = known_values.list_secret_files([Path.cwd(), *directories])
        from_files = [known for path in paths for known in known_values.read_file_secrets(path, path.parent)]
        return cls([*from_files, *known_values.read_environment_secrets()])

    def is_secret_allowlisted(self, name: str) -> bool:
        """Return whether the user has exempted the secret `name` by listing it in SEALBOOK_ALLOW_SECRETS."""
        return name in self._allowed_names

    def find_secrets(
        self, content: bytes | str, depth: ScanDepth = ScanDepth.ASSIGNMENTS
    ) -> list[SecretMatch]:
        """Return the secrets in `content` in order of position, with their UTF-8 byte offsets.

        Values that are only possibly secrets, such as weak passwords, are not reported.

        Args:
            depth: Whether to search only for known secret values, also for API token formats, or also for
                assignments such as `password=...`.
        """
        return self._find_matches(_encode_text(content), self._certain, depth)

    def require_no_secrets(self, content: bytes | str, location: str, advice: str) -> None:
        """Raise `SecretError` if `content` holds a secret.

        Args:
            location: Names `content` in the error message.
            advice: The next step for the user, which is appended to the error message.
        """
        if matches := self.find_secrets(content):
            raise SecretError.build(self.redact(location, certain_only=True), matches[0].secret, advice)

    def scan_chunks(
        self, chunks: Iterable[bytes], depth: ScanDepth, secrets: list[Secret]
    ) -> Iterator[bytes]:
        """Yield `chunks` unchanged, while scanning them for secrets as thoroughly as `depth` specifies.

        Args:
            secrets: An output list. Each newly found secret is appended before the chunk that contains it is
                yielded.
        """
        tail = b""
        for chunk in chunks:
            if self._certain or depth > ScanDepth.KNOWN_VALUES:
                content = tail + chunk
                matches = self.find_secrets(content, depth)
                secrets += {match.secret for match in matches}.difference(secrets)
                tail = content[-self.margin :]
            yield chunk

    def find_secret_in_chunks(self, chunks: Iterable[bytes], depth: ScanDepth) -> Secret | None:
        """Return the first secret that is found in the byte stream `chunks`, or None if there is none.

        Args:
            depth: Whether to search only for known secret values, also for API token formats, or also for
                assignments such as `password=...`. In the first case, `chunks` is not read at all if the
                scanner knows no values.
        """
        secrets: list[Secret] = []
        if self._certain or depth > ScanDepth.KNOWN_VALUES:
            for _ in self.scan_chunks(chunks, depth, secrets):
                if secrets:
                    return secrets[0]
        return None

    def redact(self, text: str, *, certain_only: bool = False) -> str:
        """Return `text` with each secret replaced by the name of its variable or token format, in brackets.

        Args:
            certain_only: If true, values that are only possibly secrets, such as weak passwords, are not
                redacted. Use it for text that a person or Sealbook wrote, which may mention a harmless value
                from a `.env` file.
        """
        content = _encode_text(text)
        matches = self._find_matches(
            content, self._certain if certain_only else self._values, ScanDepth.ASSIGNMENTS
        )
        return replace_matches(content, matches).decode(errors="surrogatepass") if matches else text

    def find_redactable_prefix_length(self, content: bytes) -> int:
        """Return how many leading bytes of `content`, the text of a stream so far, can be redacted now.

        The caller must buffer the remaining bytes, since they may be the start of a secret that later text
        completes.
        """
        floor = max(0, len(content) - 2 * self.margin)
        window = content[floor:]
        matches = self._find_matches(window, self._values, ScanDepth.ASSIGNMENTS)
        end = min([len(window), *(known.find_partial_match_start(window) for known in self._values)])
        previous = None
        while end != previous:
            previous = end
            end = next((match.start for match in matches if match.start < end < match.end), end)
            end = patterns.find_partial_match_start(window[:end])
        # The pending text is too long to be a secret, and must not be buffered forever.
        if floor and end < self.margin:
            end = next((match.end for match in matches if match.start < self.margin < match.end), self.margin)
        return floor + end

    def _find_matches(self, content: bytes, values: list[KnownValue], depth: ScanDepth) -> list[SecretMatch]:
        """Return the occurrences in `content` of the secret `values`, and of text that looks like a secret.

        Overlapping matches are merged into one, which is attributed to the secret that starts first.

        Args:
            depth: Whether to search only for `values`, also for API token formats, or also for assignments
                such as `password=...`.
        """
        matches = [
            SecretMatch(offset, offset + known.length, known.secret)
            for known in ([*values, *self._utf_32] if b"\0\0\0" in content else values)
            for offset in known.find_offsets(content)
        ]
        if depth >= ScanDepth.TOKENS:
            matches += patterns.find_tokens(content)
        if depth >= ScanDepth.ASSIGNMENTS:
            matches += [*patterns.find_url_passwords(content), *patterns.find_assignments(content)]
            matches += [
                SecretMatch(start, end, known.secret)
                for known in self._certain
                for start, end in known.find_secret_substrings(content)
            ]
        allowed_spans = {match[:2] for match in matches if self.is_secret_allowlisted(match.secret.name)}
        merged: list[SecretMatch] = []
        for match in sorted(matches, key=lambda match: (match.start, -match.end)):
            if match[:2] in allowed_spans:
                continue
            if merged and match.start < merged[-1].end:
                merged[-1] = merged[-1]._replace(end=max(merged[-1].end, match.end))
            else:
                merged.append(match)
        return merged


def replace_matches(content: bytes, matches: Iterable[SecretMatch]) -> bytes:
    """Return `content` with each of the `matches` replaced by its secret's name in brackets."""
    parts, offset = [], 0
    for start, end, secret in matches:
        parts += [content[offset:start], _encode_text(f"[{secret}]")]
        offset = end
    return b"".join([*parts, content[offset:]])


def _get_secret_sort_key(known: KnownValue) -> tuple[int, bool]:
    """Return a sort key for the secret `known` that puts the values most certain to be secrets first.

    If two are equally certain, one from a file comes before one from the environment. `load_dotenv` copies a
    file's variables to the environment, so one secret can have both origins, and messages should then name
    the file.
    """
    return -known.secret.confidence, known.secret.origin == known_values.ENVIRONMENT


def _encode_text(content: bytes | str) -> bytes:
    return content.encode(errors="surrogatepass") if isinstance(content, str) else content
