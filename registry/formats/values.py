"""Converts values from a study's definition or a stage's code to text for storage in the database."""

from registry import limits
from registry.errors import InputError
from registry.formats.hashing import to_canonical_json


def to_label_text(value: object) -> str | None:
    """Convert `value`, a label that a job attaches to a result, to text for storage in the database.

    A string or None is returned unchanged, and any other value becomes JSON. The label names either an
    experimental condition (an arm), or a point in training such as "final" (an endpoint).
    """
    if value is None:
        return None
    subject = "an arm or endpoint"
    return limits.validate_text(subject, value if isinstance(value, str) else to_json_text(subject, value))


def to_json_text(subject: str, value: object, limit: int = limits.MAX_JSON_LENGTH) -> str:
    """Return `value` as canonical JSON that both SQLite and Postgres can store.

    Raises:
        InputError: `value` has no JSON form, contains a NUL, or takes more than `limit` characters. The
            message refers to the value as `subject`.
    """
    try:
        encoded = to_canonical_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError.quoting(
            f"{subject} must be plain JSON, with no NaN or infinity", f": {error}"
        ) from None
    if "\\u0000" in encoded.replace("\\\\", ""):
        raise InputError(f"{subject} holds a NUL character.")
    return limits.validate_text(subject, encoded, limit)
