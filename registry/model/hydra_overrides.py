"""Formats parameter values for Hydra's command line, whose syntax for keys and strings differs from JSON."""

import json
import re
from collections.abc import Iterable
from typing import Any

from registry.errors import InputError

OVERRIDE_PREFIX = re.compile(r"[+~]{0,2}\w[\w./@-]*=")

_IMPORT = re.compile(rb"^[ \t]*(?:import|from)[ \t][^#\n]*\bhydra", re.MULTILINE)
_KEYWORDS = ("null", "true", "false", "inf", "nan")
_UNQUOTED_TEXT = re.compile(r"[A-Za-z_/][\w./-]*", re.ASCII)
# A list, a dict, a quoted string, an interpolation or -inf, which the user wrote in Hydra's own syntax.
_HYDRA_SYNTAX = re.compile(r"""\[.*\]|\{.*\}|'.*'|".*"|.*\$\{.*|[+-]inf""", re.DOTALL | re.IGNORECASE)


def imports_hydra(sources: Iterable[bytes]) -> bool:
    """Return whether any of the Python `sources` has an import statement that names hydra."""
    return any(map(_IMPORT.search, sources))


def format_override_value(parameter: str, value: Any) -> str:
    """Format `value` as the right-hand side of a Hydra command-line override, `KEY=VALUE`.

    A string that is already in Hydra's syntax, or is one of Hydra's keywords, is returned unquoted. A study
    definition has no other way to pass `null` or `inf` to Hydra.

    Args:
        parameter: The name of the parameter that has this value, for error messages.
    """
    if isinstance(value, str) and (_UNQUOTED_TEXT.fullmatch(value) or _HYDRA_SYNTAX.fullmatch(value)):
        return value
    return _format_hydra_value(parameter, value)


def _format_hydra_value(parameter: str, value: Any) -> str:
    if isinstance(value, dict):
        # With the space, OmegaConf.from_cli reads it too.
        items = (
            f"{_validate_hydra_dict_key(parameter, k)}: {_format_hydra_value(parameter, v)}"
            for k, v in value.items()
        )
        return "{" + ",".join(items) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_format_hydra_value(parameter, item) for item in value) + "]"
    if isinstance(value, str):
        # A backslash is an escape character only before a quote, the closing one included.
        escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", value).replace("'", r"\'")
        return f"'{escaped}'"
    return json.dumps(value)


def _validate_hydra_dict_key(parameter: str, key: str) -> str:
    if key.lower() in _KEYWORDS or not _UNQUOTED_TEXT.fullmatch(key):
        raise InputError(
            f'The parameter "{parameter}" has the key "{key:.60}", which Hydra would not read as that text. '
            f'Pass its values one by one in the stage\'s args, as in "{parameter}.KEY={{{parameter}.KEY}}".'
        )
    return key
