"""Forwarding a job's stdout and stderr while it runs, and building its stored log when it ends.

Output that a job prints after its exposure, the moment it gains access to held-out data, is withheld.
"""

import codecs
import json
import os
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import BinaryIO

from registry.execution.worker import output_trimming
from registry.execution.worker.attempt_directory import OUTPUT_HEADER, AttemptDirectory
from registry.job.exposure import OUTPUT, get_exposure_offset
from registry.model.output import MAX_LOG_BYTES, LogChunk, format_omitted_bytes_notice
from registry.redaction.scanner import SecretScanner
from registry.store.attempt_logs import StoredLog

POLL_SECONDS = 0.1
_CHUNK_BYTES = 1 << 16
_CHECKSUM_BYTES = 256
_CURSOR_FILE = "feed.json"


class StderrForwarder:
    """A forwarder that copies a job's captured stdout and stderr to this process's `sys.stderr`.

    The output appears above the progress bars. It is written by a separate thread, because the calling thread
    renews the job's leases and must not block on a terminal or pipe.
    """

    def __init__(self, directory: AttemptDirectory) -> None:
        self._attempt_path, self._position = directory.path, len(OUTPUT_HEADER)
        self._secrets = directory.load_secrets()
        self._decoder, self._partial_line = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None

    def poll_output(self) -> None:
        """Limit the size of the job's output file, and start the forwarding thread once there is output.

        The thread starts on demand because most short jobs print nothing.
        """
        output_trimming.trim_output(self._attempt_path)
        if self._thread is None and _has_output(self._attempt_path):
            self._thread = threading.Thread(target=self._run_forwarding_loop, daemon=True)
            self._thread.start()

    def finish_forwarding(self, *, committed: bool) -> None:
        """Stop the forwarding thread, and write the rest of the job's output to `sys.stderr`.

        Args:
            committed: Whether the job's results were committed. If not, whatever the job printed after it
                gained access to held-out data is withheld.
        """
        self._stop_event.set()
        if self._thread:
            self._thread.join()
        if _has_output(self._attempt_path):
            self._forward_new_output(committed=committed)
        if self._partial_line:
            _write_stderr(self._secrets.get_scanner().redact(self._partial_line).removesuffix("\n") + "\n")

    def _run_forwarding_loop(self) -> None:
        self._forward_new_output(committed=False)
        while not self._stop_event.wait(POLL_SECONDS):
            self._forward_new_output(committed=False)

    def _forward_new_output(self, *, committed: bool) -> None:
        with suppress(OSError), (self._attempt_path / OUTPUT).open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < self._position:
                self._position = _get_content_offset(file)
            while chunk := os.pread(file.fileno(), _CHUNK_BYTES, self._position):
                # The exposure marker is read after the chunk, so it exists if the chunk has hidden output.
                limit = None if committed else _get_hidden_output_offset(self._attempt_path, file)
                if limit is not None and not (chunk := chunk[: max(0, limit - self._position)]):
                    return
                # The size is read after the chunk too, so this holds if any of the chunk was trimmed.
                if (size := os.fstat(file.fileno()).st_size) - self._position > output_trimming.TAIL_BYTES:
                    self._skip_output_to_offset(file, size - output_trimming.TAIL_BYTES // 2, limit)
                    continue
                self._position += len(chunk)
                self._write_complete_lines(self._decoder.decode(chunk))

    def _skip_output_to_offset(self, file: BinaryIO, offset: int, limit: int | None) -> None:
        """Skip the output in `file` up to the first line start after `offset`, and print a notice of that.

        Resuming within a line could split a secret, which would then escape redaction.

        Args:
            limit: The offset at which withheld output begins, which is never passed, or None.
        """
        offset += os.pread(file.fileno(), _CHUNK_BYTES, offset).find(b"\n") + 1
        offset = offset if limit is None else min(offset, limit)
        _write_stderr(format_omitted_bytes_notice(offset - self._position + len(self._partial_line)))
        self._position, self._partial_line = offset, ""
        self._decoder.reset()

    def _write_complete_lines(self, text: str) -> None:
        """Write the complete lines of `text` to stderr with secrets redacted, and buffer the remainder.

        Writing only whole lines keeps the output of concurrent jobs from mixing within a line. If stderr is
        not a terminal, a carriage return also ends a line.
        """
        scanner, content = self._secrets.get_scanner(), (self._partial_line + text).encode()
        end = max(content.rfind(b"\n"), -1 if os.isatty(2) else content.rfind(b"\r")) + 1
        end = scanner.find_redactable_prefix_length(content[:end])  # a private key has many lines
        self._partial_line = content[end:].decode(errors="replace")[-_CHUNK_BYTES * 16 :]
        _write_stderr(scanner.redact(content[:end].decode(errors="replace")))


@dataclass
class _Cursor:
    """The position up to which a `LogTailer` has read a job's output file."""

    offset: int = 0  # in the file
    # The checksum of the bytes just before `offset`, which differ once a shell has truncated the file.
    checksum: int = 0
    position: int = 0  # in the live output
    base: int = 0  # the position of the file's first byte


class LogTailer:
    """An incremental reader of a running job's stdout and stderr file, which redacts secrets.

    It returns the text in chunks, which the caller writes to the database for live display. It never reads
    what the job printed after gaining access to held-out data.

    Args:
        attempt_path: The attempt's temporary directory, which holds the output file. The read position is
            saved there too, so that positions in the chunks can later be mapped to positions in the final
            log.
    """

    def __init__(self, attempt_path: Path) -> None:
        self._attempt_path = attempt_path
        try:
            self.cursor = _Cursor(*json.loads((attempt_path / _CURSOR_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            self.cursor = _Cursor()

    def read_new_chunks(self, get_scanner: Callable[[], SecretScanner]) -> list[LogChunk]:
        """Return the job's output since the previous call as redacted chunks, and save the read position.

        Args:
            get_scanner: A function that returns the scanner with which to redact secrets.
        """
        text = ""
        with suppress(OSError), (self._attempt_path / OUTPUT).open("rb", buffering=0) as file:
            # Postgres cannot store NUL in text.
            if text := self.read_new_text(file, get_scanner, final=False).replace("\0", "\ufffd"):
                (self._attempt_path / _CURSOR_FILE).write_text(json.dumps(astuple(self.cursor)))
        start = self.cursor.position - len(text)
        return [
            LogChunk(start + offset, text[offset : offset + _CHUNK_BYTES])
            for offset in range(0, len(text), _CHUNK_BYTES)
        ]

    def read_new_text(self, file: BinaryIO, get_scanner: Callable[[], SecretScanner], *, final: bool) -> str:
        """Return the unread text of the job's output `file`, redacted, and advance the read position.

        Args:
            get_scanner: A function that returns the scanner with which to redact secrets.
            final: Whether the job has ended. If not, reading stops before trailing bytes that may be an
                incomplete character or the start of a secret.
        """
        cursor = self.cursor
        if cursor.offset == 0 or _compute_checksum(file, cursor.offset) != cursor.checksum:
            cursor.offset, cursor.base = _get_content_offset(file), cursor.position
            cursor.checksum = _compute_checksum(file, cursor.offset)
        # The exposure marker is read after the size, so it exists if any of those bytes are hidden.
        size, limit = os.fstat(file.fileno()).st_size, _get_hidden_output_offset(self._attempt_path, file)
        end = size if limit is None else min(size, limit)
        if end <= cursor.offset:
            return ""
        start_offset = max(cursor.offset, end - MAX_LOG_BYTES)
        content = os.pread(file.fileno(), end - start_offset, start_offset)
        # If the file was truncated meanwhile, `content` may be hidden output.
        if _get_hidden_output_offset(self._attempt_path, file) == 0:
            return ""
        scanner = get_scanner()  # loaded last, so it has every secret that the job had when it printed
        if not final:
            content = content[: codecs.utf_8_decode(content, "surrogateescape", False)[1]]
            content = content[: scanner.find_redactable_prefix_length(content)]
        text, skipped = scanner.redact(content.decode(errors="replace")), start_offset - cursor.offset
        if skipped:  # see `_read_head_and_tail`
            text, skipped = text[scanner.margin :], skipped + scanner.margin
        cursor.offset, cursor.position = start_offset + len(content), cursor.position + skipped + len(text)
        cursor.checksum = _compute_checksum(file, cursor.offset)
        return text


def build_log(attempt_path: Path, scanner: SecretScanner) -> StoredLog:
    """Return the log to store for the job whose stdout and stderr were captured in `attempt_path`.

    The log has two parts: a visible one, and a hidden one with what the job printed after it gained access to
    held-out data. Secrets are redacted from both with `scanner`. If a part is longer than `MAX_LOG_BYTES`,
    its middle is dropped.
    """
    if not _has_output(attempt_path):
        return StoredLog("", "", "")
    with (attempt_path / OUTPUT).open("rb", buffering=0) as file:
        start, size = _get_content_offset(file), os.fstat(file.fileno()).st_size
        limit = _get_hidden_output_offset(attempt_path, file)
        exposure_offset = size if limit is None else min(max(start, limit), size)
        head, gap, tail = _read_head_and_tail(file, start, exposure_offset, scanner)
        visible = head + gap + tail
        hidden = "".join(_read_head_and_tail(file, exposure_offset, size, scanner))
        (tailer := LogTailer(attempt_path)).read_new_text(file, lambda: scanner, final=True)
    spans = [(tailer.cursor.base, 0, len(head))]
    if gap:
        spans.append((tailer.cursor.position - len(tail), len(head + gap), len(visible)))
    return StoredLog(visible, hidden, "", spans)


def _read_head_and_tail(file: BinaryIO, start: int, end: int, scanner: SecretScanner) -> tuple[str, str, str]:
    """Read `file` from `start` to `end` with secrets redacted, dropping the middle beyond `MAX_LOG_BYTES`.

    Returns:
        The text before the dropped part, a notice of how much was dropped, and the text after it. If nothing
        is dropped, the first item is the whole text and the other two are empty.
    """

    def read_redacted_text(offset: int, count: int) -> str:
        return scanner.redact(os.pread(file.fileno(), count, offset).decode(errors="replace"))

    if end - start <= MAX_LOG_BYTES:
        return read_redacted_text(start, end - start), "", ""
    # A secret that spans a truncation point would not be recognized, so the text next to each is dropped too.
    half = MAX_LOG_BYTES // 2
    head, tail = read_redacted_text(start, half), read_redacted_text(end - half, half)
    return (
        head[: max(0, len(head) - scanner.margin)],
        format_omitted_bytes_notice(end - start - MAX_LOG_BYTES + 2 * scanner.margin),
        tail[scanner.margin :],
    )


def _compute_checksum(file: BinaryIO, offset: int) -> int:
    start_offset = max(0, offset - _CHECKSUM_BYTES)
    return zlib.crc32(os.pread(file.fileno(), offset - start_offset, start_offset))


def _has_output(attempt_path: Path) -> bool:
    try:
        with (attempt_path / OUTPUT).open("rb", buffering=0) as file:
            return file.read(len(OUTPUT_HEADER) + 1) not in (OUTPUT_HEADER, b"")
    except OSError:
        return False


def _get_content_offset(file: BinaryIO) -> int:
    return len(OUTPUT_HEADER) if os.pread(file.fileno(), len(OUTPUT_HEADER), 0) == OUTPUT_HEADER else 0


def _get_hidden_output_offset(attempt_path: Path, file: BinaryIO) -> int | None:
    """Return the offset in the output `file` at which the job gained access to held-out data, or None.

    Output from that offset on must be hidden. If the job has such access and `file` has been truncated, the
    recorded offset is unreliable, so return 0 to hide everything.
    """
    limit = get_exposure_offset(attempt_path)
    return limit if limit is None or _get_content_offset(file) else 0


def _write_stderr(text: str) -> None:
    with suppress(OSError, ValueError):  # stderr is closed, or its reader has exited
        sys.stderr.write(text)
        sys.stderr.flush()
