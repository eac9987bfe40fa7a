"""The source code of a stage or of a data loader."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from registry.formats.hashing import hash_bytes
from registry.formats.keys import hash_source_files

BUILT_IN_PACKAGES = ("runners", "analyses")  # the built-in studies, which change with Sealbook's release
EXCERPT_HEADER = b"# An excerpt of a study, with what one of its functions needs.\n"  # hashed: do not edit


@dataclass(frozen=True)
class Source:
    """A copy of the source files that one stage function or data loader needs."""

    # "directory/file.py:name" for a user's files, "package.module:name" for installed code
    function: str
    files: Mapping[str, bytes]  # by path below the import root
    import_root: str  # on the host that captured the source
    from_other_release: bool = False  # built-in code that must run from these bytes, and not as installed
    private_paths: frozenset[str] = frozenset()  # those of `files` that must not be stored

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file, by path, in sorted order."""
        return {path: hash_bytes(content) for path, content in sorted(self.files.items())}

    @cached_property
    def sha256(self) -> str:
        """The combined hash of all the files. It is part of the key that identifies each job."""
        return hash_source_files(self.hashes)

    def drop_private_files(self) -> "Source":
        """Return a copy of this object without `private_paths`, the source files that must not be stored.

        A job imports the omitted modules from disk instead, and they are recorded like any other file that
        the job reads.
        """
        files = {path: content for path, content in self.files.items() if path not in self.private_paths}
        return replace(self, files=files, private_paths=frozenset())

    @property
    def uses_installed_package(self) -> bool:
        """Whether a job imports this code from the installed package instead of from the stored copy."""
        return is_installed_function(self.function) and not self.from_other_release


def is_installed_function(function: str) -> bool:
    """Return whether the reference `function` names an installed module, as opposed to a `.py` file."""
    return not function.rpartition(":")[0].endswith(".py")


def is_built_in_function(function: str) -> bool:
    """Return whether the reference `function` names code of one of Sealbook's built-in studies."""
    return is_installed_function(function) and function.partition(".")[0] in BUILT_IN_PACKAGES


def path_to_module_name(path: str) -> str:
    """Return the dotted module name of `path`, a source file relative to its import root."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
