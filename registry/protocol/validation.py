"""Validates a protocol document into a `Protocol`, with error messages that name the invalid key."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from registry.errors import InputError, suggest_name
from registry.model.protocol import (
    LABEL_KEY_BY_SECTION,
    Certifies,
    Claim,
    DataSpec,
    Protocol,
    Risk,
    Stage,
    TableSpec,
)
from registry.protocol.toml_files import Document

_SECTIONS: dict[str, type[BaseModel]] = {
    "data": DataSpec,
    "stage": Stage,
    "certifies": Certifies,
    "claim": Claim,
    "table": TableSpec,
}


def validate_protocol(document: Document, source_name: str) -> Protocol:
    """Return the `Protocol` that `document` describes.

    Raises:
        InputError: `document` is invalid. The message has up to ten lines, each starting with `source_name`.
    """
    try:
        return Protocol.model_validate(document)
    except ValidationError as error:
        errors = error.errors()
        # A mistyped key is also reported as a missing one, which would only confuse.
        mistyped = {e["loc"][:-1] for e in errors if e["type"] == "extra_forbidden"}
        problems = [
            _format_validation_error(e, document)
            for e in errors
            if e["type"] != "missing" or e["loc"][:-1] not in mistyped
        ]
        raise InputError("\n".join(f"{source_name}: {problem}" for problem in problems[:10])) from None


def _format_validation_error(error: Mapping[str, Any], document: Document) -> str:
    path = list(error["loc"])
    section = next((_SECTIONS[p] for p in reversed(path[:-1]) if p in _SECTIONS), Protocol)
    if path[2:4] == ["certifies", "risks"]:  # a risk's name is arbitrary, and may equal a section's
        section = Risk
    prefix = ""
    if len(path) > 1 and path[0] in LABEL_KEY_BY_SECTION and isinstance(path[1], int):
        entry = document[path[0]][path[1]]
        label = entry.get(LABEL_KEY_BY_SECTION[path[0]]) if isinstance(entry, dict) else None
        prefix = f'{path[0]} "{label}": ' if label else f"{path[0]} {path[1] + 1}: "
        path = path[2:]
    key = ".".join(str(part) for part in path if not isinstance(part, int))
    if error["type"] == "extra_forbidden":
        known = [*section.model_fields, *(("extends", "without") if section is Protocol else ())]
        if (
            path[-1] in Protocol.model_fields
            and section is not Protocol
            and path[-1] not in ("stage", "claim", "data")
        ):
            return f'{prefix}"{path[-1]}" belongs at the top of the file, above every [section].'
        if path == ["without"] and section is Protocol:
            return (
                '"without" removes stages and claims of the protocol that "extends" names, and there is none.'
            )
        if path == ["certifies", "among"]:
            return f'{prefix}"among" belongs to one of "risks", beside its own alpha.'
        return f'{prefix}unknown key "{key}". {suggest_name(path[-1], known)}'
    if error["type"] == "missing":
        return f'{prefix}"{key}" is missing.'
    if error["type"] in ("too_short", "string_too_short") and error["input"] == "":
        problem = "lists an empty string" if isinstance(path[-1], int) else "is empty"
        return f'{prefix}"{key}" {problem}. Write a name between the quotes.'
    if error["type"] in ("too_long", "string_too_long") and isinstance(error["input"], str):
        return (
            f'{prefix}"{key}" has {len(error["input"]):,} characters, '
            f"over the limit of {error['ctx']['max_length']:,}."
        )
    if error["type"] == "list_type":
        suggestion = (
            f"Write [[{key}]], with two brackets."
            if key in LABEL_KEY_BY_SECTION
            else "Put its values in [brackets]."
        )
        return f'{prefix}"{key}" must be a list. {suggestion}'
    if error["type"] == "dict_type" and key == "certifies.risks":
        return f'{prefix}"{key}" must be a table by name, as in risks = {{ errors = {{ alpha = 0.05 }} }}.'
    if error["type"] == "model_type":
        return f'{prefix}"{key}" must be a table.'
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        known = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        return f'{prefix}{key} cannot be "{error["input"]:.60}". {suggest_name(error["input"], known)}'
    message = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "should")
    actual_value = "" if error["type"] == "value_error" else f", not {error['input']!r:.60}"
    return f"{prefix}{key + ': ' if key else ''}{message}{actual_value}"
