"""Calls a study's data loader, and validates the splits that it returns."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from registry import limits
from registry.disks import is_directory, is_regular_file
from registry.errors import InputError, SealbookError, suggest_name
from registry.formats import arrays, tables
from registry.formats.hashed_file import HashedFile
from registry.formats.values import to_json_text
from registry.model.data import Data, Files, Split
from registry.model.protocol import DataSpec
from registry.model.source import Source
from registry.project import split_files
from registry.project.startup import sealbook_journal as journal
from registry.redaction.scanner import SecretScanner
from registry.redaction.streams import redirect_redacted_output
from registry.source.importer import format_user_traceback, import_function
from registry.splits.class_labels import require_consistent_class_labels
from registry.splits.overlap.time_column import parse_time_columns


@dataclass(frozen=True)
class LoadedData:
    """The validated result of a study's data loader.

    Attributes:
        splits: The splits, by name.
        facts: The metadata that the loader reported about the data, as JSON.
        seen_before: The loader's statement of how the held-out data was used before, or an empty string.
    """

    splits: dict[str, Split]
    facts: str  # as JSON
    seen_before: str


def run_loader(spec: DataSpec, source: Source, directory: Path) -> LoadedData:
    """Call a study's data loader, and return its validated splits.

    Args:
        spec: The protocol's `[data]` section. The loader receives `spec.args` as keyword arguments.
        source: The loader's source code.
        directory: The directory of the protocol file, which becomes the loader's working directory.

    Raises:
        InputError: The arguments do not fit the loader, it raised `OSError`, or its result is invalid.
        SealbookError: The loader exited, or raised another exception.
    """
    with journal.pause_journal():  # these files are not the loader's data
        scanner = SecretScanner.from_directories(directory)
    try:
        with (
            contextlib.chdir(directory),
            redirect_redacted_output(scanner),
            _hide_command_line(source.function),
            import_function(source, str(directory)) as loader,
        ):
            _check_arguments(loader, spec.args, source.function)
            returned = loader(**spec.args)
    except SealbookError:
        raise
    except SystemExit as error:
        raise SealbookError(
            f"the data loader {source.function} exited, and did not return its splits.\n"
            f"{format_user_traceback(error)}\n"
            "A loader sees no command line. Give it arguments with data.args or --set data.ARG=VALUE."
        ) from None
    except Exception as error:
        error_type = InputError if isinstance(error, OSError) else SealbookError
        traceback = scanner.redact(format_user_traceback(error))
        raise error_type(f"the data loader {source.function} raised an error.\n{traceback}") from None

    data = returned if isinstance(returned, Data) else Data(returned)
    if not isinstance(data.splits, Mapping) or not data.splits:
        actual_type = "an empty dict" if isinstance(data.splits, Mapping) else type(data.splits).__name__
        raise InputError(
            f"{source.function} must return {{split: {{column: array}}}} or {{split: table}}, "
            f"not {actual_type}."
        )
    columns = {name: _validate_columns(name, table, spec) for name, table in data.splits.items()}
    _validate_data_spec_columns(columns, spec)
    require_consistent_class_labels(data.splits)
    splits = {name: _build_split(name, checked, data.splits[name], spec) for name, checked in columns.items()}
    for name in spec.held_out:
        if name not in splits:
            raise InputError(
                f'data.held_out names "{name}", which the loader did not return. {suggest_name(name, splits)}'
            )
    if not isinstance(data.seen_before, str):
        raise InputError(
            f"{source.function} gave seen_before as {type(data.seen_before).__name__}. "
            "Give text that says how the held-out data was used before, or leave it out."
        )
    return LoadedData(
        splits, to_json_text("The loader's facts", data.facts, limits.MAX_PROTOCOL_BYTES), data.seen_before
    )


@contextlib.contextmanager
def _hide_command_line(function: str) -> Iterator[None]:
    """Remove Sealbook's arguments from `sys.argv` within this context, as user code may parse them.

    `sys.argv` then holds only the file or module part of `function`, a "module:function" reference.
    """
    original_argv, sys.argv = sys.argv, [function.rpartition(":")[0]]
    try:
        yield
    finally:
        sys.argv = original_argv


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without evaluating annotations, which may need `TYPE_CHECKING` imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


def _check_arguments(loader: Callable[..., Any], args: Mapping[str, Any], name: str) -> None:
    signature = _get_signature(loader)
    try:
        signature.bind(**args)
    except TypeError as error:
        takes_any = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()
        )
        unknown = [] if takes_any else [key for key in args if key not in signature.parameters]
        if "path" in unknown:
            raise InputError(
                f'--data is passed as "path", and the loader {name} takes no such argument.'
            ) from None
        if unknown:
            suggestion = suggest_name(unknown[0], signature.parameters)
            raise InputError(f'The loader {name} takes no argument "{unknown[0]}". {suggestion}') from None
        raise InputError(
            f"The loader {name} is {error}. Give it with --data or --set data.ARG=VALUE."
        ) from None


def _validate_columns(name: str, table: Any, spec: DataSpec) -> arrays.Arrays:
    location = f'Split "{limits.validate_name("a split name", name)}"'
    if isinstance(table, Files):
        raise InputError(f'{location} is a lone Files, which is one column. Return {{"file": Files(paths)}}.')
    if files := _get_file_columns(table):
        is_held_out = name in spec.held_out
        hashes = {
            key: _hash_column_files(f'{location}, column "{key}",', column_value, is_held_out)
            for key, column_value in files.items()
        }
        table = {
            key: hashes[str(key)] if isinstance(column_value, Files) else column_value
            for key, column_value in table.items()
        }
    checked = tables.extract_columns(location, table)
    lengths = {key: len(array) if array.ndim else None for key, array in checked.items()}
    row_count = next(iter(lengths.values()))
    if row_count is None or len(set(lengths.values())) > 1:
        description = ", ".join(
            f"{key} has {'a lone value' if length is None else length}" for key, length in lengths.items()
        )
        raise InputError(f"{location} needs one entry per example in every column, but {description}.")
    if row_count == 0:
        raise InputError(f"{location} has no examples.")
    scalar_columns = {key: column for key, column in (("group", spec.group), ("time", spec.time)) if column}
    for key, column in (*(("identity", column) for column in spec.identity), *scalar_columns.items()):
        if column not in checked:
            raise InputError(
                f'{location} lacks the data.{key} column "{column}". {suggest_name(column, checked)}'
            )
    for key, column in scalar_columns.items():
        if column in files:
            raise InputError(f'{location} has files in the data.{key} column "{column}", which needs values.')
        if checked[column].size != row_count:
            raise InputError(
                f'{location} needs one value per example in the data.{key} column "{column}", '
                f"which has the shape {checked[column].shape}."
            )
    if spec.group and (missing := _mark_missing_values(checked[spec.group].ravel())).any():
        raise InputError(
            f"{location} has no group at position {missing.argmax()} "
            f'of the data.group column "{spec.group}". '
            "Give such examples groups of their own, or leave them out."
        )
    return checked


def _get_file_columns(table: Any) -> dict[str, tuple[str, ...]]:
    columns = table.items() if isinstance(table, dict) else ()
    return {str(key): column.paths for key, column in columns if isinstance(column, Files)}


def _hash_column_files(location: str, paths: Sequence[str], is_held_out: bool) -> NDArray[np.uint8]:
    """Return the hash of each file in `paths`, or raise `InputError` if one cannot be read.

    Args:
        location: Names the split and column in error messages.
        is_held_out: Whether to omit file names from error messages, since they may reveal held-out labels.
    """
    if not paths:
        raise InputError(f"{location} has no files. A relative path starts from the protocol's directory.")
    hashes, is_readable = split_files.hash_example_files(paths)
    if is_readable.all():
        return hashes
    position, other_count = int(is_readable.argmin()), int(np.sum(~is_readable)) - 1
    path = Path(paths[position])
    problem, suggestion = "a file that cannot be read", "Check its permissions."
    with contextlib.suppress(InputError):  # its message would show the name of a held-out file
        if is_directory(path):
            problem, suggestion = "a directory", "List the files in it, one for each example."
        elif not is_regular_file(path):
            problem, suggestion = (
                "a file that does not exist",
                "A relative path starts from the protocol's directory.",
            )
    raise InputError(
        f"{location} names {problem} at position {position}{'' if is_held_out else f': {path}'}. {suggestion}"
        + (f" Of its other paths, {other_count:,} cannot be read either." if other_count else "")
    )


def _mark_missing_values(column: NDArray[Any]) -> NDArray[np.bool_]:
    if column.dtype == object:
        return np.array([text is None or not text.strip() for text in column])
    return arrays.mask_missing_values(column)


def _validate_data_spec_columns(splits: Mapping[str, arrays.Arrays], spec: DataSpec) -> None:
    known = {name for columns in splits.values() for name in columns}
    for name in spec.exact:
        if name not in known:
            raise InputError(
                f'data.exact names "{name}", which is no column of any split. {suggest_name(name, known)}'
            )
    if spec.time:
        parse_time_columns({name: columns[spec.time] for name, columns in splits.items()}, spec.time)


def _build_split(name: str, columns: arrays.Arrays, table: Any, spec: DataSpec) -> Split:
    files, identity = _get_file_columns(table), tuple(spec.identity or sorted(columns))
    content = HashedFile(arrays.build_array_file(columns, files), f'split "{name}"')
    row_count = len(next(iter(columns.values())))
    stored = arrays.normalize_columns(columns, files)
    return Split(name, name in spec.held_out, row_count, content.sha256, identity, stored, content, files)
