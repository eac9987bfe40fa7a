"""Helpers for the query modules, mainly to select the fields of a dataclass and to read rows as instances."""

from collections.abc import Collection
from dataclasses import fields
from enum import StrEnum
from typing import TYPE_CHECKING, Any, get_args

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    FromClause,
    Select,
    Table,
    Text,
    TypeDecorator,
    bindparam,
    case,
    false,
    func,
    select,
    true,
    type_coerce,
)

from registry.errors import CheckError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


type Query = Select[*tuple[Any, ...]]


def select_fields[T: "DataclassInstance"](
    row_type: type[T], source: FromClause, /, **overrides: ColumnElement[Any]
) -> Query:
    """Build a SELECT from `source` with one column for each field of the dataclass `row_type`.

    Each column comes from `overrides` if that has the field's name, and otherwise from `source`. A field
    annotated as `bool` or as a `StrEnum` is converted to that type when it is read.
    """
    columns = [
        _coerce_to_field_type(
            overrides[field.name] if field.name in overrides else source.c[field.name], field.type
        ).label(field.name)
        for field in fields(row_type)
    ]
    return select(*columns).select_from(source)


def fetch_all[T: "DataclassInstance"](
    row_type: type[T], connection: Connection, query: Executable, /, **params: object
) -> list[T]:
    """Execute `query` with `params`, and return every row as a `row_type` instance."""
    return [row_type(*row) for row in connection.execute(query, params).all()]


def fetch_first[T: "DataclassInstance"](
    row_type: type[T], connection: Connection, query: Executable, /, **params: object
) -> T | None:
    """Execute `query` with `params`, and return the first row as a `row_type` instance, or None if empty."""
    row = connection.execute(query, params).first()
    return None if row is None else row_type(*row)


def fetch_one[T: "DataclassInstance"](
    row_type: type[T], connection: Connection, query: Executable, /, **params: object
) -> T:
    """Execute `query` with `params`, and return its row as a `row_type`. There must be exactly one."""
    return row_type(*connection.execute(query, params).one())


def fetch_scalar[V: (int, str)](value_type: type[V], connection: Connection, query: Query) -> V | None:
    """Return the first column of the first row of `query` as `value_type`, or None for NULL or no row."""
    value = connection.scalar(query)
    return None if value is None else value_type(value)


def has_rows(connection: Connection, query: Query) -> bool:
    """Return whether `query` yields at least one row."""
    return connection.execute(query.limit(1)).first() is not None


def build_id_filter(column: ColumnElement[Any], ids: Collection[int]) -> ColumnElement[bool]:
    """Build the SQL condition `column IN ids`, for any number of integer IDs.

    The IDs are rendered as literals, since both databases limit the number of parameters in a statement.
    """
    if len(ids) <= 1:
        return column == next(iter(ids)) if ids else false()
    return column.in_(bindparam(None, list(ids), BigInteger, expanding=True, literal_execute=True))


def build_count_aggregate(condition: ColumnElement[bool]) -> ColumnElement[int]:
    """Build a SQL aggregate that counts the rows for which `condition` is true."""
    return func.count(case((condition, 1)))


def get_next_id(connection: Connection, table: Table) -> int:
    """Return the highest `id` in `table` plus one. Call it inside a write transaction.

    This is used instead of a database sequence so that SQLite and Postgres assign the same IDs.
    """
    return (connection.scalar(select(func.max(table.c.id))) or 0) + 1


def _coerce_to_field_type(column: ColumnElement[Any], annotation: Any) -> ColumnElement[Any]:
    if annotation is bool:
        return column != 0
    for option in (annotation, *get_args(annotation)):
        if isinstance(option, type) and issubclass(option, StrEnum):
            return type_coerce(column, _TextAsEnum(option))
    return column


class _TextAsEnum(TypeDecorator[StrEnum]):
    impl = Text
    cache_ok = True

    def __init__(self, enum: type[StrEnum]) -> None:
        super().__init__()
        self.enum = enum

    def process_result_value(self, value: Any, dialect: object) -> StrEnum | None:
        """Convert stored text to a member of the enum. Raises `CheckError` if it is not one of its values."""
        try:
            return None if value is None else self.enum(value)
        except ValueError:
            raise CheckError(
                f"the registry holds {value!r:.50} where Sealbook never writes it.\n"
                "`sealbook audit` lists all the damage."
            ) from None


def build_before_event_filter(table: Table, event_id: int | None) -> ColumnElement[bool]:
    """Build a condition for the rows of `table` written before event `event_id` (all rows if None)."""
    return true() if event_id is None else table.c.event < event_id
