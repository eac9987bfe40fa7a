"""Declaring the tables that a revision creates. They stay as they are when `registry.db.schema` moves on.

A column is written `name:type`, where the type is i(nteger), r(eal) or t(ext), and `?` allows NULL.
"""

from sqlalchemy import BigInteger, Column, Double, Index, MetaData, Table, Text, UniqueConstraint

_TYPES = {"i": BigInteger, "r": Double, "t": Text}
_NAMES = {"uq": "%(table_name)s_%(column_0_N_name)s_key", "pk": "%(table_name)s_pkey"}


class NewTables:
    def __init__(self) -> None:
        self.metadata = MetaData(naming_convention=_NAMES)
        self.scientific_tables: list[Table] = []
        self.output_tables: list[Table] = []

    def plain(
        self, name: str, columns: str, key: tuple[str, ...] = (), rowid: bool = True, **indexes: str
    ) -> Table:
        """A table that no ledger event covers. Each of the `indexes` lists its columns."""
        table = Table(name, self.metadata, sqlite_with_rowid=rowid)
        for column, kind in (entry.split(":") for entry in columns.split()):
            null, in_key = "?" in kind, column in key
            table.append_column(
                Column(column, _TYPES[kind[0]], nullable=null, primary_key=in_key, autoincrement=False)
            )
        for index, names in indexes.items():
            Index(f"{name}_{index}", *(table.c[column] for column in names.split()))
        return table

    def scientific(self, name: str, columns: str, *unique: str, **indexes: str) -> Table:
        """An append-only table, each of whose rows is written by a ledger event."""
        table = self.plain(name, f"event:i seq:i {columns}", ("event", "seq"), False, **indexes)
        for names in unique:
            table.append_constraint(UniqueConstraint(*names.split()))
        self.scientific_tables.append(table)
        return table

    def output(self, name: str, columns: str, *unique: str, by: str = "job_id") -> None:
        """A scientific table that only a job's commit writes."""
        self.output_tables.append(self.scientific(name, f"job_id:i {columns}", *unique, job=by))
