"""Measuring the differences between two runs' numbers, JSON values, metric points and array files."""

import json
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from registry.formats.array_file import parse_dtype
from registry.model.metrics import ValueKind, decode_metric_value

ABSENT = object()  # the placeholder for a value that only the other run has
_BLOCK_SIZE = 1 << 18  # array elements compared at a time


@dataclass
class ValueDiff:
    """Statistics of the differences between the recorded values of one output and those of a rerun."""

    value_count: int = 0
    differing_count: int = 0
    unmatched_count: int = 0  # differing values that only one run has
    max_difference: float | None = None  # among finite numbers
    recorded: object = None  # with `actual`, the pair with the largest difference, or else the first
    actual: object = None

    def compare_values(self, recorded: object, actual: object) -> None:
        """Compare a `recorded` value with the rerun's `actual` one, and update the statistics.

        Two NaNs count as equal. Pass the sentinel `ABSENT` for a value that one of the runs lacks.
        """
        self.value_count += 1
        if recorded == actual or (recorded != recorded and actual != actual):
            return
        self.differing_count += 1
        self.unmatched_count += recorded is ABSENT or actual is ABSENT
        if self.differing_count == 1:
            self.recorded, self.actual = (None if value is ABSENT else value for value in (recorded, actual))
        if isinstance(recorded, int | float) and isinstance(actual, int | float):
            self._update_max_difference(recorded, actual)

    def compare_json_values(self, recorded: object, actual: object) -> None:
        """Compare two parsed JSON values recursively, leaf by leaf, and update the statistics."""
        if isinstance(recorded, dict) and isinstance(actual, dict):
            for key in recorded | actual:
                self.compare_json_values(recorded.get(key, ABSENT), actual.get(key, ABSENT))
        elif isinstance(recorded, list) and isinstance(actual, list):
            for pair in zip_longest(recorded, actual, fillvalue=ABSENT):
                self.compare_json_values(*pair)
        else:
            self.compare_values(recorded, actual)

    def compare_arrays(self, recorded: NDArray[Any], actual: NDArray[Any]) -> None:
        """Compare two arrays of the same dtype and shape element by element, and update the statistics.

        Elements are compared by their bits, since any differing bit changes the hash of the arrays' file.
        """
        bits = f"u{recorded.itemsize}"
        differs = recorded.view(bits) != actual.view(bits)
        self.value_count += recorded.size
        self.differing_count += int(differs.sum())
        before, after = (array[differs].astype(np.float64) for array in (recorded, actual))
        with np.errstate(invalid="ignore", over="ignore"):
            distances = np.nan_to_num(np.abs(before - after), nan=-1.0, posinf=-1.0)
        if distances.size:
            self._update_max_difference(float(before[distances.argmax()]), float(after[distances.argmax()]))

    def _update_max_difference(self, recorded: float, actual: float) -> None:
        if math.isfinite(distance := abs(recorded - actual)) and (
            self.max_difference is None or distance > self.max_difference
        ):
            self.max_difference, self.recorded, self.actual = distance, recorded, actual


def diff_metric_points(
    recorded: Iterable[tuple[Any, ...]], actual: Iterable[tuple[Any, ...]]
) -> dict[str, ValueDiff]:
    """Compare two streams of `(name, step, value, kind)` points, and return the differences by metric name.

    Points are paired by name and step, and only unpaired points are kept in memory.
    """
    diffs: dict[str, ValueDiff] = defaultdict(ValueDiff)
    unpaired: tuple[dict[Any, deque[object]], ...] = ({}, {})
    for pair in zip_longest(recorded, actual):
        for side, point in enumerate(pair):
            if point is None:
                continue
            name, step, value, kind = point
            value = decode_metric_value(value, ValueKind(kind)) if value is None else value
            if not (partners := unpaired[1 - side].get((name, step))):
                unpaired[side].setdefault((name, step), deque()).append(value)
                continue
            partner = partners.popleft()
            diffs[name].compare_values(*((partner, value) if side else (value, partner)))
            if not partners:
                del unpaired[1 - side][name, step]
    for side, remaining in enumerate(unpaired):
        for (name, _), values in remaining.items():
            for value in values:
                diffs[name].compare_values(*((ABSENT, value) if side else (value, ABSENT)))
    return diffs


def diff_array_files(recorded: Path, actual: Path, diffs: dict[str, ValueDiff]) -> None:
    """Compare the arrays in two safetensors files, reading them in blocks, and update `diffs`.

    Args:
        recorded: The file from a job's original run.
        actual: The file from the job's rerun.
        diffs: The statistics of the differences, by array name. Missing entries are created.
    """
    with recorded.open("rb") as first, actual.open("rb") as second:
        before, after = _SafetensorsReader(first), _SafetensorsReader(second)
        for name in before.header | after.header:
            diff = diffs.setdefault(name.removeprefix("text:"), ValueDiff())
            if name.startswith("text:") and name in before.header and name in after.header:
                diff.compare_json_values(before.read_json_tensor(name), after.read_json_tensor(name))
            elif before.describe_layout(name) != after.describe_layout(name):
                diff.compare_values(before.describe_layout(name), after.describe_layout(name))
            else:
                for blocks in zip(before.iter_blocks(name), after.iter_blocks(name), strict=True):
                    diff.compare_arrays(*blocks)


class _SafetensorsReader:
    def __init__(self, file: BinaryIO) -> None:
        self.header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        self.header.pop("__metadata__", None)
        self._file, self._start = file, file.tell()

    def describe_layout(self, name: str) -> object:
        return f"{entry['dtype']} {entry['shape']}" if (entry := self.header.get(name)) else ABSENT

    def read_json_tensor(self, name: str) -> object:
        return json.loads(b"".join(block.tobytes() for block in self.iter_blocks(name)))

    def iter_blocks(self, name: str) -> Iterator[NDArray[Any]]:
        dtype, (start, end) = parse_dtype(self.header[name]["dtype"]), self.header[name]["data_offsets"]
        self._file.seek(self._start + start)
        for offset in range(start, end, size := _BLOCK_SIZE * dtype.itemsize):
            yield np.frombuffer(self._file.read(min(size, end - offset)), dtype)
