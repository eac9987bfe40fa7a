"""Export of a study's per-example scores and predictions as one Parquet or CSV table.

To limit memory use, only one stored file and one group of rows are loaded at a time.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from registry.db import views
from registry.db.outputs.rows import list_per_example_array_refs
from registry.display import escape_formula
from registry.errors import InputError, suggest_name
from registry.export.destination import require_suffix, write_output_file_atomically
from registry.formats.arrays import Arrays
from registry.handle import Registry
from registry.job import kinds
from registry.views.reader import Reader

SUFFIXES = (".parquet", ".csv")
ROW_GROUP_SIZE = 250_000
_STRING, _INT64, _FLOAT64, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
SCHEMA = pa.schema(
    {
        **{
            "study": _STRING,
            "stage": _STRING,
            "job_id": _INT64,
            "arm": _STRING,
            "seed": _INT64,
            "endpoint": _STRING,
        },
        **{"split": _STRING, "policy": _STRING, "scope": _STRING, "mask": _INT64, "macs": _INT64},
        **{"example": _INT64, "label": _INT64, "prediction": _INT64, "correct": _BOOL, "ce": _FLOAT64},
        **{"cost": _FLOAT64, "reference": _STRING, "reference_prediction": _INT64},
        **{"harmed": _BOOL, "repaired": _BOOL, "score": _STRING, "value": _FLOAT64, "text": _STRING},
    }
)


def export_examples(
    registry: Registry, study: str, path: Path, *, split: str | None, stage: str | None
) -> int:
    """Write the per-example scores and predictions of `study` to the file `path`, and return the row count.

    Args:
        path: A Parquet or CSV file.
        split: The only data split to include, or None for all.
        stage: The only stage to include, or None for all.

    Raises:
        InputError: The suffix of `path` is unsupported, or no outcome matches `split` and `stage`.
    """
    as_csv = require_suffix(path, *SUFFIXES) == ".csv"
    outcomes = _select_outcomes(registry, study, {"split": split, "stage": stage})
    if as_csv:
        outcomes = [{name: escape_formula(value) for name, value in row.items()} for row in outcomes]
    row_count = 0
    with (
        write_output_file_atomically(path) as partial_path,
        _open_table_writer(partial_path, as_csv) as writer,
    ):
        for table in _generate_row_groups(Reader(registry), outcomes, as_csv):
            writer.write_table(table)
            row_count += len(table)
    return row_count


def _select_outcomes(registry: Registry, study: str, filters: dict[str, str | None]) -> list[dict[str, Any]]:
    sources = {
        views.declare_output_view(name, kind.table): kind.examples
        for name, kind in kinds.BY_VIEW.items()
        if kind.examples
    }
    with registry.db.read() as connection:
        outcomes = [vars(outcome) for outcome in list_per_example_array_refs(connection, study, sources)]
    if not outcomes:
        raise InputError(
            f"{study} has no per-example outcomes yet. Stages record them with job.scores, "
            "job.policy_outcome or job.mask_outcomes, and held-out ones follow the opening."
        )
    for column, requested_value in filters.items():
        available_values = {row[column] for row in outcomes}
        if requested_value is not None and requested_value not in available_values:
            raise InputError(
                f'{study} has no such outcomes for the {column} "{requested_value}". '
                f"{suggest_name(requested_value, available_values)}"
            )
        outcomes = [row for row in outcomes if requested_value in (None, row[column])]
    return outcomes


def _open_table_writer(file: Path, as_csv: bool) -> Any:
    if as_csv:
        return pyarrow.csv.CSVWriter(str(file), SCHEMA)
    return pyarrow.parquet.ParquetWriter(str(file), SCHEMA, compression="zstd")


def _generate_row_groups(reader: Reader, outcomes: list[dict[str, Any]], as_csv: bool) -> Iterator[Any]:
    load_arrays = lru_cache(maxsize=1)(reader.arrays)  # the masks of one sweep share a file
    batches, row_count = [], 0
    for i, row in enumerate(outcomes, start=1):
        arrays = load_arrays(row["arrays_sha256"])
        columns = (
            _build_outcome_columns(row, arrays)
            if row["score"] is None
            else _build_score_columns(arrays["values"], as_csv)
        )
        batches.append(_build_record_batch(row, columns))
        row_count += len(batches[-1])
        if row_count >= ROW_GROUP_SIZE or i == len(outcomes):
            yield pa.Table.from_batches(batches)
            batches, row_count = [], 0


def _build_score_columns(values: NDArray[Any], as_csv: bool) -> dict[str, Any]:
    if values.dtype != object:
        return {"value": pa.array(values.astype(np.float64))}
    texts = (text.encode(errors="replace").decode() for text in values)  # Arrow refuses a lone surrogate
    return {"text": pa.array(map(escape_formula, texts) if as_csv else texts, _STRING)}


def _build_outcome_columns(row: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    is_policy = row["mask"] is None
    index = slice(None) if is_policy else arrays["masks"].tolist().index(row["mask"])
    labels, predictions = arrays["labels"], arrays["predictions"][index]
    abstained, correct = predictions < 0, predictions == labels
    columns = {
        "label": pa.array(labels),
        "prediction": pa.array(predictions, mask=abstained),
        "correct": pa.array(correct, mask=abstained),
    }
    if "ce" in arrays:
        columns["ce"] = pa.array(arrays["ce"][index], mask=abstained)
    if is_policy:
        columns["cost"] = pa.array(arrays["cost"])
    if (reference := arrays.get("reference")) is not None:
        columns["reference_prediction"] = pa.array(reference, mask=reference < 0)
        columns["harmed"] = pa.array((reference == labels) & ~correct)
        columns["repaired"] = pa.array((reference != labels) & correct)
    return columns


def _build_record_batch(row: dict[str, Any], columns: dict[str, Any]) -> Any:
    row_count = len(next(iter(columns.values())))
    columns["example"] = pa.array(np.arange(row_count))
    arrays = [
        columns[field.name].cast(field.type)
        if field.name in columns
        else pa.repeat(pa.scalar(row.get(field.name), field.type), row_count)
        for field in SCHEMA
    ]
    return pa.record_batch(arrays, schema=SCHEMA)
