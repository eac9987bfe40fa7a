"""Conventional names of text and label columns, and the normalisation of names and labels."""

import re
from collections.abc import Sequence

# A name in an earlier group wins: beside `text`, a column `comment` is likely to be somebody's note.
TEXT_COLUMN_NAMES = (
    frozenset({"text"}),
    frozenset({"message", "comment", "content", "body", "input", "sentence", "tweet"})
    | {"comment text", "message text", "tweet text", "user input", "prompt"},
)
_VIOLATION_NAMES = ("toxic", "spam", "offensive", "abusive", "hateful", "harmful", "unsafe")
LABEL_COLUMN_NAMES = (
    frozenset(
        {
            "label",
            "labels",
            "toxicity",
            *_VIOLATION_NAMES,
            *(f"is {violation}" for violation in _VIOLATION_NAMES),
        }
    ),
    frozenset({"class", "target", "category"}),
)


def normalise_name(value: str) -> str:
    """Return a canonical form of the column name or label `value`, for comparing spellings.

    For example, `Not Toxic` and `NOT_TOXIC` have the same form, and so do `1`, `1.0` and `1,00`.
    """
    if re.fullmatch(r"-?\d{1,9}([.,]0+)?([eE]\+?0+)?", value):
        return str(int(float(value.replace(",", "."))))
    return " ".join(re.sub(r"(?<=\w)[-_]", " ", value.casefold()).split())


def match_column_names(header: Sequence[str], groups: Sequence[frozenset[str]]) -> list[int]:
    """Return the indices of the columns in `header` whose normalised name is a conventional one.

    Args:
        groups: Sets of conventional column names, in order of priority. Only the first set that matches any
            column is used.
    """
    matches = ([i for i, name in enumerate(header) if normalise_name(name) in group] for group in groups)
    return next(filter(None, matches), [])
