"""Stores what finished attempts printed. The logs are in the file store, not in the ledger or exports."""

import gzip
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from registry.errors import CheckError
from registry.model.output import LogChunk
from registry.store.store import Store


@dataclass(frozen=True)
class StoredLog:
    """The text that the process of an attempt printed. Attempts that ran in one process share one log.

    The field names are keys of the stored JSON.

    Attributes:
        shown: The text that was printed before the attempt read held-out data.
        hidden: The text that was printed after the attempt read held-out data.
        hidden_reason: The full failure message, if the message in the database omits a part of it.
        stretches: Maps `shown` to the live output, which readers could follow while the attempt ran. Each
            item is a triple `(position, start, end)`, meaning that `shown[start:end]` appeared at the offset
            `position` of the live output.
    """

    shown: str
    hidden: str
    hidden_reason: str
    stretches: Sequence[Sequence[int]] = ()

    def to_chunks(self, *, with_hidden: bool) -> list[LogChunk]:
        """Return the log as chunks of text, each with its offset in the live output of the attempt.

        The offsets let a reader that was following the live output continue from where it stopped.

        Args:
            with_hidden: Whether to append the text that was printed after the attempt read held-out data.
        """
        segments = self.stretches or [(0, 0, len(self.shown))]
        chunks = [LogChunk(position, self.shown[start:end]) for position, start, end in segments]
        return [*chunks, LogChunk(chunks[-1].end, self.hidden)] if with_hidden else chunks


def build_log_name(registry_id: str, first_attempt_id: int, start_sha256: str) -> str:
    """Return the name under which an attempt's log is stored.

    Args:
        first_attempt_id: The attempt's ID. If several attempts ran in one process, this is the first one's
            ID.
        start_sha256: The hash of the ledger event that started the attempt. It keeps the name unique when
            copies of a registry share a store and assign the same attempt IDs.
    """
    return f"{registry_id}/{first_attempt_id}-{start_sha256[:16]}.json.gz"


def write_log(store: Store, name: str, log: StoredLog) -> None:
    """Store `log` under `name` as gzipped JSON."""
    # Compression keeps the text out of a search of the project directory.
    store.put_log(name, gzip.compress(json.dumps(vars(log)).encode(), compresslevel=1))


def read_log(store: Store, name: str) -> StoredLog | None:
    """Return the log stored under `name`, or None if there is none.

    Raises:
        CheckError: The log cannot be decoded.
    """
    if (content := store.get_log(name)) is None:
        return None
    try:
        return StoredLog(**json.loads(gzip.decompress(content)))
    except (OSError, EOFError, ValueError, TypeError, zlib.error):
        raise CheckError(f"the log {name} in {store.url} is damaged. Delete it to see the others.") from None
