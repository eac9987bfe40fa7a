"""Rejects a command-line argument that a stage's script would misread through argparse.

For example, `type=bool` reads "false" as True, so the script would use a different value than the job
records. The value is not corrected, since a child process or a later `python script.py` would still misread
it.
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from registry.errors import InputError

_FALSE_TEXTS = ("false", "0", "0.0", "no", "off", "null", "none")
_JSON_LIST = re.compile(r'\[(?:["\d-].*)?\]')


@contextmanager
def patch_argparse_value_validation(arguments: Sequence[str]) -> Iterator[None]:
    """Patch argparse within this context, so that it rejects a value that it would silently misread.

    For example, an option with `type=bool` would read "false" as True, and now raises `InputError`.

    Args:
        arguments: The command-line arguments to check. Other values, such as defaults, are not checked.
    """
    # argparse has no public hook on conversion. Every parser and subparser calls this method for each value.
    get_value = argparse.ArgumentParser._get_value
    texts = {*arguments, *(argument.partition("=")[2] for argument in arguments)}

    def validate_and_convert_argument(
        parser: argparse.ArgumentParser, action: argparse.Action, text: str
    ) -> Any:
        # argparse also converts string defaults, which come from the script and are not checked.
        if text in texts and text is not action.default:
            _validate_argparse_conversion(action, text)
        return get_value(parser, action, text)

    argparse.ArgumentParser._get_value = validate_and_convert_argument  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        argparse.ArgumentParser._get_value = get_value  # type: ignore[method-assign]


def _validate_argparse_conversion(action: argparse.Action, text: str) -> None:
    if type(action).__module__ != argparse.__name__:  # a custom action may parse the text itself
        return
    is_untyped_flag = action.type is None and isinstance(action.default, bool) and not action.choices
    if action.type is bool and text.lower() in _FALSE_TEXTS:
        cause = f'type=bool, which reads "{text}" as True'
    elif is_untyped_flag and text == "false":
        cause = f'a bool default and no type, so it gets the string "{text}", which is truthy'
    elif action.type in (list, tuple, set) and text.startswith("["):
        cause = f"type={action.type.__name__}, which splits its value into characters"
    elif action.nargs in ("+", "*") and action.type in (None, str) and _JSON_LIST.fullmatch(text):
        cause = f'nargs="{action.nargs}", which takes a list as one string'
    else:
        return
    raise InputError(
        f"The script's argument {max(action.option_strings, key=len, default=action.dest)} has {cause}.\n"
        "Declare it with type=json.loads and no nargs, to read true, false and lists as they are written."
    )
