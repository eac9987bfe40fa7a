"""The layout of an archive, the ZIP file of plain data to which a registry is exported:

    contents.json       an `ArchiveContents`
    tables/NAME.jsonl   the column names, then one row a line, as JSON arrays in ledger order
    files/SHA256        a stored file

Tables that the ledger does not cover are not exported, including the one that holds the file store's URL.

A release that has added tables or columns can still read an earlier archive: columns are matched by name, and
the ledger's row hashes ignore columns that are all NULL.
"""

from dataclasses import dataclass

FORMAT_VERSION = 1
CONTENTS_MEMBER = "contents.json"
FILES_PREFIX = "files/"

# Maps each kind of stored file that an archive can omit to the category under which it is omitted. The
# digests of a split's examples count as data, since a column of single numbers, such as labels or ages, can
# be recovered from them.
PART_BY_OPTIONAL_KIND = {"data": "data", "digests": "data", "weights": "weights"}


@dataclass(frozen=True)
class ArchiveContents:
    """The metadata of an exported registry, which is stored as `contents.json` in the ZIP archive.

    Attributes:
        format: The version of the archive format.
        schema: The revision of the database schema.
        head: The hash of the last ledger event.
    """

    format: int
    schema: str
    head: str
    left_out: list[str]  # the hashes of the files that rows refer to and the archive omits


def get_table_member_name(table: str) -> str:
    """Return the path, in an exported ZIP archive, of the file that holds the database table `table`."""
    return f"tables/{table}.jsonl"
