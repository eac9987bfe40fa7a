"""Validates the keyword arguments of `sealbook.run`, and converts them to a `RunOptions`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from numbers import Real
from typing import Any

from registry import limits
from registry.api.run_study import RunOptions
from registry.errors import InputError, suggest_name

_MAX_CONCURRENCY = 1024
_MIN_METER_SECONDS, _MAX_METER_SECONDS = 0.1, 86400


def parse_run_options(keywords: Mapping[str, Any]) -> RunOptions:
    """Convert the `keywords` of `sealbook.run` to the options of `sealbook run`.

    A value of None selects the default, except for `open` and `retry`, which must be booleans.

    Raises:
        InputError: An option is unknown, or has a value that the command would reject.
    """
    option_names = [field.name for field in fields(RunOptions)]
    parsed = {}
    for name, value in keywords.items():
        if name not in option_names:
            raise InputError(f'run has no option "{name}". {suggest_name(name, [*option_names, "db"])}')
        if value is not None or name in ("open", "retry"):
            parsed[name] = _parse_option(name, value)
    return RunOptions(**parsed)


def _parse_option(name: str, value: Any) -> Any:
    if name in ("open", "retry"):
        if not isinstance(value, bool):  # the truthy string "False" must not open a study
            raise InputError(f"{name} must be True or False, not {value!r:.40}.")
        return value
    if name in ("max_jobs", "threads"):
        if not 1 <= (count := limits.to_int64_or_none(value) or 0) <= _MAX_CONCURRENCY:
            raise InputError(
                f"{name} must be a whole number from 1 to {_MAX_CONCURRENCY}, not {value!r:.40}."
            )
        return count
    if name == "meter_every":
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and _MIN_METER_SECONDS <= value <= _MAX_METER_SECONDS):
            raise InputError(
                f"meter_every must be a number of seconds from {_MIN_METER_SECONDS} to {_MAX_METER_SECONDS}, "
                f"not {value!r:.40}. Omit it to use the default."
            )
        return float(value)
    if name in ("rehearse", "set", "unset"):
        return _parse_repeatable_option(name, value)
    if name == "data" and isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    return _check_text(name, value)


def _check_text(description: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{description} must be text, not {type(value).__name__}.")
    if re.search("[\0\ud800-\udfff]", value):  # the value is not shown, since it may hold a token
        raise InputError(f"{description} holds a NUL or a broken Unicode character.")
    return str.__str__(value)


def _parse_repeatable_option(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping) and name != "unset":
        format_value = _format_override if name == "set" else _check_text
        return [
            f"{_check_text(f'A key of {name}', key)}={format_value(f'{name}[{key!r}]', item)}"
            for key, item in value.items()
        ]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        expected = "a list of keys" if name == "unset" else "a dict"
        raise InputError(f"{name} must be {expected}, not {type(value).__name__}.")
    return [
        _check_text(f"An item of {name}", item) for item in ([value] if isinstance(value, str) else value)
    ]


def _format_override(description: str, value: Any) -> str:
    """Format `value` as the VALUE of the command-line option `--set KEY=VALUE`.

    That option overrides one of a study's settings. A plain string is left unquoted, so that it is parsed as
    the type of the setting that it overrides. Any other value is written as TOML.

    Args:
        description: The name of `value` in error messages.
    """
    # The command would strip the whitespace around text, and read its quotes as TOML's.
    if isinstance(value, str) and value == value.strip() and not value.startswith(("'", '"')):
        return str.__str__(value)
    try:
        return _format_toml(description, value)
    except (RecursionError, ValueError):
        raise InputError(
            f"{description} is nested too deeply, or has an integer with too many digits."
        ) from None


def _format_toml(label: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    elif hasattr(value, "tolist") and getattr(getattr(value, "dtype", None), "kind", None) not in ("M", "m"):
        value = value.tolist()  # NumPy and torch scalars and arrays
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, str) else _format_toml(label, key) for key in value)
        pairs = zip(keys, value.values(), strict=True)
        return (
            "{"
            + ", ".join(f"{_format_toml(label, key)} = {_format_toml(label, item)}" for key, item in pairs)
            + "}"
        )
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(_format_toml(label, item) for item in value) + "]"
    if isinstance(value, float):
        return float.__repr__(value)
    if isinstance(value, str | int):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    description = "None" if value is None else f"a value of the type {type(value).__name__}"
    raise InputError(
        f"{label} holds {description}, which an override cannot express. "
        "Use numbers, booleans, text and paths, or lists and dicts of them."
    )
