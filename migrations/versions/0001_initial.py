"""The first schema: tables, the triggers that guard them, and the public views."""

from collections.abc import Iterator

from registry.migrations import apply
from registry.migrations.initial import tables, triggers, views

revision = "0001"
down_revision = None


def definitions(dialect: str) -> Iterator[str]:
    yield from views.statements(dialect)
    yield from triggers.statements(dialect)


def upgrade() -> None:
    apply.create(tables.new, definitions)
