"""The project that a study belongs to, and the trace of an attempt's accesses to its files."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum


@dataclass(frozen=True)
class Project:
    """The location of a study's files on the host that runs `sealbook run`. The paths are absolute.

    Do not rename the fields: they are keys in the JSON file from which an attempt is recovered after a crash.
    """

    root: str  # the base of recorded file names: the git work tree, or else the protocol's directory
    folder: str  # the protocol's directory, to which `files` and `ignore` are relative
    data_files: Collection[str] = ()  # the files that the loader read, which may hold held-out examples
    registry_files: tuple[str, ...] = ()  # the database and the store, which may lie inside the project
    has_protocol: bool = True  # False for a built-in study, and on a host that runs one as it is stored
    split_files: str = field(default="", repr=False)  # from `split_files.serialize_example_file_paths`


@dataclass(frozen=True)
class TraceSettings:
    """The settings for recording which project files a job's process reads and writes.

    Attributes:
        sealed: Whether the job depends on held-out data.
    """

    project: Project
    files: tuple[str, ...] = ()  # `files` and `ignore` are the stage's glob patterns
    ignore: tuple[str, ...] = ()
    sealed: bool = False
    exposing: tuple[str, ...] = ()  # the hashed name of each file that was written from held-out data
    git_commit: str | None = None
    git_dirty: int | None = None
    readable: tuple[str, ...] = ()  # the splits that the stage may read


class ReadKind(StrEnum):
    """How a job came to depend on a file."""

    READ = "read"
    DECLARED = "declared"  # the stage's `files` names it
    DATA = "data"  # the job read a file that the loader reads too
    WRITTEN = "written"  # the job read an earlier attempt's output, which never makes it stale
    OUTDATED = "outdated"  # like WRITTEN, but the writer's inputs had changed since
    INHERITED = "inherited"  # read by the earlier attempt whose output the job read
    REMOVED = "removed"  # a config that an earlier attempt at this held-out job read, and that is gone


DIRECT_READ_KINDS = (ReadKind.READ, ReadKind.DECLARED, ReadKind.DATA)
DEPENDENCY_READ_KINDS = (*DIRECT_READ_KINDS, ReadKind.INHERITED)
ATTEMPT_OUTPUT_READ_KINDS = (ReadKind.WRITTEN, ReadKind.OUTDATED)


@dataclass(frozen=True)
class OpenedFile:
    """The name, hash and modification time that a project file had when an attempt read it.

    Do not rename the fields: they are keys in the JSON that is saved so that an interrupted job can resume.
    """

    name: str
    sha256: str
    modified: float
    how: ReadKind
    rewritten: bool  # whether the attempt went on to write it


@dataclass(frozen=True)
class FileTrace:
    """The project files that were read and written by one attempt, or by attempts that shared a process.

    `start_time` and `end_time` come from the clock of the host on which the process ran.
    """

    tracking: TraceSettings
    start_time: float
    end_time: float
    reads: list[OpenedFile] = field(default_factory=list)
    writes: dict[str, str | None] = field(default_factory=dict)  # None where the hash is not known
