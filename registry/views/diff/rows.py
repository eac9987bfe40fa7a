"""Alignment of the values of compared jobs or study versions into the rows of a comparison table."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from registry.display import escape_control_characters, format_number

Key = str | tuple[str, ...]  # A nested key is a tuple, so that {"a.b": 1} differs from {"a": {"b": 1}}.
Values = Mapping[Key, Any]

_HASH_DIGITS = 12
_MAX_TEXT_LENGTH = 160
_CONTEXT_LENGTH = 30
_ABSENT = object()


class Digest(str):
    """A hash, which is displayed as its first few hexadecimal digits."""

    __slots__ = ()


class Interval(NamedTuple):
    """The two bounds of a confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class DiffRow:
    """A row of a comparison table: the value of one property in each compared job or study version."""

    name: str
    values: tuple[Any, ...]  # exact, and None where a side has none
    differs: bool
    texts: tuple[str | None, ...]  # for display: short, but distinct for distinct values


@dataclass(frozen=True)
class DiffSection:
    """The rows of a comparison table that belong to one topic, such as parameters or packages."""

    title: str
    rows: list[DiffRow]
    differing_count: int  # both counts include the rows beyond the limit
    total_count: int


def build_diff_section(title: str, sides: Sequence[Values | None], limit: int | None) -> DiffSection:
    """Return the section `title` of a table that compares jobs or study versions.

    Args:
        sides: One mapping from property name to value for each compared job or version. Each property becomes
            a row. None means that the job or version has no data for this section, which does not count as a
            difference.
        limit: The maximum number of rows, or None for no limit. To meet the limit, rows whose values are all
            equal are dropped first.
    """
    known_sides = [side for side in sides if side is not None]
    differs = {
        key: len({_get_equality_key(side.get(key, _ABSENT)) for side in known_sides}) > 1
        for key in dict.fromkeys(key for side in known_sides for key in side)
    }
    retained_keys = set(sorted(differs, key=lambda key: not differs[key])[:limit])
    rows = [
        _build_diff_row(key, [(side or {}).get(key, _ABSENT) for side in sides], differs[key])
        for key in differs
        if key in retained_keys
    ]
    return DiffSection(title, rows, sum(differs.values()), len(differs))


def flatten_values(values: Mapping[str, Any], *prefix: str) -> dict[Key, Any]:
    """Flatten the nested dicts in `values` into one dict, keyed by tuples of `prefix` and the nested keys.

    For example, `flatten_values({"a": {"b": 1}}, "p")` returns `{("p", "a", "b"): 1}`.
    """
    flat: dict[Key, Any] = {}
    for key, value in values.items():
        flat |= (
            flatten_values(value, *prefix, key)
            if isinstance(value, dict) and value
            else {(*prefix, key): value}
        )
    return flat


def format_distinct_values(values: Sequence[Any]) -> list[str]:
    """Format `values` in the shortest form in which unequal values have different text."""
    distinct_count = len(set(map(_get_equality_key, values)))
    for texts in _format_with_increasing_precision(values):
        if len({" ".join(escape_control_characters(text).split()) for text in texts}) == distinct_count:
            break
    return texts


def measure_common_prefix(*sequences: Sequence[str]) -> int:
    """Return the length of the longest common prefix of `sequences`."""
    mismatches = (index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(mismatches, min(map(len, sequences)))


def _build_diff_row(key: Key, values: Sequence[Any], differs: bool) -> DiffRow:
    texts = iter(format_distinct_values([value for value in values if value is not _ABSENT]))
    return DiffRow(
        name=key if isinstance(key, str) else ".".join(key),
        values=tuple(None if value is _ABSENT else value for value in values),
        differs=differs,
        texts=tuple(None if value is _ABSENT else next(texts) for value in values),
    )


def _get_equality_key(value: Any) -> object:
    """Return a hashable key for `value`, under which NaN equals NaN, and 1, 1.0 and True all differ.

    The hash that identifies a job distinguishes its parameters in the same way.
    """
    return value if isinstance(value, str) or value is _ABSENT else (repr(value),)


def _format_with_increasing_precision(values: Sequence[Any]) -> Iterator[list[str]]:
    for digits in range(4, 18):
        yield _truncate_texts([_format_value(value, digits) for value in values])
    exact = [json.dumps(value).replace("  ", r" \u0020") for value in values]
    yield from (_truncate_texts(exact), exact)


def _format_value(value: Any, digits: int) -> str:
    if isinstance(value, Digest):
        return value[:_HASH_DIGITS] or "no hash"
    if isinstance(value, Interval):
        return f"[{format_number(value.low, digits)}, {format_number(value.high, digits)}]"
    if isinstance(value, float):
        return format_number(value, digits)
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)


def _truncate_texts(texts: list[str]) -> list[str]:
    """Truncate long `texts` to a window around their first difference."""
    if max(map(len, texts)) <= _MAX_TEXT_LENGTH:
        return texts
    start = max(measure_common_prefix(*texts) - _CONTEXT_LENGTH, 0) if len(set(texts)) > 1 else 0
    end = start + _MAX_TEXT_LENGTH
    return ["…" * bool(start) + text[start:end] + "…" * bool(text[end:]) for text in texts]
