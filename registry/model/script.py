"""Stages that run a script, and the conversion of a job's parameters to its command line."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from registry.errors import suggest_name
from registry.model.hydra_overrides import OVERRIDE_PREFIX, format_override_value

SCRIPT_FUNCTION_NAME = "__main__"  # takes the position of the function name in a script's reference

_PLACEHOLDER = re.compile(r"(?<!\$)\{([\w.-]+)\}")  # "${name}" is Hydra's


def is_script(function: str) -> bool:
    """Return whether the reference `function` names a script, as "train.py:__main__" does."""
    return function.endswith(f".py:{SCRIPT_FUNCTION_NAME}")


def check_placeholders(
    template: Sequence[str], params: Mapping[str, Any], grid: Mapping[str, Sequence[Any]]
) -> None:
    """Raise `ValueError` unless each `{name}` placeholder in `template` has a value in every job of a stage.

    Args:
        template: The command-line arguments of the stage's script.
        params: The parameters that are the same for all jobs.
        grid: The list of values of each parameter that varies between jobs.
    """
    for name in (name for argument in template for name in _PLACEHOLDER.findall(argument)):
        parameters = {**params, **grid}
        if (key := _find_longest_prefix_key(name, parameters)) is None:
            raise ValueError(
                f'"args" has {{{name}}}, which is not a parameter. {suggest_name(name, parameters)}'
            )
        for value in grid[key] if key in grid else [params[key]]:
            try:
                _get_value(name, {key: value})
            except KeyError:
                raise ValueError(
                    f'"args" has {{{name}}}, but the parameter "{key}" has the value '
                    f"{_format_value(value):.100}, which is not a table with "
                    f'"{name.removeprefix(f"{key}.")}".'
                ) from None


def build_script_arguments(
    template: Sequence[str] | None, params: Mapping[str, Any], *, uses_hydra: bool = False
) -> list[str]:
    """Return the command-line arguments with which a job runs its script.

    Args:
        template: The arguments, with `{name}` placeholders to fill from `params`. If it is None, each
            parameter becomes `--key=value`.
        uses_hydra: Whether to format the value of an argument `KEY={name}` in Hydra's override syntax.
    """
    if template is None:
        return [f"--{key}={_format_value(value)}" for key, value in params.items()]
    is_multirun = not {"-m", "--multirun"}.isdisjoint(template)  # where the text "1,2" is a sweep
    command_line: list[str] = []
    for argument in template:
        prefix = OVERRIDE_PREFIX.match(argument) if uses_hydra else None
        if full_match := _PLACEHOLDER.fullmatch(argument, prefix.end() if prefix else 0):
            value = _get_value(full_match[1], params)
            if prefix and not (is_multirun and isinstance(value, str)):
                command_line.append(prefix[0] + format_override_value(full_match[1], value))
                continue
            if isinstance(value, list):
                command_line += map(_format_value, value)
                continue
        command_line.append(
            _PLACEHOLDER.sub(lambda match: _format_value(_get_value(match[1], params)), argument)
        )
    return command_line


def _find_longest_prefix_key(name: str, table: Mapping[str, Any]) -> str | None:
    """Return the longest key of `table` that is `name` or a dotted prefix of `name`, or None."""
    return max((key for key in table if f"{name}.".startswith(f"{key}.")), key=len, default=None)


def _get_value(name: str, table: Any) -> Any:
    if not isinstance(table, Mapping) or (key := _find_longest_prefix_key(name, table)) is None:
        raise KeyError(name)
    return table[key] if key == name else _get_value(name.removeprefix(f"{key}."), table[key])


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
