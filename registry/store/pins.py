"""Pins, which protect a newly stored file from garbage collection until a database row references it.

A writer pins the file, cancels any deletion lock on it, and only then checks for an existing copy. The
writer's row is committed before the pin is removed. The garbage collector takes a deletion lock, reads the
pins and then the rows, and only then deletes the file. Each of them records its intent before it checks for
the other's, so whichever acts second sees the first.
"""

import re
import time
from collections import Counter

from registry.store import deletion_locks, holders, marker_files
from registry.store.volume import Volume

WILDCARD_KEY = "all"
# On a remote store a pin costs requests, so an attempt that stores more files than this pins them all.
MAX_REMOTE_PINS = 100
_KEY_DIGITS = 16  # hexadecimal digits of a digest; a collision only delays a file's deletion
_PIN_PATTERN = re.compile(rf"\d+-(?:[0-9a-f]{{{_KEY_DIGITS}}}|{WILDCARD_KEY})")


class Pins:
    """Creates, lists and removes the pins that protect a store's new files from garbage collection.

    Each pin is an empty file, `pins/HOLDER/TIME-KEY`. HOLDER identifies the attempt or process that owns the
    pin, and KEY is a prefix of the pinned file's hash. No name is used twice, so removing a pin cannot race
    with creating one.
    """

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._pin_counts: Counter[str] = Counter()  # by holder
        self._wildcard_holders: set[str] = set()
        self._process_pins: list[str] = []

    def pin_file(self, digest: str) -> None:
        """Protect the stored file whose hash is `digest` from garbage collection.

        This also stops a collection that is already in progress from deleting the file. One pin is created
        for each attempt that this process is running or, if there is none, one for the process itself. Call
        this before checking whether the store already has the file, and before giving a new file its final
        name.
        """
        for holder in holders.list_current_holders():
            if holder in self._wildcard_holders:
                continue
            self._pin_counts[holder] += 1
            is_attempt = holders.parse_attempt_id(holder) is not None
            use_wildcard = (
                is_attempt and not self._volume.directory and self._pin_counts[holder] > MAX_REMOTE_PINS
            )
            pin = f"{time.time_ns()}-{WILDCARD_KEY if use_wildcard else get_pin_key(digest)}"
            marker_files.create_marker(self._volume, f"pins/{holder}/{pin}")
            if not is_attempt:
                self._process_pins.append(pin)
            deletion_locks.cancel_deletion(self._volume, None if use_wildcard else digest)
            if use_wildcard:
                self._wildcard_holders.add(holder)

    def release_process_pins(self) -> None:
        """Remove the pins that were created through this object and that this process owns.

        Pins that an attempt owns are kept. Call this only after the database rows that reference the pinned
        files have been committed or abandoned.
        """
        pins, self._process_pins = self._process_pins, []
        if pins:
            self.remove_pins(holders.get_process_holder(), pins)

    def list_holders(self) -> list[str]:
        """Return the sorted IDs of the attempts and processes that have a directory of pins in the store."""
        return sorted(filter(holders.HOLDER_PATTERN.fullmatch, self._volume.list_names("pins")))

    def list_pins(self, holder: str) -> list[str]:
        """Return the names of the pins of `holder`, the ID of an attempt or process, oldest first."""
        return sorted(filter(_PIN_PATTERN.fullmatch, self._volume.list_names(f"pins/{holder}")))

    def get_creation_time(self, holder: str, pin: str) -> float | None:
        """Return the Unix time, by the store's clock, at which the pin named `pin` was created.

        `holder` is the ID of the attempt or process that owns the pin. Return None if the pin no longer
        exists.
        """
        return self._volume.get_modification_time(f"pins/{holder}/{pin}")

    def remove_pins(self, holder: str, pins: list[str]) -> None:
        """Remove the named `pins` that the attempt or process with the ID `holder` owns.

        If `holder` is an attempt, its whole directory of pins is removed too.
        """
        marker_files.remove_markers(self._volume, f"pins/{holder}", pins)
        if pins and holders.parse_attempt_id(holder):  # the attempt has ended, so it creates no more pins
            self._volume.remove_file_and_directory(f"pins/{holder}/{pins[0]}")


def get_pin_key(digest: str) -> str:
    """Return the prefix of the file hash `digest` that is used in the names of that file's pins."""
    return digest[:_KEY_DIGITS]


def parse_pin_key(pin: str) -> str:
    """Return the part of the pin name `pin` that says which stored file the pin protects.

    It is a prefix of that file's hash, or `WILDCARD_KEY` if the pin protects every file.
    """
    return pin.partition("-")[2]
