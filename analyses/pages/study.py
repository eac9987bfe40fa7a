"""Query, group and chart one study's rows for its report section."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sealbook import Arrays, CheckError, Reader, SealedError, Series

type Row = dict[str, Any]


@dataclass(frozen=True)
class StudyReader:
    """A read-only view of a registry that is restricted to one study's rows and stored arrays.

    Attributes:
        reader: The connection to the registry.
        name: The name of the study.
    """

    reader: Reader
    name: str

    def query_rows(self, view: str, columns: str = "*", **filters: Any) -> list[Row]:
        """Return `columns` of this study's rows in `view` whose values equal the keyword `filters`."""
        conditions = "".join(f" AND {column} = :{column}" for column in filters)
        query = f"SELECT {columns} FROM {view} WHERE study = :study{conditions}"
        return self.reader.sql(query, study=self.name, **filters)

    def query_results(self, name: str, **filters: Any) -> list[Row]:
        """Return the results called `name` in the order written, with each label as a column."""
        rows = self.query_rows(
            "results", "result_id, labels, estimate, low, high, by_seed", name=name, **filters
        )
        return [json.loads(row["labels"]) | row for row in sorted(rows, key=lambda row: row["result_id"])]

    def load_artifact(self, stage: str, name: str, **filters: Any) -> Arrays | None:
        """Return the arrays that `stage` saved as `name`, or None if there are none."""
        matches = self.query_rows("artifacts", "sha256", stage=stage, name=name, **filters)
        return self.reader.arrays(matches[0]["sha256"]) if matches else None

    def load_split(self, name: str) -> Arrays | None:
        """Return the examples of the split `name`, or None if they cannot be read.

        That happens if the study was imported from an archive without the split, or if another study holds
        the split out.
        """
        try:
            return self.reader.arrays(self.query_rows("splits", "sha256", split=name)[0]["sha256"])
        except CheckError:  # the audit has passed, so an imported archive left the split out
            return None
        except SealedError:  # another study holds out the split that this one rehearsed on
            return None

    def describe_hardware(self, stage: str) -> str:
        """Return the distinct hardware descriptions of the timings of `stage`, joined by semicolons."""
        return "; ".join(
            sorted({row["hardware"] for row in self.query_rows("timings", "hardware", stage=stage)})
        )


def group_rows(rows: Iterable[Row], *columns: str) -> dict[Any, list[Row]]:
    """Group rows by one column's value, or by a tuple of several, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        key = tuple(row[column] for column in columns)
        groups[key if columns[1:] else key[0]].append(row)
    return dict(groups)


def scale_column(rows: Sequence[Row], column: str, factor: float = 1) -> list[float | None]:
    """Return the value of `column` in each of `rows` times `factor`, keeping None."""
    return [None if row[column] is None else factor * row[column] for row in rows]


def build_interval_series(label: str, rows: Sequence[Row], names: Sequence[str], factor: float = 1) -> Series:
    """Return a chart series of the estimates and confidence intervals in `rows`, multiplied by `factor`.

    Args:
        label: The series' name in the legend.
        names: The category of each row on the vertical axis.
    """
    low, high = (scale_column(rows, end, factor) for end in ("low", "high"))
    return Series(label, scale_column(rows, "estimate", factor), names, low=low, high=high)
