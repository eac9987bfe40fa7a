"""Hashes the files in a data split's `Files` columns (one file per example), and serializes their paths.

The paths are passed to the processes that run jobs, but are neither hashed nor stored. Moving the files
therefore does not change the split's hash.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from registry.model.data import Split
from registry.model.project import TraceSettings
from registry.project.hash_cache import FileHashCache
from registry.project.startup import sealbook_journal as journal

_HASH_BYTES = 32


def hash_example_files(paths: Sequence[str]) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Hash the content of each file in `paths`.

    Returns:
        An array with one row for each file, holding the 32 bytes of its SHA-256, and a boolean array that is
        False for the files that could not be read. The rows of those files are zeros.
    """
    with journal.pause_journal(), FileHashCache() as hashes:
        digests = [hashes.get_hash(path) for path in paths]
    digest_bytes = bytes.fromhex("".join(digest or "00" * _HASH_BYTES for digest in digests))
    rows = np.frombuffer(digest_bytes, np.uint8).reshape(len(paths), _HASH_BYTES)
    return rows, np.array([digest is not None for digest in digests], dtype=bool)


def serialize_example_file_paths(splits: Iterable[Split]) -> str:
    """Serialize the paths of the files that are examples in the data splits `splits`, such as images.

    The result is compressed and base64-encoded JSON, which `SplitFiles` parses. It is compressed because it
    is sent with every job and the paths share long prefixes. It is "" if no split has a column of files.
    """
    paths_by_split = {
        split.name: {"held_out": split.held_out, "columns": dict(split.files)}
        for split in splits
        if split.files
    }
    return (
        base64.b64encode(zlib.compress(json.dumps(paths_by_split).encode(), 1)).decode()
        if paths_by_split
        else ""
    )


def add_sealed_data_files(tracking: TraceSettings) -> TraceSettings:
    """Add the held-out files that a stage may not read to the settings for tracing its file accesses.

    These are the files, such as images, that are examples only in held-out splits that the stage may not
    read. If a job reads one anyway, that is then recorded as a read of the study's data.

    Args:
        tracking: The tracing settings, which are not modified.

    Returns:
        The settings with those files added to `project.data_files`.
    """
    files = journal.SplitFiles(tracking.project.split_files)
    if not (sealed_splits := files.held_out.difference(tracking.readable)):
        return tracking
    sealed_paths = set().union(*(files.paths[name] for name in sealed_splits))
    sealed_paths.difference_update(
        *(paths for name, paths in files.paths.items() if name not in sealed_splits)
    )
    project = replace(tracking.project, data_files=sealed_paths.union(tracking.project.data_files))
    return replace(tracking, project=project)
