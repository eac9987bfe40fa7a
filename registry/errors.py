"""The errors that are shown as a message, without a traceback, and the exit code of each."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self


class SealbookError(Exception):
    """The base class of Sealbook's errors. The message names what failed, the cause and the next step.

    Attributes:
        exit_code: The exit status of a command that fails with this error.
        heading: The word that the command prints before the message.

    Args:
        *args: The message, as for `Exception`.
        without_values: The message without the data values that it quotes. It replaces the message when a job
            that has read held-out data fails.
    """

    exit_code = 1
    heading = "Failed"

    def __init__(self, *args: object, without_values: str | None = None) -> None:

        super().__init__(*args)
        self.without_values = without_values

    @classmethod
    def quoting(cls, before: str, values: str, after: str = ".") -> Self:
        """Create an error whose message includes data values, and that also has a variant without them.

        The variant, `without_values`, replaces the message if the values may be held-out data.

        Args:
            before: The start of the message.
            values: The middle of the message, which contains the data values. The variant omits it.
            after: The end of the message.

        Returns:
            An error of this class with the message `before + values + after`.
        """
        return cls(before + values + after, without_values=before + after)


class CheckError(SealbookError):
    """A check failed: stored bytes do not match their hash, or a stage's own check did not hold.

    The exit code is 1.
    """


class InputError(SealbookError):
    """An argument, a protocol or another input is invalid. The exit code is 2."""

    exit_code = 2
    heading = "Error"


class RefusedError(SealbookError):
    """A guard, such as a budget limit or a freeze, refused a well-formed request. The exit code is 3."""

    exit_code = 3
    heading = "Refused"


class SealedError(RefusedError):
    """Held-out data was requested without an opening. The exit code is 3."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a hint for an error message about the unknown `name`.

    The hint is 'Did you mean "x"?' if one of `known_names` is similar to `name`. Otherwise it lists up to 20
    of `known_names`.
    """
    names_by_casefold = {known_name.casefold(): known_name for known_name in known_names}
    if matches := get_close_matches(name.casefold(), names_by_casefold, n=1):
        return f'Did you mean "{names_by_casefold[matches[0]]}"?'
    names = sorted(names_by_casefold.values())
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"
