"""Validation and atomic writing of the output files of commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from registry.errors import InputError
from registry.store.staging import reserve_staging_path


def require_suffix(path: Path, *suffixes: str) -> str:
    """Return the lowercase suffix of the output file `path`, which must be one of `suffixes`.

    This check prevents a mistyped `--output` option from overwriting a registry's database file.

    Raises:
        InputError: The suffix is not one of `suffixes`.
    """
    if path.suffix.lower() not in suffixes:
        raise InputError(f'Cannot tell what to write to "{path}". End its name in {" or ".join(suffixes)}.')
    return path.suffix.lower()


@contextmanager
def write_output_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    Raises:
        InputError: Writing or renaming raised `OSError`.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with reserve_staging_path(path.parent) as partial_path:
            partial_path.touch()
            yield partial_path
            partial_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None
