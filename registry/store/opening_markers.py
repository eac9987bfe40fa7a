"""Marker files that duplicate a registry's openings and looks in the file store, outside the database.

Each file is named by the hash of its ledger event. The files are never removed, so the record survives if the
database is rolled back.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from registry.formats.hashing import hash_json, to_canonical_json
from registry.store.store import DIGEST_PATTERN
from registry.store.volume import Volume

OPENINGS_DIRECTORY = "openings"
_FORMAT_VERSION = 1


class OpeningMarkers:
    """Reads and writes marker files, which are copies of the records of a registry's openings and looks.

    The copies are kept outside the database, under `openings/REGISTRY_ID/` in the file store `volume`. There
    is one file for each ledger event that records an opening or a look.
    """

    def __init__(self, volume: Volume, registry_id: str) -> None:
        self._volume, self._directory = volume, f"{OPENINGS_DIRECTORY}/{registry_id}"

    def list_event_hashes(self) -> set[str]:
        """Return the hashes of the ledger events (openings and looks) that have a marker file."""
        return set(filter(DIGEST_PATTERN.fullmatch, self._volume.list_names(self._directory)))

    def read(self, event_hash: str) -> list[dict[str, Any]] | None:
        """Return the database rows that are saved in the marker file of the ledger event `event_hash`.

        Return None if the file is missing or damaged.
        """
        with suppress(ValueError, TypeError):
            content = self._volume.read(self._get_path(event_hash)) or b""
            rows: list[dict[str, Any]] = dict(json.loads(content)).get("rows", [])
            if rows and content == _encode_marker(event_hash, rows):
                return rows
        return None

    def write(self, event_hash: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Save the database `rows` of the ledger event `event_hash` in a marker file, with a checksum."""
        self._volume.write(self._get_path(event_hash), [_encode_marker(event_hash, rows)])

    def copy_markers_from_other_registries(self) -> None:
        """Copy the marker files of every other registry that uses this store to this registry's directory.

        This registry may be the replacement of a lost one, whose openings and looks must not be forgotten.
        """
        for registry_id in self._volume.list_names(OPENINGS_DIRECTORY):
            other = OpeningMarkers(self._volume, registry_id)
            for event_hash in other.list_event_hashes() - self.list_event_hashes():
                self._volume.write(
                    self._get_path(event_hash), [self._volume.read(other._get_path(event_hash)) or b""]
                )

    def check_writable(self) -> None:
        """Check that the store's directory of records of openings is writable, by writing an empty file.

        Raises:
            StoreError: The file cannot be written.
        """
        self._volume.write(self._get_path("writable"), [])

    def get_marker_url(self, event_hash: str) -> str:
        """Return the URL of the marker file that records the ledger event `event_hash`."""
        return f"{self._volume.url}/{self._get_path(event_hash)}"

    def _get_path(self, name: str) -> str:
        return f"{self._directory}/{name}"


def _encode_marker(event_hash: str, rows: Sequence[Mapping[str, Any]]) -> bytes:
    return to_canonical_json(
        {"format": _FORMAT_VERSION, "rows": rows, "check": hash_json([event_hash, rows])}
    ).encode()
