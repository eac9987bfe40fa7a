"""The tables and files that an archive contains. `registry.formats.archive` defines the file's layout."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from sqlalchemy import Connection

from registry.db import schema
from registry.db.storage.files import get_stored_file_kinds
from registry.formats.archive import PART_BY_OPTIONAL_KIND, get_table_member_name

_BATCH_ROW_COUNT = 5000
TABLES_BY_MEMBER = {get_table_member_name(table.name): table for table in schema.LEDGER_TABLES}


@dataclass(frozen=True)
class ArchiveSummary:
    """The hash of an archive's last ledger event (`head`), and its numbers of events and files."""

    head: str
    event_count: int
    file_count: int
    omitted_counts: Counter[str]  # the number of omitted files, by optional part


def map_digests_to_archive_parts(connection: Connection) -> dict[str, str | None]:
    """Return a dict from each stored file's hash to the optional part of an export archive that holds it.

    The dict covers every file that the database references. The optional parts are "weights" and "data", and
    the user may omit either from an archive. A file that every archive must contain maps to None.
    """
    return {
        digest: min(PART_BY_OPTIONAL_KIND[kind] for kind in kinds)
        if kinds <= PART_BY_OPTIONAL_KIND.keys()
        else None
        for digest, kinds in get_stored_file_kinds(connection).items()
    }


def batch_rows[T](rows: Iterable[T]) -> Iterator[list[T]]:
    """Yield `rows` in lists of at most `_BATCH_ROW_COUNT`."""
    remaining = iter(rows)
    while batch := list(islice(remaining, _BATCH_ROW_COUNT)):
        yield batch
