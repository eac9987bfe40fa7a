"""What Sealbook 0.3 changes in the schema. No stored row changes."""

from collections.abc import Iterator
from importlib import import_module

from registry.migrations import apply
from registry.migrations.tables import NewTables

revision = "0003"
down_revision = "0002"

# Postgres raises an error where a product underflows.
_TOLERANCE = "CASE WHEN abs(o.estimate) < 1e-290 THEN 0 ELSE 1e-12 * abs(o.estimate) END"
_NO_PREDICTION = "CASE WHEN o.predicted IS NULL THEN NULL"


def _build_results_query(dialect: str) -> str:
    """Return the query of revision 0002, with the verdict for results that are marked incomplete."""
    previous: str = import_module("registry.migrations.versions.0002_release_0_2")._results(dialect)
    query = previous.replace(_NO_PREDICTION, f"{_NO_PREDICTION} WHEN o.incomplete = 1 THEN 'incomplete'")
    return query.replace("1e-12 * abs(o.estimate)", _TOLERANCE)


def definitions(dialect: str) -> Iterator[str]:
    # Replacing a view keeps the rights granted on it, and any views of the user's that rest on it.
    if dialect == "postgresql":
        yield f"CREATE OR REPLACE VIEW results AS {_build_results_query(dialect)}"
    else:
        yield from ("DROP VIEW results", f"CREATE VIEW results AS {_build_results_query(dialect)}")


def upgrade() -> None:
    apply.execute(["ALTER TABLE result ADD COLUMN incomplete BIGINT"])
    apply.create(NewTables(), definitions)
