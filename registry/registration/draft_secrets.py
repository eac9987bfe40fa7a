"""Refuses to register a study whose settings, source or data contain a secret, such as an API key.

Values that the registry has already stored are accepted.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from registry.model.data import Split
from registry.model.source import EXCERPT_HEADER, Source, is_built_in_function
from registry.redaction.classification import MIN_LENGTH, Secret, is_password_name, is_placeholder
from registry.redaction.known_values import parse_hardcoded_secrets
from registry.redaction.scanner import ScanDepth, SecretError, SecretScanner

_USE_ENVIRONMENT = (
    "Keep it in the environment or a .env file, and read it with os.environ inside the stage or the loader."
)


def require_no_secret_in_settings(
    scanner: SecretScanner, document: Mapping[str, Any], recorded: object
) -> None:
    """Raise `SecretError` if any string in the nested settings `document` contains a secret.

    Args:
        recorded: Nested settings that the registry has already stored. Strings that occur there are skipped.
    """
    recorded_values = {value for _, _, value in _list_strings(recorded)}
    for location, key, value in _list_strings(document):
        if value in recorded_values:
            continue
        scanner.require_no_secrets(value, location, _USE_ENVIRONMENT)
        scanner.require_no_secrets(f"{key}={value}", location, _USE_ENVIRONMENT)
        is_password = is_password_name(key) and len(value) >= MIN_LENGTH and not is_placeholder(value)
        if is_password and not scanner.is_secret_allowlisted(key):
            raise SecretError.build(location, Secret(key), _USE_ENVIRONMENT)


def require_no_secret_in_source(scanner: SecretScanner, source: Source) -> None:
    """Raise `SecretError` if a file of `source` contains a secret. Built-in source is not scanned."""
    if is_built_in_function(source.function):
        return
    for path, content in source.files.items():
        assigned = SecretScanner(parse_hardcoded_secrets(path, content))
        if matches := scanner.find_secrets(content) or assigned.find_secrets(content):
            *earlier_lines, line_start = content[: matches[0].start].decode(errors="replace").split("\n")
            location = f"{path}, line {len(earlier_lines) + 1},"
            if content.startswith(EXCERPT_HEADER):  # its line numbers differ from the file's
                location = f"{path}, after `{line_start.strip()[-60:]}`,"
            advice = f"{_USE_ENVIRONMENT} A module that git ignores works too."
            raise SecretError.build(location, matches[0].secret, advice)


def require_no_secret_in_splits(scanner: SecretScanner, splits: Iterable[Split]) -> None:
    """Raise `SecretError` if the text of a loaded split contains a secret value that `scanner` knows."""
    for split in splits:
        if split.content and (
            secret := scanner.find_secret_in_chunks(split.content.iter_text_chunks(), ScanDepth.KNOWN_VALUES)
        ):
            raise SecretError.build(
                f'split "{split.name}"', secret, "Remove it from what the loader returns."
            )


def _list_strings(value: object, location: str = "", key: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield `(location, key, text)` for each string in the nested `value`, including mapping keys.

    Args:
        location: The dotted path of `value`, which prefixes the yielded locations.
        key: The name of the nearest mapping key or command-line option above `value`.
    """
    if isinstance(value, str):
        yield location, key, value
    elif isinstance(value, Mapping):
        for child_key, child in value.items():
            yield f"a key of {location or 'the protocol'}", "", str(child_key)
            child_location = f"{location}.{child_key}" if location else str(child_key)
            yield from _list_strings(child, child_location, str(child_key).rpartition(".")[2])
    elif isinstance(value, list | tuple):
        previous = ""
        for child in value:
            name = child.get("name") if isinstance(child, Mapping) else None
            # In a script's arguments, the value of "--api-key" is the next element.
            child_key = previous.lstrip("-") if previous.startswith("--") else key
            yield from _list_strings(child, f"{location}.{name}" if name else location, child_key)
            previous = child if isinstance(child, str) else ""
