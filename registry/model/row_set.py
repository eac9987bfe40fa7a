"""`RowSet`: the tabular result of a user's query or of a command."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RowSet:
    """A table of values: column names, and rows with one value for each column."""

    columns: list[str]
    rows: Iterable[tuple[Any, ...]]

    @classmethod
    def from_objects(cls, items: Iterable[object], columns: Sequence[str]) -> "RowSet":
        """Build a table with one row for each of `items`, from the attributes that `columns` names."""
        return cls(list(columns), [tuple(getattr(item, name) for name in columns) for item in items])

    def to_dicts(self) -> Iterator[dict[str, Any]]:
        """Iterate over the rows as dicts, keyed by column name."""
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows)
