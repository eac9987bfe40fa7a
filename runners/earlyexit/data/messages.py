"""Find a table's text and label columns, and decide which label values are the positive class, BLOCK."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from runners.earlyexit.data.column_names import (
    LABEL_COLUMN_NAMES,
    TEXT_COLUMN_NAMES,
    match_column_names,
    normalise_name,
)
from runners.earlyexit.data.table import Table
from sealbook import InputError

_TRUE = frozenset({"1", "true", "yes", "t", "y"})
_FALSE = frozenset({"0", "false", "no", "f", "n"})
_MAX_LABELS = 20
_MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class Message:
    """A message's identifier, text and label: 1 if it should be blocked, and 0 if it is safe."""

    id: str
    text: str
    label: int


@dataclass(frozen=True)
class LabelledMessages:
    """The messages extracted from a table, with the class names and the columns that were used."""

    messages: list[Message]
    incomplete_count: int  # Rows omitted because they lack a message or a label.
    class_names: tuple[str, str]  # What the file calls class 0 and class 1.
    columns: tuple[int, int] = (0, 1)  # The positions of the messages and the labels.


def extract_messages(
    table: Table, text_column: str | None, label_column: str | None, positive: object | None
) -> LabelledMessages:
    """Return the messages of `table` with binary labels, omitting rows that lack a text or a label.

    Args:
        text_column: The column that holds the messages, or None to infer it.
        label_column: The column that holds the labels, or None to infer it.
        positive: The label value or values of the messages that should be blocked, or None to infer them.

    Raises:
        InputError: The columns or the positive class are invalid or cannot be inferred.
    """
    text_index, label_index = _resolve_columns(table, text_column, label_column)
    complete_rows = [
        (i, row) for i, row in enumerate(table.rows) if row.cells[text_index] and row.cells[label_index]
    ]
    if not complete_rows:
        raise InputError(f"No row of {table.name} has both a message and a label. Check the columns.")
    is_guessed = text_column is label_column is None and not match_column_names(
        [table.header[text_index]], TEXT_COLUMN_NAMES
    )
    if is_guessed and all(row.cells[text_index].isdecimal() for _, row in complete_rows):
        raise InputError(
            f"Column {format_column_name(table, text_index)} of {table.name} holds only numbers, and so "
            f"seems to be IDs and not messages. {_format_column_selection_hint(table)}"
        )
    values = [row.cells[label_index] for _, row in complete_rows]
    location = f"Column {format_column_name(table, label_index)} of {table.name}"
    distinct_count = _count_distinct_values(values)
    if distinct_count > min(_MAX_LABELS, max(2, _count_distinct_values(table.get_column(text_index)) // 2)):
        if _is_non_integer_numeric_column(values):
            raise InputError(
                f"{location} has {distinct_count} different fractional numbers, such as scores or shares "
                "of votes, and the study needs class labels. Binarize it at a threshold of your choice, such "
                "as 1 from 0.5 up and 0 below."
                + (
                    f" If it is the wrong column: {_format_column_selection_hint(table)}"
                    if label_column is None
                    else ""
                )
            )
        suggestion = "Give data.label_column a column of classes, or merge these values into classes."
        raise InputError(
            f"{location} has {distinct_count} different values, so it does not hold labels. "
            + (
                _format_column_selection_hint(table)
                if label_column is None
                else f"{_format_column_list(table)} {suggestion}"
            )
        )
    classes = _LabelValues(location, values, [f"{table.unit} {row.line}" for _, row in complete_rows])
    positive_keys = (
        classes.infer_positive_keys() if positive is None else classes.resolve_positive_keys(positive)
    )
    messages = [
        Message(
            f"row:{i}", row.cells[text_index], int(normalise_name(row.cells[label_index]) in positive_keys)
        )
        for i, row in complete_rows
    ]
    names = (
        classes.format_class_name(set(classes.counts) - positive_keys),
        classes.format_class_name(positive_keys),
    )
    return LabelledMessages(
        messages, len(table.rows) - len(complete_rows) - table.spilled_count, names, (text_index, label_index)
    )


def _count_distinct_values(values: Sequence[str]) -> int:
    return len({normalise_name(value) for value in set(values) if value})


def _is_non_integer_numeric_column(values: Sequence[str]) -> bool:
    """Return whether all `values` are numbers and some are not integers. A decimal comma is accepted."""
    try:
        numbers = [float(value.replace(",", ".")) for value in set(values)]
    except ValueError:
        return False
    return any(number % 1 > 0 for number in numbers)


def format_column_name(table: Table, index: int) -> str:
    """Return the quoted name of column `index`, or its number if the name looks like a private message."""
    name = table.header[index]
    if len(name) > _MAX_NAME_LENGTH or len(name.split()) > 4 or not name.isprintable():
        return f"number {index + 1}"
    return f'"{name}"'


def _format_column_list(table: Table) -> str:
    return f"Its columns are {', '.join(format_column_name(table, i) for i in range(len(table.header)))}."


def _format_column_selection_hint(table: Table) -> str:
    return f"{_format_column_list(table)} Use --set data.text_column=NAME --set data.label_column=NAME."


def _resolve_columns(table: Table, text_column: str | None, label_column: str | None) -> tuple[int, int]:
    _require_header(table, text_column)
    text_index, label_index = _find_column(table, text_column), _find_column(table, label_column)
    if text_index is not None and text_index == label_index:
        raise InputError(
            f"{table.name}: one column cannot be both text and label. {_format_column_selection_hint(table)}"
        )
    if len(table.header) == 2:
        if label_index is None:
            label_index = (
                min((1, 0), key=lambda i: _count_distinct_values(table.get_column(i)))
                if text_index is None
                else 1 - text_index
            )
        text_index = 1 - label_index
    if text_index is None:
        text_index = _find_column_by_convention(table, TEXT_COLUMN_NAMES, excluded_index=label_index)
    if label_index is None:
        label_index = _find_column_by_convention(table, LABEL_COLUMN_NAMES, excluded_index=text_index)
    if text_index is None or label_index is None:
        raise InputError(
            f"Cannot tell which columns of {table.name} hold the messages and the labels. "
            f"{_format_column_selection_hint(table)}"
        )
    return text_index, label_index


def _find_column_by_convention(
    table: Table, groups: Sequence[frozenset[str]], excluded_index: int | None
) -> int | None:
    """Return the index of the column of `table` that has a conventional name, or None unless exactly one has.

    Only names are used, because values cannot distinguish labels from a flag such as `verified`.

    Args:
        groups: Sets of conventional names, in order of priority. Only the first set with a match counts.
        excluded_index: A column to ignore, or None.
    """
    matches = match_column_names(
        ["" if i == excluded_index else name for i, name in enumerate(table.header)], groups
    )
    return matches[0] if len(matches) == 1 else None


def _require_header(table: Table, text_column: str | None) -> None:
    """Raise `InputError` if the header of `table` seems to be a row of data.

    This check must come first, because other error messages list the column names, which would then reveal a
    message. A header that contains `text_column` or a conventional text column name is accepted.
    """
    # A real header such as `text,spam` can recur among the labels, so a known text column is checked first.
    if not table.may_lack_header or match_column_names(
        table.header, [*TEXT_COLUMN_NAMES, frozenset({normalise_name(text_column or "")})]
    ):
        return
    if any(name in table.get_column(i) for i, name in enumerate(table.header)):
        raise InputError(
            f"{table.name} seems to have no header: a value in its first row recurs below. Read it with "
            "--set data.header=false. If it has one, name the messages with --set data.text_column=NAME."
        )


def _find_column(table: Table, name: str | None) -> int | None:
    if name is None:
        return None
    exact = [i for i, column_name in enumerate(table.header) if column_name == name]
    matches = exact or [
        i for i, column_name in enumerate(table.header) if normalise_name(column_name) == normalise_name(name)
    ]
    if len(matches) != 1:
        raise InputError(
            f'{table.name} has {len(matches) or "no"} columns named "{name}". '
            f"{_format_column_selection_hint(table)}"
        )
    return matches[0]


class _LabelValues:
    """The distinct values of a label column, with their counts, keyed by their normalised spelling.

    Error messages never include a value that is long or occurs only once, because it may be a private
    message.
    """

    def __init__(self, location: str, values: Sequence[str], row_locations: Sequence[str]) -> None:
        keys = [normalise_name(value) for value in values]
        self.location = location
        self.counts = Counter(keys)
        self.spelling = dict(zip(reversed(keys), reversed(values), strict=True))
        self.first_location = dict(zip(reversed(keys), reversed(row_locations), strict=True))

    def infer_positive_keys(self) -> set[str]:
        """Return the normalised labels of the positive class, inferred from the column's values.

        Raises:
            InputError: The values are not 0/1, true/false or of the form "X" and "Not X".
        """
        keys = set(self.counts)
        if keys <= _TRUE | _FALSE:
            return keys & _TRUE
        for key in keys:
            negations = {f"{word}{gap}{key}" for word in ("not", "non", "no") for gap in (" ", "")}
            if len(keys) > 1 and keys - {key} <= negations:
                return {key}
        if len(keys) == 1:
            raise InputError(
                f"{self.location} has one value, {self._format_value_counts()}. Add rows of the other class."
            )
        self._reject_singleton_values()
        raise InputError(
            f"{self.location} has the values {self._format_value_counts()}. "
            "Say which to block with --set data.positive=VALUE, or VALUE,VALUE for several."
        )

    def resolve_positive_keys(self, positive: object) -> set[str]:
        """Return the normalised labels that match `positive`, the user's positive-class label or labels.

        Raises:
            InputError: A label is not in the column, or either class would be empty.
        """
        values = (
            list(map(str, positive))
            if isinstance(positive, list | tuple)
            else self._parse_label_list(str(positive))
        )
        for value in values:
            if not self._find_matching_label_keys([value]):
                has_comma = any("," in key for key in self.counts)
                raise InputError(
                    f'{self.location} has no value "{value}". '
                    f"Set data.positive to some of {self._format_value_counts()}."
                    + """ If one holds a comma, write --set 'data.positive=["a, b", "c"]'."""
                    * has_comma
                )
        self._reject_singleton_values()
        positive_keys = self._find_matching_label_keys(values)
        if not positive_keys or positive_keys == set(self.counts):
            raise InputError(
                f"{self.location} has the values {self._format_value_counts()}, and data.positive blocks "
                f"{'all' if positive_keys else 'none'} of them. "
                "The study needs both safe and blocked messages."
            )
        return positive_keys

    def _find_matching_label_keys(self, values: Sequence[str]) -> set[str]:
        keys = {normalise_name(value) for value in values}
        return set(self.counts) & keys.union(*(group for group in (_TRUE, _FALSE) if keys & group))

    def _parse_label_list(self, text: str) -> list[str]:
        """Split `text` of the form `a,b` or `[a,b]` into labels, unless it is one label with a comma."""
        items = [item.strip().strip("\"'") for item in text.removeprefix("[").removesuffix("]").split(",")]
        if not self._find_matching_label_keys([text]):
            return items
        # Read "2,0" as two labels, unless a label in the file has a comma or no label would remain SAFE.
        is_list = (
            not any("," in value for value in self.spelling.values())
            and all(self._find_matching_label_keys([item]) for item in items)
            and self._find_matching_label_keys(items) != set(self.counts)
        )
        return items if is_list else [text]

    def format_class_name(self, keys: set[str]) -> str:
        """Return a class name that joins the original spellings of the normalised labels `keys` with "or".

        A label that may be a private message is replaced by its location in the file.
        """
        return " or ".join(sorted(self._format_value(key) for key in keys)) or "the other label"

    def _reject_singleton_values(self) -> None:
        """Raise `InputError` if the column has three or more distinct labels and one occurs only once.

        Such a label is probably a typo, which would silently count as the negative class.
        """
        singleton_locations = [self.first_location[key] for key, count in self.counts.items() if count == 1]
        if singleton_locations and len(self.counts) > 2:
            raise InputError(
                f"{self.location} has the values {self._format_value_counts()}. "
                f"The one on {singleton_locations[0]} occurs nowhere else: correct or remove that row."
            )

    def _format_value(self, key: str) -> str:
        value = self.spelling[key]
        if self.counts[key] > 1 and len(value) <= _MAX_NAME_LENGTH and value.isprintable():
            return f'"{value}"'
        return f"another on {self.first_location[key]}"

    def _format_value_counts(self) -> str:
        return ", ".join(f"{self._format_value(key)} ({count})" for key, count in self.counts.most_common())
