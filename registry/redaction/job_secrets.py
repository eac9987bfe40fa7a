"""Collects the secrets that a job has access to, so that they can be removed from what it prints or records.

They are the host's secrets, those in files that the job has opened, and those that the job sets in its own
environment variables. Other processes cannot read those variables, nor the environment of a run that was
killed. Such secrets are shared through a file of fingerprints in the attempt's directory. A fingerprint is a
value's length, hash and first bytes.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from registry import limits
from registry.project.boundary import is_source_or_config
from registry.project.private_files import has_credential_name
from registry.project.startup import sealbook_journal as journal
from registry.redaction import known_values
from registry.redaction.classification import Confidence, Secret
from registry.redaction.known_values import KnownValue
from registry.redaction.scanner import SecretScanner

_FINGERPRINTS = "fingerprints"
_CANDIDATE_ENTRY = re.compile(
    rb'\.(?:py|cfg|ini|toml|ya?ml|json)"|(?:env|secret|credential|key|token|netrc)[^/"]*/?[^/"]*"',
    re.IGNORECASE,
)


class JobSecrets:
    """Collects the secrets that a job has access to, and builds a scanner that finds them in text.

    No file is read until the first call of `get_scanner`. Each later call reads only the entries that the job
    has added to the files in `attempt_path` since the previous call.

    Args:
        attempt_path: The attempt's directory, which holds the log of the files that the job opened, and
            hashes of the secrets in the job's environment.
        project_directories: The directories to search for dotenv and credential files. The last one is the
            stage's directory.
    """

    def __init__(self, attempt_path: Path, project_directories: Sequence[str]) -> None:
        self._attempt_path = attempt_path
        self._directories = [Path(directory) for directory in project_directories if directory] or [
            Path.cwd()
        ]
        self._offsets = {_FINGERPRINTS: 0, journal.ENTRIES_FILE: 0}
        self._values: dict[KnownValue, None] = {}
        self._config_count = 0
        self._scanner: SecretScanner | None = None

    def get_scanner(self) -> SecretScanner:
        """Return a scanner for all the secrets that the job has had access to so far.

        Call this after reading the text to be scanned, so that the scanner knows every secret that the text
        may contain.
        """
        value_count = len(self._values)
        with journal.pause_journal():
            paths = [] if self._scanner else known_values.list_secret_files(self._directories)
            for path in [*paths, *self._list_opened_files()]:
                self._add_values(known_values.read_file_secrets(path, self._directories[-1]))
            if self._scanner is None:
                self._add_values(known_values.read_environment_secrets())
            self._add_values(map(_parse_fingerprint, _parse_lines(self._read_new_lines(_FINGERPRINTS))))
        if self._scanner is None or len(self._values) > value_count:
            self._scanner = SecretScanner(list(self._values))
        return self._scanner

    def _add_values(self, values: Iterable[KnownValue]) -> None:
        self._values.update(dict.fromkeys(values))

    def _list_opened_files(self) -> Iterator[Path]:
        lines = filter(_CANDIDATE_ENTRY.search, self._read_new_lines(journal.ENTRIES_FILE))
        for action, name, *_ in _parse_lines(lines):
            path = Path(name)
            if action != journal.READ:
                continue
            if known_values.is_secret_file_name(path.name) or has_credential_name(
                path, self._directories[-1]
            ):
                yield path
            elif is_source_or_config(name) and self._config_count < limits.MAX_FILE_COPIES:
                self._config_count += 1
                yield path

    def _read_new_lines(self, name: str) -> list[bytes]:
        path, offset = os.path.join(self._attempt_path, name), self._offsets[name]
        with suppress(FileNotFoundError):
            if os.path.getsize(path) > offset:
                with open(path, "rb") as file:
                    file.seek(offset)
                    *lines, unfinished = file.read().split(b"\n")
                    self._offsets[name] = file.tell() - len(unfinished)
                    return lines
        return []


def write_fingerprints(attempt_path: Path, values: Iterable[KnownValue]) -> None:
    """Append fingerprints of the secret `values` to a file in the directory `attempt_path`.

    A fingerprint is a value's length, hash and first bytes. It lets other processes find and redact the value
    without the whole value being written to disk.
    """
    if lines := b"".join(_format_fingerprint(known.to_fingerprint()) for known in values):
        with journal.pause_journal(), (attempt_path / _FINGERPRINTS).open("ab", buffering=0) as file:
            file.write(lines)


@contextmanager
def record_assigned_environment_secrets(attempt_path: Path) -> Iterator[None]:
    """Record each secret that is assigned to `os.environ` within the block, for other processes to redact.

    The secret's length, hash and first bytes are written to the directory `attempt_path` before the
    assignment returns.
    """
    set_variable = os.putenv

    def record_and_set_variable(name: Any, value: Any, /) -> None:
        set_variable(name, value)
        values = known_values.parse_environment_variable(os.fsdecode(name), os.fsdecode(value))
        with suppress(OSError):  # the disk is full, or a forked child has outlived the work order
            write_fingerprints(attempt_path, values)

    os.putenv = record_and_set_variable
    try:
        yield
    finally:
        os.putenv = set_variable


def _format_fingerprint(known: KnownValue) -> bytes:
    secret = known.secret
    fields = [secret.name, secret.origin, secret.confidence, known.prefix.hex(), known.length, known.digest]
    return json.dumps(fields).encode() + b"\n"


def _parse_lines(lines: Iterable[bytes]) -> Iterator[list[Any]]:
    for line in lines:
        with suppress(ValueError):  # a kill or a full disk cut a write short
            yield json.loads(line)


def _parse_fingerprint(fields: list[Any]) -> KnownValue:
    name, origin, confidence, prefix, length, digest = fields
    return KnownValue(Secret(name, origin, Confidence(confidence)), bytes.fromhex(prefix), length, digest)
