"""Unified diffs of stored files."""

import difflib
from dataclasses import dataclass

from registry.errors import SealbookError
from registry.formats.project_files import normalize_newlines
from registry.handle import Registry
from registry.views.diff.rows import measure_common_prefix

MAX_FILE_BYTES = 1_000_000
# The time of difflib can be quadratic in the number of lines between the first and the last change.
MAX_CHANGED_SPAN_LINES = 5000
_CONTEXT_LINES = 3


@dataclass(frozen=True)
class Patch:
    """The unified diff of one file between two compared jobs or study versions."""

    path: str
    before: str  # `before` and `after` are the labels of the two sides
    after: str
    lines: list[str]  # hunks, each starting at a line "@@ ... @@", without line ends
    note: str | None = None  # why there are no lines


class _NoPatchError(Exception):
    """Two files cannot be compared line by line. The message is the reason to display."""


def build_patch(registry: Registry, path: str, labels: tuple[str, str], hashes: tuple[str, str]) -> Patch:
    """Return the unified diff between two stored versions of the file `path`.

    If they cannot be compared, the patch has no lines and its `note` gives the reason.

    Args:
        labels: The display names of the jobs or study versions that have the old and the new file.
        hashes: The SHA-256 hashes of the old and the new file.
    """
    try:
        return Patch(path, *labels, compute_hunks(*(_read_text(registry, digest) for digest in hashes)))
    except _NoPatchError as error:
        return Patch(path, *labels, [], str(error))


def compute_hunks(before: str, after: str) -> list[str]:
    """Return the lines of the unified diff from the text `before` to `after`, without the file header.

    Raises:
        _NoPatchError: The texts are equal, or their changes span more than `MAX_CHANGED_SPAN_LINES` lines.
    """
    if before == after:
        raise _NoPatchError("Only the line endings differ: CRLF and LF.")
    old, new = _split_lines(before), _split_lines(after)
    if (
        max(len(old), len(new))
        - measure_common_prefix(old, new)
        - measure_common_prefix(old[::-1], new[::-1])
        > MAX_CHANGED_SPAN_LINES
    ):
        raise _NoPatchError(
            f"The changes span over {MAX_CHANGED_SPAN_LINES:,} lines, which is too many to compare."
        )
    lines = []
    for line in list(difflib.unified_diff(old, new, n=_CONTEXT_LINES))[2:]:
        lines += [line[:-1]] if line.endswith("\n") else [line, r"\ No newline at end of file"]
    return lines


def _read_text(registry: Registry, digest: str) -> str:
    try:
        if (size := registry.store.get_size(digest)) > MAX_FILE_BYTES:
            raise _NoPatchError(f"At {size:,} bytes, it is too large to compare line by line.")
        content = registry.store.get(digest)
    except SealbookError as error:  # the rest of the comparison does not need the store
        cause = str(error).partition("\n")[0].replace(digest, digest[:12])
        raise _NoPatchError(f"It cannot be compared: {cause}") from None
    try:
        if b"\0" not in content:
            return normalize_newlines(content).decode()
    except UnicodeDecodeError:
        pass
    raise _NoPatchError("It is not UTF-8 text, so only its hash is compared.")


def _split_lines(text: str) -> list[str]:
    """Split `text` after each newline.

    `str.splitlines` also splits at form feeds, which would shift the line numbers.
    """
    *complete_lines, last_line = text.split("\n")
    return [f"{line}\n" for line in complete_lines] + [last_line] * bool(last_line)
