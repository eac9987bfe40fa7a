"""Export of one output of a job: a file, a directory, saved arrays or a checkpoint."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection

from registry import limits
from registry.db import schema
from registry.db.outputs.rows import OutputRow, list_output_rows
from registry.errors import InputError, suggest_name
from registry.handle import Registry
from registry.store.file_listing import FileListing, ListingEntry
from registry.store.staging import reserve_staging_path

# For each kind of output, its table and the column that holds its name.
_KINDS = {
    "file": (schema.saved_file, "name"),
    "arrays": (schema.saved, "name"),
    "checkpoint": (schema.checkpoint, "endpoint"),
}


@dataclass(frozen=True)
class OutputSelector:
    """The fields that identify one stored output of a job.

    `kind`, `arm` and `seed` are optional filters, for when the job has several outputs called `name`.

    Attributes:
        kind: "file", "arrays" or "checkpoint".
        arm: The experimental condition that the output was recorded for.
        seed: The random seed that the output was recorded for.
    """

    job_id: int
    name: str
    kind: str | None = None
    arm: str | None = None
    seed: int | None = None


@dataclass(frozen=True)
class _OutputKey:
    kind: str
    name: str
    arm: str | None
    seed: int | None

    def format_options(self) -> str:
        values = {"kind": self.kind, "arm": self.arm, "seed": self.seed}
        return " ".join(f"--{option} {value}" for option, value in values.items() if value is not None)


def export_job_output(registry: Registry, selector: OutputSelector, path: Path) -> FileListing:
    """Copy the output that `selector` identifies to `path`, and return the listing of its files.

    `path` appears only after all of its content has been verified, and an existing file is never replaced.

    Raises:
        InputError: `selector` matches no output or several, or `path` exists or cannot be written.
    """
    with registry.db.read() as connection:
        output, rows = _find_output(connection, selector)
    if output.kind == "file":
        listing = FileListing.from_rows(rows)
    else:
        digest = rows[0]["sha256"]
        listing = FileListing(
            [ListingEntry("arrays.safetensors", registry.store.get_size(digest), digest)], is_directory=False
        )
    try:
        _require_path_absent(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with reserve_staging_path(path.parent) as staging_path:
            listing.extract_to(registry.store, staging_path, use_cache=False)
            _require_path_absent(path)
            staging_path.rename(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None
    return listing


def _find_output(connection: Connection, selector: OutputSelector) -> tuple[_OutputKey, list[OutputRow]]:
    rows_by_output = defaultdict(list)
    for kind, (table, column) in _KINDS.items() if limits.to_int64_or_none(selector.job_id) else ():
        for row in list_output_rows(connection, table, selector.job_id):
            rows_by_output[_OutputKey(kind, row[column], row.get("arm"), row.get("seed"))].append(row)
    if not rows_by_output:
        raise InputError(
            f"Job {selector.job_id} has stored no file, arrays or checkpoint, or has not finished.\n"
            "The views `files`, `artifacts` and `checkpoints` list what there is."
        )
    if not (candidates := [output for output in rows_by_output if output.name == selector.name]):
        suggestion = suggest_name(selector.name, {output.name for output in rows_by_output})
        raise InputError(f'Job {selector.job_id} stored nothing named "{selector.name}". {suggestion}')
    filter_names = [key for key in ("kind", "arm", "seed") if getattr(selector, key) is not None]
    matches = [
        output
        for output in candidates
        if all(getattr(output, key) == getattr(selector, key) for key in filter_names)
    ]
    # Prefer an exact match: omitting an option is the only way to select an output with no arm or seed.
    matches = [
        output
        for output in matches
        if filter_names and output == _OutputKey(output.kind, output.name, selector.arm, selector.seed)
    ] or matches
    if len(matches) != 1:
        choices = "".join(f"\n  {output.format_options()}" for output in candidates[:20])
        raise InputError(f'Say which "{selector.name}" of job {selector.job_id} you mean:{choices}')
    return matches[0], rows_by_output[matches[0]]


def _require_path_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists already, and is kept. Choose another name, or remove it first.")
