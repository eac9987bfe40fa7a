"""Comparing the outputs of a rerun with those that the job originally committed."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry import progress
from registry.db.attempts.reruns import FinishedAttempt, stream_metric_points
from registry.db.outputs.rows import OutputRow, list_output_rows
from registry.display import format_labels
from registry.errors import CheckError, SealbookError
from registry.handle import Registry
from registry.job import kinds
from registry.job.kinds import OutputKind
from registry.maintenance.rerun.rerun_process import RerunResult
from registry.maintenance.rerun.value_diff import ABSENT, ValueDiff, diff_array_files, diff_metric_points
from registry.model.states import Status
from registry.store.store import get_digest_path

# `_KEY_COLUMNS` identify a row among a job's rows. `_NAME_COLUMNS` also form its display name.
_NAME_COLUMNS = ("name", "endpoint", "split", "scope", "path")
_KEY_COLUMNS = (
    *_NAME_COLUMNS,
    "labels",
    "stands_for",
    "arm",
    "seed",
    "mask",
    "label",
    "pass_index",
    "params",
)
_IGNORED_COLUMNS = ("event", "seq", "id", "job_id", "hardware", "position")
_TIMING_METRIC = re.compile(r"(?<![a-z])(seconds|per_second|runtime|elapsed)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class OutputDifference:
    """One output whose values differ between the original run and the rerun."""

    kind: str  # such as "metric" or "checkpoint"
    name: str
    diff: ValueDiff
    is_timing: bool = False  # timings are expected to differ


def compare_outputs(
    registry: Registry, finish: FinishedAttempt, rerun: RerunResult
) -> tuple[list[OutputDifference], int]:
    """Compare the outputs that a job originally committed with the outputs of running it again.

    Args:
        finish: The original attempt, which finished the job.
        rerun: The result of running the job again.

    Returns:
        A list of the outputs that differ, and the number of outputs that were compared.
    """
    job_result = rerun.worker_result.jobs[finish.job_id]
    (status := ValueDiff()).compare_values(
        finish.status.value, (Status.DONE if job_result.divergence is None else Status.DIVERGED).value
    )
    differences = [OutputDifference("status", "", status)]
    with registry.db.read() as connection:
        diffs = diff_metric_points(
            stream_metric_points(connection, finish.job_id), rerun.iter_metric_points(finish.job_id)
        )
    differences += [
        OutputDifference("metric", name, diff, bool(_TIMING_METRIC.search(name)))
        for name, diff in diffs.items()
    ]
    for kind in kinds.ALL:
        if kind not in (kinds.METRIC, kinds.READING):
            with registry.db.read() as connection:
                recorded = list_output_rows(connection, kind.table, finish.job_id)
            new_rows: Any = job_result.outputs.get(kind.table.name, [])
            differences += _compare_rows(registry, rerun, kind, recorded, new_rows)
    return [difference for difference in differences if difference.diff.differing_count], len(differences) - 1


def _compare_rows(
    registry: Registry,
    rerun: RerunResult,
    kind: OutputKind,
    recorded: list[OutputRow],
    new_rows: list[OutputRow],
) -> Iterator[OutputDifference]:
    before, after = _index_rows(recorded), _index_rows(new_rows)
    # Keyed by the output's name, and then by its column or array.
    diffs: dict[str, dict[str, ValueDiff]] = defaultdict(lambda: defaultdict(ValueDiff))
    files: dict[tuple[str, str, str], None] = {}  # many rows may share one array file
    for key, row in (after | before).items():
        name = _format_row_name(row)
        if key not in before or key not in after:
            diffs[name][""].compare_values(
                *("recorded" if key in rows else ABSENT for rows in (before, after))
            )
            continue
        for column in kind.table.columns:
            if column.name in (*_KEY_COLUMNS, *_IGNORED_COLUMNS):
                continue
            old, new = before[key][column.name], after[key].get(column.name)
            if column.name in kind.json:
                diffs[name][column.name].compare_json_values(json.loads(old), json.loads(str(new)))
            elif old != new and column.info.get("stored") in ("arrays", "weights"):
                files[name, old, str(new)] = None
            else:
                diffs[name]["bytes" if "stored" in column.info else column.name].compare_values(old, new)
    for name, old, new in files:
        _compare_stored_arrays(registry, rerun, old, new, diffs[name])
    for name, parts in diffs.items():
        differing = {part: diff for part, diff in parts.items() if diff.differing_count} or {"": ValueDiff()}
        for part, diff in differing.items():
            is_timing = kind is kinds.TIMING and part == "seconds"
            yield OutputDifference(kind.noun, ": ".join(filter(None, [name, part])), diff, is_timing)


def _index_rows(rows: Iterable[OutputRow]) -> dict[tuple[object, ...], OutputRow]:
    """Return a dict that maps a unique key to each of a job's output `rows`.

    A key is a tuple of the row's values in the identifying columns `_KEY_COLUMNS`, followed by a counter. The
    counter distinguishes rows that are equal in those columns, such as repeated trials.
    """
    seen: Counter[tuple[object, ...]] = Counter()
    keyed: dict[tuple[object, ...], OutputRow] = {}
    for row in rows:
        seen[key := tuple(map(row.get, _KEY_COLUMNS))] += 1
        keyed[*key, seen[key]] = row
    return keyed


def _format_row_name(row: OutputRow) -> str:
    words = dict.fromkeys(str(row[column]) for column in _NAME_COLUMNS if row.get(column))
    return " ".join([*words, *format_labels(row.get("labels") or "{}")])


def _compare_stored_arrays(
    registry: Registry, rerun: RerunResult, old_sha256: str, new_sha256: str, diffs: dict[str, ValueDiff]
) -> None:
    """Compare an array file of a job's original run with that of its rerun, and update `diffs`.

    If no array element differs, or the original file cannot be read, the two hashes are recorded in `diffs`
    as the difference.

    Args:
        old_sha256: The hash of the original file, which is in the store of `registry`.
        new_sha256: The hash of the new file, which is in the store of `rerun`. It must differ from
            `old_sha256`.
        diffs: The statistics of the differences, by array name.
    """
    copy = rerun.attempt_directory.path / "recorded"
    previous_count = sum(diff.differing_count for diff in diffs.values())
    try:
        with (
            progress.track_task("Comparing arrays", registry.store.get_size(old_sha256)) as task,
            copy.open("wb") as file,
        ):
            file.writelines(task.track_chunks(registry.store.fetch_chunks(old_sha256)))
    except CheckError:
        diffs["bytes (the recorded file cannot be read)"].compare_values(old_sha256, new_sha256)
        return
    except OSError as error:
        raise SealbookError(
            f"cannot copy a stored file to {copy.parent}: {error.strerror}.\n"
            "SEALBOOK_CACHE can name a directory on another disk."
        ) from None
    diff_array_files(copy, Path(rerun.store.url, get_digest_path(new_sha256)), diffs)
    if sum(diff.differing_count for diff in diffs.values()) == previous_count:
        diffs["bytes"].compare_values(old_sha256, new_sha256)
