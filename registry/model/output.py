"""The text that a job's process printed, represented as chunks between which text may be missing."""

from collections.abc import Iterable
from dataclasses import dataclass

# Longer output keeps only its start and end. The limit applies separately before and after a job first reads
# held-out data.
MAX_LOG_BYTES = 1_000_000


@dataclass(frozen=True)
class LogChunk:
    """A contiguous part of the text that a job's process printed."""

    position: int  # the number of characters before it, after redaction
    text: str

    @property
    def end(self) -> int:
        """The position just after the chunk's last character."""
        return self.position + len(self.text)


def format_omitted_bytes_notice(byte_count: int) -> str:
    """Return the line that replaces `byte_count` omitted bytes of output."""
    return f"\n[About {byte_count:,} bytes are left out here.]\n"


def join_log_chunks(position: int, chunks: Iterable[LogChunk]) -> LogChunk:
    """Concatenate the text of `chunks` from character offset `position` onwards, and return it as one chunk.

    Where text is missing between chunks, a line is inserted that says how much. The returned chunk's `end` is
    the offset at which the last chunk ends, so it can be the next call's `position`.
    """
    parts = []
    for chunk in chunks:
        if chunk.end > position:
            if chunk.position > position:
                parts.append(format_omitted_bytes_notice(chunk.position - position))
            parts.append(chunk.text[max(0, position - chunk.position) :])
            position = chunk.end
    text = "".join(parts)
    return LogChunk(position - len(text), text)
