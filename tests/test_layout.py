"""The layout rules that import-linter cannot enforce."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import registry
import sealbook
from tests import schedule

PACKAGE = Path(registry.__file__).parent
SQL = re.compile(r"\b(SELECT|INSERT INTO|DELETE FROM|UPDATE \w+ SET|CREATE|DROP|ALTER|PRAGMA|WHERE)\s+\S")


def iter_nodes_outside_db(node_type):
    """Yield (path, node) for each syntax node of `node_type` in the modules outside `db/`."""
    for path in PACKAGE.rglob("*.py"):
        if PACKAGE / "db" not in path.parents:
            nodes = ast.walk(ast.parse(path.read_bytes()))
            yield from (
                (str(path.relative_to(PACKAGE)), node) for node in nodes if isinstance(node, node_type)
            )


def test_only_db_contains_sql_text_except_for_the_example_in_the_help():
    assert [path for path, node in iter_nodes_outside_db(ast.Constant) if SQL.search(str(node.value))] == [
        "cli/commands/sql.py"
    ]


def test_only_db_builds_queries():
    imports = [
        node for _, node in iter_nodes_outside_db(ast.ImportFrom) if str(node.module).startswith("sqlalchemy")
    ]
    assert {alias.name for node in imports for alias in node.names} == {"Connection", "Table"}


def test_only_bulk_uses_the_driver_connection():
    users = [
        path.name
        for path in PACKAGE.rglob("*.py")
        if re.search("(driver|dbapi)_connection", path.read_text())
    ]
    assert users == ["bulk.py"]


def test_sealbook_gives_the_same_objects_as_registry():
    assert set(sealbook.__all__) == {*registry.__all__, "__version__"}
    assert all(getattr(sealbook, name) is getattr(registry, name) for name in registry.__all__)


def test_the_whole_api_imports_without_torch():
    script = "import sys; from sealbook import *; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "registry.job.job" in module_names
    assert not {"torch", "runners", "analyses"} & set(module_names)


def test_no_directory_has_over_30_source_files():
    packages = ("registry", "runners", "analyses", "benchmarks", "tests")
    paths = (path for name in packages for path in (PACKAGE.parent / name).rglob("*.py"))
    [(directory, file_count)] = Counter(path.parent for path in paths).most_common(1)
    assert file_count <= 30, directory


def test_every_path_in_the_schedule_exists():
    paths = [*schedule.SLOW_PATHS, *schedule.EXTENDED_PATHS, *schedule.BACKEND_SPECIFIC_PATHS]
    assert [path for path in paths if not (PACKAGE.parent / path).exists()] == []
