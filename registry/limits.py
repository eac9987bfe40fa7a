"""Size limits for users' input, and checks that a value can be stored in both SQLite and Postgres.

The limits are far larger than normal use requires. In each function, `subject` is the name by which error
messages refer to the value.
"""

from contextlib import suppress
from numbers import Number
from typing import Any

from registry.errors import InputError

MAX_PROTOCOL_BYTES = 1_000_000
MAX_STAGES = 200
MAX_CLAIMS = 200
MAX_JOBS = 100_000
MAX_PARAMS_LENGTH = 100_000_000
MAX_JOB_INPUTS = 2_000_000
MAX_NAME_LENGTH = 200
MAX_TEXT_LENGTH = 10_000
MAX_JSON_LENGTH = 10_000_000
MAX_JOB_ROWS = 2_000_000  # excluding metric values
MAX_METRIC_VALUES = 50_000_000
MAX_SOURCE_BYTES = 10_000_000
MAX_PROJECT_FILES = 200_000
MAX_SNAPSHOT_BYTES = 2_000_000_000
MAX_FILE_COPY_BYTES = 100_000
MAX_FILE_COPIES = 1000
MAX_SECONDS = 366 * 24 * 3600
MAX_DOLLARS = 1_000_000_000
MAX_INTEGER = 2**63 - 1


def require_within_limit(subject: str, size: float, limit: int) -> None:
    """Raise `InputError` if `size` exceeds `limit`. `subject` names the quantity in the error message."""
    if size > limit:
        size_text = f"{size:,}" if size < 10**18 else "astronomical"
        raise InputError.quoting(f"{subject} is", f" {size_text},", f" over the limit of {limit:,}.")


def validate_text(subject: str, value: object, limit: int = MAX_TEXT_LENGTH) -> str:
    """Return `value` if it is a string of at most `limit` characters, without NULs or surrogates.

    Raises:
        InputError: `value` is not such a string. The message refers to the value as `subject`.
    """
    if not isinstance(value, str):
        raise InputError(f"{subject} must be text, not {type(value).__name__}.")
    require_within_limit(f"The length of {subject}", len(value), limit)
    if "\0" in value or not (value.isascii() or value == value.encode(errors="replace").decode()):
        raise InputError.quoting(f"{subject} holds a NUL or a broken Unicode character", f": {value[:50]!r}")
    return str(value)


def validate_name(subject: str, value: object) -> str:
    """Return `value` if it is valid, non-empty text of at most `MAX_NAME_LENGTH` characters.

    Raises:
        InputError: `value` is not such text. The message refers to the value as `subject`.
    """
    if not (validated := validate_text(subject, value, MAX_NAME_LENGTH)):
        raise InputError(f"{subject} is empty.")
    return validated


def to_integer_or_none(value: Any) -> int | None:
    """Return `value` as an int if it is integral, such as 3.0 or a one-element tensor, or else None.

    Booleans and masked values give None.
    """
    if type(value) is int:
        return value
    with suppress(TypeError, ValueError, ArithmeticError, RuntimeError):
        number: Any = value.item() if hasattr(value, "item") else value
        is_masked = getattr(value, "recordmask", False)  # NumPy's `item` gives the data under a mask
        is_number = isinstance(number, Number) and not isinstance(number, bool) and not is_masked
        if is_number and (converted := int(number)) == number:
            return converted
    return None


def to_int64_or_none(value: object) -> int | None:
    """Return `value` as an int if it is an integral number that fits in 64 bits, or else None."""
    converted = to_integer_or_none(value)
    return converted if converted is not None and abs(converted) <= MAX_INTEGER else None


def validate_integer(subject: str, value: object) -> int:
    """Return `value` as an int if it is an integral number that fits in 64 bits.

    Raises:
        InputError: `value` is not such a number. The message refers to the value as `subject`.
    """
    if (validated := to_int64_or_none(value)) is None:
        requirement = f"{subject} must be a whole number that fits in 64 bits"
        if to_integer_or_none(value) is not None:
            raise InputError(f"{requirement}, between -2**63 and 2**63.")
        raise InputError.quoting(requirement, f", not {value!r:.50}")
    return validated
