"""Finds and redacts secrets in the files that a job stores."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import BinaryIO

from registry.display import escape_control_characters
from registry.project.boundary import is_source_or_config
from registry.redaction.scanner import ScanDepth, SecretError, SecretScanner, replace_matches
from registry.store.chunks import iter_file_chunks

_SAMPLE_BYTES = 8000  # git, too, takes a file for binary if this much of its start has a NUL
_REDACTED_FILE_BYTES = 100_000_000
_LOG_SUFFIXES = (".log", ".out", ".err", ".sh")


def choose_scan_depth(name: str, start: bytes, other_text: ScanDepth = ScanDepth.KNOWN_VALUES) -> ScanDepth:
    """Choose how thoroughly to scan the file `name` for secrets.

    A binary file is searched only for secrets whose values are already known. Source, config and log files
    are also searched for API token formats and for assignments such as `password=...`.

    Args:
        start: The first bytes of the file, which determine whether it is binary.
        other_text: The result for a text file that is not source, a config or a log.
    """
    if _is_binary(start):
        return ScanDepth.KNOWN_VALUES
    return ScanDepth.ASSIGNMENTS if is_source_or_config(name) or name.endswith(_LOG_SUFFIXES) else other_text


def redact_file(
    scanner: SecretScanner, name: str, read_chunks: Callable[[], Iterable[bytes]]
) -> bytes | None:
    """Return the content of the file `name` with its secrets redacted, or None if it has no secrets.

    If anything is redacted, a notice is printed to standard error.

    Args:
        read_chunks: Reads the file from its start, each time that it is called.

    Raises:
        SecretError: The file holds a secret but cannot be redacted, because it is too large or is binary.
    """
    chunks = iter(read_chunks())
    depth = choose_scan_depth(name, start := next(chunks, b""))
    if (secret := scanner.find_secret_in_chunks(chain([start], chunks), depth)) is None:
        return None
    if _is_binary(start) or sum(map(len, read_chunks())) > _REDACTED_FILE_BYTES:
        advice = "It cannot be redacted. Keep the secret out of what you save, such as the hyperparameters."
        raise SecretError.build(f"the file {scanner.redact(name)}", secret, advice)
    print(
        escape_control_characters(f"{name} holds a secret ({secret}), and is stored with it redacted."),
        file=sys.stderr,
    )
    content = b"".join(read_chunks())
    return replace_matches(content, scanner.find_secrets(content, depth))


def read_redacted_chunks(scanner: SecretScanner, name: str, file: BinaryIO) -> Iterable[bytes]:
    """Return the content of the open `file`, whose name is `name`, in chunks with any secrets redacted.

    Raises:
        SecretError: The file holds a secret but cannot be redacted, because it is too large or is binary.
    """

    def read_chunks() -> Iterable[bytes]:
        file.seek(0)
        return iter_file_chunks(file)

    redacted = redact_file(scanner, name, read_chunks)
    return [redacted] if redacted else read_chunks()


def _is_binary(start: bytes) -> bool:
    return b"\0" in start[:_SAMPLE_BYTES]
