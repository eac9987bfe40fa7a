"""A study's data: `Data` and `Files`, which a loader returns, and the `Split` records made from them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from registry.errors import InputError

if TYPE_CHECKING:
    from registry.formats.arrays import Arrays
    from registry.formats.hashed_file import HashedFile


@dataclass(frozen=True)
class Data:
    """A study's data splits with metadata, which a data loader may return instead of a dict of splits.

    Attributes:
        splits: The splits by name. Each is a dict of arrays, a pandas, Polars or Arrow table, or a Hugging
            Face `Dataset`.
        facts: JSON values that describe the data. They are recorded with the version of the study.
        seen_before: A description of how the held-out data was used before this study, or "" to declare no
            such use. It is used as the protocol's `seen_before` setting if that setting is empty.
    """

    splits: Mapping[str, Any]
    facts: Mapping[str, Any] = field(default_factory=dict)
    seen_before: str = ""


class Files:
    """A column of a split whose examples are files. A stage receives their absolute paths, as strings.

    A file is identified by its content alone. It is hashed in place, and neither its content nor its name is
    stored.

    Attributes:
        paths: The absolute paths, as a tuple.

    Args:
        paths: The path of each example's file, in order. A relative path is resolved against the working
            directory.

    Raises:
        InputError: `paths` is a single string, a set or not iterable, or has an item that is not a valid
            path.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        # A set has another order in each process, so the data would seem to change with every run.
        if isinstance(paths, str | bytes | set | frozenset) or not isinstance(paths, Iterable):
            raise InputError(
                'Files takes a list of paths, such as Files(sorted(Path("images").glob("*.png"))), '
                f"and not a {type(paths).__name__}."
            )
        working_directory = os.getcwd()  # noqa: PTH109
        self.paths = tuple(
            _to_absolute_path(working_directory, position, path) for position, path in enumerate(paths)
        )

    def __len__(self) -> int:
        return len(self.paths)


def _to_absolute_path(working_directory: str, position: int, raw_path: object) -> str:
    if not isinstance(raw_path, str | os.PathLike):
        raise InputError(
            f"Files takes paths, but position {position} has the type {type(raw_path).__name__}."
        )
    path = os.fsdecode(raw_path)
    if "\0" in path:
        raise InputError(f"Files takes paths, but position {position} has text with a null character.")
    if not path.startswith("/"):
        path = f"{working_directory.rstrip('/')}/{path}"
    # After a symlink, ".." leads to the parent of the target, so that part cannot be normalized as text.
    before, separator, after = path.rpartition("/../")
    return os.path.normpath(
        f"{os.path.realpath(before + separator).rstrip('/')}/{after}" if separator else path
    )


@dataclass(frozen=True)
class Split:
    """One split of a study's data.

    Attributes:
        n: The number of examples.
        sha256: The hash of the split's content.
        identity: The names of the columns that identify an example.
    """

    name: str
    held_out: bool
    n: int
    sha256: str
    identity: tuple[str, ...]
    # The loader's arrays, and the file that encodes them. A split loaded from the registry has neither.
    columns: "Arrays" = field(default_factory=dict, repr=False, compare=False)
    content: "HashedFile | None" = field(default=None, repr=False, compare=False)
    # The paths in each `Files` column. Only a host that has called the loader knows them.
    files: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, compare=False)
