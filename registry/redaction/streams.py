"""Redacts secrets from the text that code in this process prints."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from registry.redaction.scanner import SecretScanner


class _RedactingStream:
    """A wrapper that redacts secrets from text before writing it to `stream`.

    All other attributes, such as `isatty`, are delegated to `stream`, so progress bars still detect a
    terminal.
    """

    def __init__(self, stream: TextIO, scanner: SecretScanner) -> None:
        self._stream, self._scanner = stream, scanner

    def write(self, text: str) -> int:
        self._stream.write(self._scanner.redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def redirect_redacted_output(scanner: SecretScanner) -> Iterator[None]:
    """Within the block, redirect `sys.stdout` and `sys.stderr` to standard error, with secrets redacted."""
    stream: Any = _RedactingStream(sys.stderr, scanner)
    with redirect_stdout(stream), redirect_stderr(stream):
        yield
