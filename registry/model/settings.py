"""The settings of a study that persist between calls of `sealbook run`.

They are not part of a study version's hash.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from registry.disks import path_exists
from registry.errors import InputError
from registry.formats.hashing import to_canonical_json


@dataclass(frozen=True)
class StudySettings:
    """The locations of a study's definition file and data, and the options of its last `sealbook run`.

    Do not rename the fields: they are keys of the JSON that is stored in the table `registration`.
    """

    origin: str  # a built-in name, or the path of the protocol file
    overrides: dict[str, str] = field(default_factory=dict)
    data_path: str | None = None
    budget: str | None = None
    folders: dict[str, str] = field(default_factory=dict)  # the directory of each stage's source
    tables: list[dict[str, str]] = field(default_factory=list)
    report: str | None = None
    data_read: str | None = None  # the loader's `path`, relative to the protocol
    project: str | None = None  # the directory that held the registry's `.sealbook`

    def relocate_paths(self, project: Path | None) -> "StudySettings":
        """Return a copy of the settings whose paths point into a project that was moved or copied.

        The paths are those of the study's definition file and data. A path is unchanged if it is outside the
        original project directory, or does not exist in the new one.

        Args:
            project: The new project directory. With None, no path changes.
        """

        def relocate_path(path: str) -> str:
            if not (project and self.project and Path(path).is_relative_to(self.project)):
                return path
            new_path = project / Path(path).relative_to(self.project)
            # An inaccessible file may exist, and must not be replaced by the original project's file.
            with suppress(InputError):
                if not path_exists(new_path):
                    return path
            return str(new_path)

        return replace(
            self,
            origin=relocate_path(self.origin),
            data_path=self.data_path and relocate_path(self.data_path),
        )

    def to_json(self) -> str:
        """Return the settings as canonical JSON."""
        return to_canonical_json(asdict(self))

    @classmethod
    def from_json(cls, stored: str) -> "StudySettings":
        """Parse `stored`, the JSON from `to_json`."""
        return cls(**json.loads(stored))
