"""Keeps a study on the built-in protocols and source code of the Sealbook release that registered it.

Built-in protocols and source change between releases. If a study used the newly installed ones, upgrading
Sealbook would rerun its training, and would lower the standing of results that were already opened. So all
versions of the study keep using the stored copies, and only the user's files and data are read again.
"""

from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import Connection

from registry.db.studies.sources import get_source_file_hashes
from registry.db.studies.versions import find_recorded_sealbook_release
from registry.errors import CheckError
from registry.handle import Registry
from registry.model.source import EXCERPT_HEADER, Source, is_built_in_function
from registry.model.version import Release, Version
from registry.protocol.python_studies import StudyDefinition
from registry.release import RELEASE
from registry.source import capture

# Sealbook 0.1.0 recorded neither its release number nor the text of its built-in protocols.
UNRECORDED_RELEASE = Release("0.1.0", {})


class BuiltInResolver:
    """Chooses between the stored and the installed copy of Sealbook's built-in protocols and source.

    A study that an earlier Sealbook release registered keeps the copies that the registry stored then.
    """

    def __init__(self, registry: Registry | None, versions: Sequence[Version]) -> None:
        """Index the stored built-in source code that a study's versions use.

        Args:
            versions: All the versions of the study, oldest first. If it is empty, the installed code is used.
        """
        self._registry = registry
        self._contents: dict[str, bytes] = {}  # by hash, since the stages share most of their files
        # Every version counts, since a stage that was dropped may be added again.
        self._stored_hashes = {
            function: source_sha256
            for version in versions
            for function, source_sha256 in version.source_hashes.items()
            if version.release.number == versions[-1].release.number
            and version.release.requires_stored_source(function)
        }
        self.release = versions[-1].release if self._stored_hashes else Release(RELEASE, {})

    def get_source(self, function: str, protocol_directory: Path, description: str) -> Source:
        """Return the source files of `function`, a "module:function" reference.

        They come from the file store if the study keeps an earlier release's copy of that built-in function,
        and from disk otherwise.

        Args:
            protocol_directory: The directory of the study's protocol file, searched for imported modules.
            description: Names the stage or data loader in error messages.

        Raises:
            CheckError: A stored source file cannot be read.
        """
        if self._registry is None or function not in self._stored_hashes:
            return capture.capture_source(function, protocol_directory, description)
        with self._registry.db.read() as connection:
            hashes = get_source_file_hashes(connection, self._stored_hashes[function])
        for path, digest in hashes.items():
            try:
                if digest not in self._contents:
                    self._contents[digest] = self._registry.store.get(digest)
            except CheckError as error:
                raise CheckError(
                    f"{description} runs from the stored source of Sealbook {self.release.number}, "
                    f"whose {path} cannot be read: {error}\n"
                    "`sealbook repair --from` takes it from an archive or a backup of the store."
                ) from None
        contents = {path: self._contents[digest] for path, digest in hashes.items()}
        return Source(function, contents, "", from_other_release=True)


def find_registered_excerpt(
    registry: Registry | None, captured: Source, registered_hash: str | None, definition: StudyDefinition
) -> bytes | None:
    """Return the previously stored source of a Python study's function, if that is still valid.

    Reusing it keeps the source's hash unchanged, so the function's jobs are not rerun.

    Args:
        captured: The function's source, as just extracted from the study's file.
        registered_hash: The hash of the function's source in the registered version, if any.
        definition: The study, which decides whether the stored source has every statement needed.

    Returns:
        The stored source, or None if it is absent, unreadable, no longer valid, or equal to `captured`.
    """
    if registry is None or registered_hash in (None, captured.sha256):
        return None
    path, _, function = captured.function.rpartition(":")
    with registry.db.read() as connection:
        digest = get_source_file_hashes(connection, str(registered_hash)).get(path)
    try:
        stored = registry.store.get(digest) if digest else b""
    except CheckError:
        return None
    return (
        stored
        if stored.startswith(EXCERPT_HEADER) and definition.is_source_excerpt_current(stored, function)
        else None
    )


def get_version_release(connection: Connection, version_id: int) -> Release:
    """Return the Sealbook release that the study version `version_id` is pinned to.

    If the study uses protocol files or stage code that ship with Sealbook, it keeps those of that release.
    """
    return find_recorded_sealbook_release(connection, version_id) or UNRECORDED_RELEASE


def build_release_notice(previous: Version | None, sources: Sequence[Source], *, changed: bool) -> str | None:
    """Return a notice that another Sealbook release registered a study, or None if none is needed.

    Args:
        previous: The study's latest registered version.
        sources: The source code of the stages and data loader that are about to run.
        changed: Whether the study now differs from `previous`.
    """
    keeps_built_ins = any(code.from_other_release for code in sources)
    if previous is None or previous.release.is_installed or (changed and not keeps_built_ins):
        return None
    prefix = f"{previous.study} was registered by Sealbook {previous.release.number}"
    if changed:
        lines = [f"{prefix}, so its new version keeps that release's built-in protocol and source."]
    else:
        lines = [f"{prefix}, and resumes from its stored protocol and source."]
    if keeps_built_ins:
        if unused_functions := sorted(
            {
                code.function
                for code in sources
                if is_built_in_function(code.function) and code.uses_installed_package
            }
        ):
            lines.append(
                f"It has never used {', '.join(unused_functions)}, which it takes from the installed release."
            )
        lines.append(f"--as NAME would make a separate study on {RELEASE}, which repeats the changed jobs.")
    return " ".join(lines)
