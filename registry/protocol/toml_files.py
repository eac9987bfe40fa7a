"""Finds and reads the TOML files that define studies (protocols), and resolves their `extends` keys."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path
from typing import Any

from registry import limits
from registry.disks import is_regular_file
from registry.errors import InputError, suggest_name
from registry.model import script
from registry.model.protocol import LABEL_KEY_BY_SECTION
from registry.model.source import BUILT_IN_PACKAGES

Document = dict[str, Any]


@cache
def _find_protocol_directories() -> dict[str, Path]:
    return {entry.value: Path(str(files(entry.value))) for entry in entry_points(group="sealbook.protocols")}


@cache
def find_built_in_protocols() -> dict[str, Path]:
    """Return the path of each built-in protocol file, by its stem.

    Those are the TOML files in the packages that register a `sealbook.protocols` entry point.
    """
    return dict(
        sorted(
            (path.stem, path)
            for directory in _find_protocol_directories().values()
            for path in directory.glob("*.toml")
        )
    )


def read_protocol(path: Path, stored_protocols: Mapping[str, str] | None = None) -> Document:
    """Read the TOML protocol at `path`, merged with the protocols that it inherits from by `extends`.

    Args:
        stored_protocols: Saved text of Sealbook's built-in protocols, by name, to use instead of the
            installed files.

    Returns:
        An unvalidated dict, in which file paths are absolute.

    Raises:
        InputError: A file is unreadable or is invalid TOML, or `extends` or `without` is invalid.
    """
    root, *variants = reversed(list(_walk_extends_chain(path, stored_protocols or {})))
    document = root.document
    for variant in variants:
        # An unnamed variant takes its file's name. With its parent's name, it would replace that study.
        document = _extend_document(
            document | {"name": variant.path.stem}, variant.document, variant.path.name
        )
    return document


def read_study_name(path: Path) -> str:
    """Return the `name` key of the TOML protocol at `path`, or the file's stem if it has none.

    A protocol that the file inherits from by `extends` is not read.
    """
    path = path.resolve()
    return str(_parse_protocol_file(path, {}).document.get("name", path.stem))


def read_built_in_protocol_texts(path: Path, stored_protocols: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each built-in protocol that the TOML file at `path` is or inherits from.

    Inheritance follows the `extends` key, transitively. Only protocols that ship with Sealbook are included.

    Args:
        stored_protocols: Saved text of built-in protocols, by name, to use instead of the installed files.

    Returns:
        The text of each protocol, by name.
    """
    return {
        file.path.stem: file.text
        for file in _walk_extends_chain(path, stored_protocols)
        if _is_bundled_protocol(file.path)
    }


def list_section_tables(document: Document, key: str) -> list[Document]:
    """Return the `[[key]]` tables of an unvalidated `document`, skipping values of any other type."""
    value = document.get(key)
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


@dataclass(frozen=True)
class _ProtocolFile:
    path: Path
    text: str
    document: Document


def _walk_extends_chain(path: Path, stored_protocols: Mapping[str, str]) -> Iterator[_ProtocolFile]:
    """Yield the parsed TOML protocol at `path`, then the protocol that its `extends` key names, and so on.

    Args:
        stored_protocols: Saved text of built-in protocols, by name, to use instead of the installed files.

    Raises:
        InputError: An `extends` key names neither a built-in protocol nor a TOML file, or forms a cycle.
    """
    seen: list[Path] = []
    while (path := path.resolve()) not in seen:
        seen.append(path)
        file = _parse_protocol_file(path, stored_protocols)
        base = file.document.pop("extends", None)
        yield file
        if base is None:
            return
        if not isinstance(base, str) or not (
            base.lower().endswith(".toml") or base in find_built_in_protocols()
        ):
            suggestion = suggest_name(str(base), find_built_in_protocols())
            raise InputError(
                f'{path.name} extends "{base}", which is no built-in study or .toml file. {suggestion}'
            )
        path = find_built_in_protocols().get(base, path.parent / base)
    raise InputError(f"{path.name} extends itself, by way of {seen[-1].name}.")


def _parse_protocol_file(path: Path, stored_protocols: Mapping[str, str]) -> _ProtocolFile:
    text = ""
    try:
        if path.stem in stored_protocols and _is_bundled_protocol(path):
            text = stored_protocols[path.stem]
        else:
            limits.require_within_limit(
                f"The size of {path.name} in bytes", path.stat().st_size, limits.MAX_PROTOCOL_BYTES
            )
            text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the protocol {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid TOML: {error}.{_suggest_toml_fix(text, error)}") from None
    make_paths_absolute(document, path.parent)
    return _ProtocolFile(path, text, document)


def _suggest_toml_fix(text: str, error: Exception) -> str:
    """Return advice on fixing the TOML syntax `error` in `text`, or "" if its cause is not recognized."""
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith(("```", "~~~")) and not re.search("'''|\"\"\"", "".join(lines[:number])):
            return f"\nLine {number} is a Markdown code fence. Keep only the lines between the fences."
    position = re.search(r"\(at line (\d+),", str(error))
    line = lines[int(position[1]) - 1] if position else lines[-1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return '\nText takes straight quotes (").'
    if "\\" in line:
        return "\nA backslash starts an escape sequence, so paths take forward slashes."
    if str(error).startswith("Invalid value"):
        return '\nText takes straight quotes ("), booleans are true and false, and TOML has no null.'
    return ""


def _is_bundled_protocol(path: Path) -> bool:
    """Return whether the protocol at `path` ships with Sealbook, and not with a user or another package."""
    bundled_directories = (
        directory
        for package, directory in _find_protocol_directories().items()
        if package.partition(".")[0] in BUILT_IN_PACKAGES
    )
    return any(path.parent == directory.resolve() for directory in bundled_directories)


def make_paths_absolute(document: Document, directory: Path) -> None:
    """Resolve the code references and the data path in the protocol `document` against `directory`.

    `document` is modified in place. A module name becomes a file path if that module is in `directory`.
    """
    data = document.get("data")
    data = data if isinstance(data, dict) else {}
    references = [
        (data, "load"),
        (document, "report"),
        *((stage, "run") for stage in list_section_tables(document, "stage")),
    ]
    for section, key in references:
        if not isinstance(value := section.get(key), str):
            continue
        if key == "run" and value.strip().endswith(".py"):
            value = f"{value.strip()}:{script.SCRIPT_FUNCTION_NAME}"
        module_reference, _, function = value.strip().replace("\\", "/").rpartition(":")
        module_path = directory.joinpath(*module_reference.split("."))
        if module_reference.endswith(".py"):
            section[key] = f"{directory / Path(module_reference).expanduser()}:{function}"
        elif all(part.isidentifier() for part in module_reference.split(".")):
            for file in (module_path.with_suffix(".py"), module_path / "__init__.py"):
                if is_regular_file(file):
                    section[key] = f"{file}:{function}"
    args = data.get("args")
    if isinstance(args, dict) and isinstance(path := args.get("path"), str) and path and "://" not in path:
        args["path"] = str(directory / Path(path).expanduser())


def _extend_document(parent: Document, child: Document, file_name: str) -> Document:
    without = child.pop("without", [])
    without = without if isinstance(without, list) else [without]
    for name in without:
        _remove_stage_or_claim(parent, name, file_name)
    _remove_dependent_stages(parent, child, without, file_name)
    merged = _merge_tables(parent, child, depth=2)
    for key, label in LABEL_KEY_BY_SECTION.items():
        if list_section_tables(child, key):
            by_label = {str(entry.get(label)): entry for entry in list_section_tables(parent, key)}
            for entry in list_section_tables(child, key):
                by_label[str(entry.get(label))] = _merge_tables(
                    by_label.get(str(entry.get(label)), {}), entry, 1
                )
            merged[key] = list(by_label.values())
    if "claim" not in child and not any(stage.get("opens") for stage in list_section_tables(merged, "stage")):
        merged.pop("claim", None)  # a variant that opens no split cannot test inherited claims
    return merged


def _remove_dependent_stages(parent: Document, child: Document, without: list[Any], file_name: str) -> None:
    """Remove from the protocol `parent` the stages that depend on a stage listed in `without`.

    The removal is transitive, and skips stages that `child` declares. `child` therefore keeps working when a
    later release of `parent` adds a stage that depends on a removed one.

    Args:
        child: The protocol that extends `parent`.
        without: The names of the stages and claims that `child` removes from `parent`.
        file_name: The file name of `child`, for error messages.
    """
    child_stage_names = [stage.get("name") for stage in list_section_tables(child, "stage")]
    removed = [name for name in without if name not in child_stage_names]
    for name in removed:  # The list grows as dependants are found.
        for stage in list_section_tables(parent, "stage"):
            needs = stage.get("needs")
            if stage.get("name") not in child_stage_names and isinstance(needs, list) and name in needs:
                _remove_stage_or_claim(parent, stage.get("name", ""), file_name)
                removed.append(stage.get("name", ""))


def _remove_stage_or_claim(document: Document, name: object, file_name: str) -> None:
    named = {
        key: [entry.get("name", "") for entry in list_section_tables(document, key)]
        for key in ("stage", "claim")
    }
    if (key := next((key for key, names in named.items() if name in names), None)) is None:
        suggestion = suggest_name(str(name), [str(known) for names in named.values() for known in names])
        raise InputError(f'{file_name}: without names "{name}", which is no stage or claim. {suggestion}')
    document[key] = [entry for entry in list_section_tables(document, key) if entry.get("name") != name]


def _merge_tables(old: Document, new: Document, depth: int) -> Document:
    merged = old | new
    for key in old.keys() & new.keys():
        if depth and isinstance(old[key], dict) and isinstance(new[key], dict):
            # A variant that gives one risk a tolerance must not drop that risk's class, or the other risks.
            merged[key] = _merge_tables(old[key], new[key], 2 if key == "certifies" else depth - 1)
    return merged
