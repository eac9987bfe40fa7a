"""Parses and applies the protocol overrides `--set STAGE.PARAM=VALUE` and `--set data.ARG=VALUE`.

A dotted PARAM or ARG, such as `optimizer.lr`, selects a key in a nested table.
"""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time
from typing import Any

from registry import limits
from registry.errors import InputError, suggest_name
from registry.model.protocol import Risk
from registry.protocol.toml_files import Document, list_section_tables

STAGE_SETTINGS = ("timeout", "together")

# Python reads these as numbers, and TOML does not: 3.e-4, 1., +.5, 007.
_WITH_POINT = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)\.|\.\d+)(?:e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_NUMERAL = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_MISTYPED_NUMBER = re.compile(r"|[\d.+\[-][\d.+\[\]eE ;_-]*")


def parse_overrides(assignments: Iterable[str]) -> dict[str, str]:
    """Parse `--set` assignments into a dict such as `{"train.epochs": "3"}`.

    The values stay strings. `apply_overrides` converts each to the type of the value that it replaces.

    Raises:
        InputError: An assignment does not have the form STAGE.PARAM=VALUE.
    """
    parsed: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = (
            part.strip() for part in limits.validate_text("--set", assignment).partition("=")
        )
        if not equals or not all(key.partition(".")):
            raise InputError(f'--set takes STAGE.PARAM=VALUE or data.ARG=VALUE, not "{assignment}".')
        parsed = merge_overrides(parsed, (), {key: value})
    return parsed


def merge_overrides(
    stored_overrides: Mapping[str, str], unset: Iterable[str], new_overrides: Mapping[str, str]
) -> dict[str, str]:
    """Return the `--set` values `stored_overrides` without the keys in `unset`, plus `new_overrides`.

    Setting or unsetting a whole table, such as `train.optimizer`, also drops the earlier overrides of its
    keys, such as `train.optimizer.lr`.

    Raises:
        InputError: A key in `unset` matches no stored override.
    """
    merged = dict(stored_overrides)
    for key in unset:
        if not (removed := _find_nested_keys(key, stored_overrides)):
            raise InputError(
                f"--unset {key}: no such override is remembered. {suggest_name(key, stored_overrides)}"
            )
        merged = {other: text for other, text in merged.items() if other not in removed}
    for key, text in new_overrides.items():
        if "{" in text:
            replaced = _find_nested_keys(key, merged)
            merged = {other: merged[other] for other in merged if other not in replaced}
        merged[key] = text
    return merged


def _find_nested_keys(key: str, overrides: Iterable[str]) -> set[str]:
    names_a_parameter = "." in key
    return {
        other for other in overrides if other == key or (names_a_parameter and other.startswith(f"{key}."))
    }


def list_parameter_paths(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield each key of the parameter mapping `values`, and the dotted path of each key nested in it.

    For example, `{"optimizer": {"lr": 1}}` yields "optimizer" and "optimizer.lr".
    """
    for name, value in values.items():
        yield name
        for table in _list_tables(value):
            yield from (f"{name}.{path}" for path in list_parameter_paths(table))


def apply_overrides(document: Document, overrides: Mapping[str, str]) -> list[tuple[str, str]]:
    """Apply the `--set` values `overrides` to the validated protocol `document`, in place.

    Returns:
        A (stage, parameter) pair for each parameter that an override sets and the protocol does not declare.

    Raises:
        InputError: An override names an unknown stage, or an unknown entry of a stage's `certifies.risks`, or
            has a value of the wrong type.
    """
    stages = {stage["name"]: stage for stage in list_section_tables(document, "stage")}
    undeclared = []
    # Stored overrides are read back sorted. Sorting also puts a table before the keys inside it.
    for key, text in sorted(overrides.items()):
        owner, _, name = key.partition(".")
        if owner == "data" and "data" in document:
            _set_override_value(document["data"].setdefault("args", {}), name, key, text)
        elif owner not in stages:
            raise InputError(
                f'--set {key}: there is no stage "{owner}". {suggest_name(owner, stages)}\n'
                f"If this override is remembered from an earlier run, drop it with --unset {key}."
            )
        elif _is_risk_override(stages[owner], name):
            _set_risk(stages[owner]["certifies"], owner, name, text)
        elif (
            not _set_override_value(_select_override_table(stages[owner], name), name, key, text)
            and name not in STAGE_SETTINGS
        ):
            undeclared.append((owner, name))
    return undeclared


def _is_risk_override(stage: Mapping[str, Any], name: str) -> bool:
    """Return whether the override `--set STAGE.name=...` refers to one of the risk bounds of `stage`.

    A risk bound is an upper limit on a loss, which the stage declares under `certifies.risks`. A malformed
    reference also counts, so that it is reported as an error. It would otherwise create a new stage
    parameter, and silently leave the bound unchanged.
    """
    risks, parts = stage.get("certifies", {}).get("risks"), name.split(".")
    declared = stage.get("params", {}) | stage.get("grid", {})
    if not risks or name in declared or _find_table_name(declared, name):
        return False
    return parts[0] in ("certifies", "risks") or parts[-1] in Risk.model_fields


def _set_risk(certifies: dict[str, Any], owner: str, name: str, text: str) -> None:
    risks = certifies["risks"]
    known_paths = {f"risks.{risk}.{term}" for risk in risks for term in Risk.model_fields}
    if ".".join(name.split(".")[:3]) not in known_paths:
        tolerances = " or ".join(f"{owner}.risks.{risk}.alpha" for risk in risks)
        raise InputError(
            f'--set {owner}.{name}: "{owner}" has named risks, each with its own alpha, loss and among. '
            f"To change a tolerance, set {tolerances}."
        )
    _, risk, term = name.split(".", 2)
    risks[risk].setdefault("among", {})
    _set_override_value(risks[risk], term, f"{owner}.{name}", text)


def _select_override_table(stage: dict[str, Any], name: str) -> dict[str, Any]:
    grid: dict[str, Any] = stage.get("grid", {})
    params: dict[str, Any] = stage.setdefault("params", {})
    if name in grid or (name not in params and _find_table_name(grid, name)):
        return grid
    if name in STAGE_SETTINGS and name not in params:
        return stage
    if name in stage.get("certifies", {}) and name not in params:
        certifies: dict[str, Any] = stage["certifies"]
        return certifies
    return params


def _set_override_value(section: dict[str, Any], name: str, key: str, text: str) -> bool:
    """Set `name` in the table `section` to the parsed `text`, and return whether `name` already existed.

    A dotted `name` is a path into a nested table, unless `section` has that exact key. `key` is the full
    `--set` key, for error messages.
    """
    if name not in section and (table := _find_table_name(section, name)):
        inner = name.removeprefix(f"{table}.")
        existed = [
            _set_override_value(nested_table, inner, key, text)
            for nested_table in _list_tables(section[table])
        ]
        return any(existed)
    was_declared = name in section
    section[name] = _parse_override_value(key, text, section.get(name))
    return was_declared


def _find_table_name(section: Mapping[str, Any], name: str) -> str | None:
    """Return the longest key of `section` that is a dotted prefix of `name` and holds a table, or None.

    For example, the result for "optimizer.lr" is "optimizer" if that key holds a dict or a list of dicts.
    """
    tables = (
        table for table, value in section.items() if name.startswith(f"{table}.") and _list_tables(value)
    )
    return max(tables, key=len, default=None)


def _list_tables(value: Any) -> list[dict[str, Any]]:
    """Return `[value]` if `value` is a dict, the dicts in it if it is a list, or else an empty list."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _parse_override_value(key: str, text: str, old: Any) -> Any:
    new = _parse_literal(text, [] if old is None else [old])
    if isinstance(old, list) and not isinstance(new, list):
        # A shell strips the quotes from [a,"b"], and users omit the brackets.
        items = [item.strip() for item in text.removeprefix("[").removesuffix("]").split(",")]
        return [_parse_override_list_item(key, item, old) for item in items]
    if isinstance(old, str) and not isinstance(new, str):
        return text
    if isinstance(old, float) and type(new) is int:
        with suppress(OverflowError):
            return float(new)
    if isinstance(old, int | float | dict) and isinstance(new, str):
        raise InputError(f'--set {key}: "{text}" is not a value of the same kind as {old!r}.')
    return new


def _parse_override_list_item(key: str, text: str, old: list[Any]) -> Any:
    """Parse and return one item of a list that the user gave in a `--set` override.

    Args:
        key: The override's key, for the error message.
        text: The text of the item.
        old: The list that the override replaces.

    Raises:
        InputError: `text` is a malformed number, such as "1..5", and `old` is a non-empty list without
            strings. A word such as "auto" is accepted.
    """
    new = _parse_literal(text, old)
    had_no_text = bool(old) and not any(isinstance(item, str) for item in old)
    if had_no_text and new == text and _MISTYPED_NUMBER.fullmatch(text):
        raise InputError(f'--set {key}: "{text}" is not a value of the same kind as {old[0]!r}.')
    return new


def _parse_literal(text: str, replaced: list[Any]) -> Any:
    """Parse `text` as a TOML value, or else as a Python-style number, or else return it unchanged.

    Args:
        replaced: The values that the result will replace. Their types decide whether text that is invalid
            TOML, such as "007", is read as a number.
    """
    with suppress(ValueError, RecursionError):
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
        if not _contains_date_or_time(value):
            return value
    kinds = set(map(type, replaced))
    with suppress(ValueError):
        if kinds and kinds <= {int, float} and _NUMERAL.fullmatch(text):
            return int(text) if text.lstrip("+-").isdigit() else float(text)
        if text.lstrip("-").startswith(".") or (kinds != {str} and _WITH_POINT.fullmatch(text)):
            return float(text)
    return text


def _contains_date_or_time(value: Any) -> bool:
    """Return whether the parsed TOML `value` contains a date or time object.

    Parameters are stored as JSON, so such a value must remain text. This also applies to "12:30", which TOML
    1.1 (Python 3.15) parses as a time.
    """
    if isinstance(value, dict | list):
        return any(map(_contains_date_or_time, value.values() if isinstance(value, dict) else value))
    return isinstance(value, date | time)
