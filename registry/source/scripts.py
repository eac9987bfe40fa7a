"""Runs a captured script as `__main__`, as `python script.py ARGUMENTS` would."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from registry.errors import SealbookError
from registry.model.script import SCRIPT_FUNCTION_NAME
from registry.source.argparse_guard import patch_argparse_value_validation


@contextmanager
def preserve_main_module() -> Iterator[None]:
    """Save `sys.modules["__main__"]` and `sys.argv`, and restore them when this context exits.

    Running a script with `run_as_main` replaces both and does not restore them, since the script's threads
    and `atexit` handlers may still need the replacements.
    """
    main, argv = sys.modules[SCRIPT_FUNCTION_NAME], sys.argv
    try:
        yield
    finally:
        sys.modules[SCRIPT_FUNCTION_NAME], sys.argv = main, argv


def run_as_main(file: str, execute: Callable[[ModuleType], None], arguments: Sequence[str]) -> None:
    """Run a Python script in this process as the `__main__` module.

    Args:
        file: The script's path, used for `__file__` and `sys.argv[0]`.
        execute: A function that executes the script's code in the module that it is given.
        arguments: The script's command-line arguments.

    Raises:
        SealbookError: The script exited with a nonzero status or a message.
    """
    module = ModuleType(SCRIPT_FUNCTION_NAME)
    module.__file__ = file
    sys.modules[SCRIPT_FUNCTION_NAME], sys.argv = module, [file, *arguments]
    try:
        with patch_argparse_value_validation(arguments):
            execute(module)
    except SystemExit as system_exit:
        if system_exit.code not in (None, 0):
            exit_description = (
                f" with code {system_exit.code}"
                if isinstance(system_exit.code, int)
                else f": {system_exit.code}"
            )
            argument_text = " ".join(arguments) or "none"
            suggestion = f".\nIts arguments were: {argument_text}. The stage's `args` can change them."
            raise SealbookError.quoting(
                f"the script {Path(file).name} exited", exit_description, suggestion
            ) from system_exit
