"""Carries over the record of which files an earlier attempt read, when a new attempt resumes its work.

These "inherited reads" are saved in the snapshot that the new attempt resumes from. They are kept in the new
attempt's directory until they are merged with the reads of that attempt.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from registry.formats.project_files import UNKNOWN_HASH
from registry.model.project import FileTrace, OpenedFile, ReadKind
from registry.project.boundary import is_source_or_config

_INHERITED_READS_FILE = "carried"


@dataclass(frozen=True)
class InheritedRead:
    """A read of a project file by an earlier attempt, whose saved state the current attempt resumes from.

    The field names are keys of the JSON in that saved state.
    """

    opened: OpenedFile
    written_back: str | None  # the file's hash after the job rewrote it, if it did

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "InheritedRead":
        """Build an instance from `fields`, its decoded JSON."""
        opened = OpenedFile(**fields["opened"])
        return cls(replace(opened, how=ReadKind(opened.how)), fields["written_back"])

    @property
    def is_probable_log_or_cache(self) -> bool:
        """Whether the file is probably a log or cache of the job, so that changes to it can be ignored.

        This is the case if the job wrote to the file after reading it, and it is neither source nor a config.
        """
        return self.opened.rewritten and not is_source_or_config(self.opened.name)

    def is_file_unchanged(self, digest: str) -> bool:
        """Return whether a file that an earlier attempt read counts as unchanged, given its current hash.

        It does if `digest`, the current hash, equals the hash of what the job read or of what it later wrote
        to the file. A file that is probably the job's own log or cache always counts as unchanged.
        """
        return self.is_probable_log_or_cache or digest in (self.opened.sha256, self.written_back)


def append_inherited_reads(directory: Path, reads: list[InheritedRead]) -> None:
    """Save `reads`, the file reads of an earlier attempt, in the `directory` of the attempt that resumes it.

    `merge_inherited_reads` later adds them to the resuming attempt's own reads.
    """
    with (directory / _INHERITED_READS_FILE).open("ab", buffering=0) as file:
        file.write(json.dumps(list(map(asdict, reads))).encode() + b"\n")


def list_reads_for_snapshot(directory: Path, trace: FileTrace) -> list[InheritedRead]:
    """Return the records of the files that an attempt has read, to be saved with the attempt's state.

    A later attempt that resumes from that state adds these records to its own. Source and config files that
    the job itself generated during the attempt are omitted.

    Args:
        directory: The attempt's directory, which holds the records of any earlier attempts that it resumed
            from.
        trace: The project files that the attempt has read and written so far.
    """
    rewritten_digests = {read.opened.name: read.written_back for read in _load_inherited_reads(directory)}
    return [
        InheritedRead(read, trace.writes.get(read.name, rewritten_digests.get(read.name)))
        for read in trace.reads
        if read.name in rewritten_digests
        or not (read.rewritten and is_source_or_config(read.name))
        or read.modified < trace.start_time
    ]


def merge_inherited_reads(directory: Path, reads: list[OpenedFile]) -> list[OpenedFile]:
    """Return an attempt's file `reads`, merged with those of the earlier attempts that it resumed from.

    If the attempts read different contents of one file, its hash becomes `UNKNOWN_HASH`, so that the file
    counts as changed.

    Args:
        directory: The attempt's directory, where `append_inherited_reads` saved the earlier reads.
    """
    reads_by_name = {read.name: read for read in reads}
    for inherited in _load_inherited_reads(directory):
        current = reads_by_name.get(inherited.opened.name, inherited.opened)
        merged = replace(inherited.opened, rewritten=inherited.opened.rewritten or current.rewritten)
        reads_by_name[current.name] = (
            merged if inherited.is_file_unchanged(current.sha256) else replace(merged, sha256=UNKNOWN_HASH)
        )
    return list(reads_by_name.values())


def _load_inherited_reads(directory: Path) -> Iterator[InheritedRead]:
    # A process that was killed may have left half a line.
    with suppress(FileNotFoundError, ValueError), (directory / _INHERITED_READS_FILE).open("rb") as file:
        for line in file:
            yield from map(InheritedRead.from_dict, json.loads(line))
