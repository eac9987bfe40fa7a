"""Records which stored files of other studies' splits were unreadable during a comparison of splits.

An opening stores this record, so that `sealbook audit` can reproduce the opening's comparisons even after the
files are restored.
"""

from collections.abc import Mapping
from enum import StrEnum

from registry.db.studies.versions import SplitRow

_KEY_LENGTH = 16


class MissingFiles(StrEnum):
    """Which of a split's stored files were unreadable: only its data, or also its example hashes."""

    DATA = "data"  # only the digests were compared, even where a rule would also read the values
    BOTH = "both"  # the digests were missing too, so only the split's hash was compared


MissingFilesByKey = Mapping[str, MissingFiles]  # keyed by `get_split_key`


def get_split_key(split: SplitRow) -> str:
    """Return the short string that identifies `split` in the record of which splits had unreadable files.

    It is a prefix of the SHA-256 of the file that holds the split's example hashes.
    """
    return split.digests_sha256[:_KEY_LENGTH]


def format_missing_files(missing_files: MissingFilesByKey) -> str:
    """Serialize the record of which splits had unreadable files, as space-separated "key:value" entries.

    Each key identifies a split, and its value says which files were unreadable. Entries are sorted by key.
    """
    return " ".join(f"{key}:{missing}" for key, missing in sorted(missing_files.items()))


def parse_missing_files(text: str) -> MissingFilesByKey:
    """Parse space-separated "key:value" entries into a record of which splits had unreadable files.

    Each key identifies a split, and its value says which files were unreadable.
    """
    return {
        key: MissingFiles(missing) for key, _, missing in (entry.partition(":") for entry in text.split())
    }
