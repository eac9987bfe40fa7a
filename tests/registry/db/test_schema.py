import hashlib
import shutil
import sys
from importlib import import_module
from importlib.resources import files

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, select

from registry.db import schema, views
from registry.db.engine import revisions
from registry.migrations import versions
from tests.registry.audit.test_tampering import list_failed_checks

MASK_COLUMNS = (
    "study version arm seed endpoint split scope mask bits n coverage accuracy ce harmed repaired reference "
    "macs"
)
DOCUMENTED_COLUMNS = {
    "jobs": "study version stage job_id params status attempts host device seconds source_sha256",
    "metrics": "study version stage job_id arm seed name step value kind",
    "checkpoints": "study version arm seed endpoint epoch sha256",
    "mask_outcomes": MASK_COLUMNS,
    "class_outcomes": f"{MASK_COLUMNS} label",
    "policies": "study version name arm seed endpoint spec freeze_sha256",
    "policy_outcomes": "study version name arm seed endpoint split n coverage accuracy harmed repaired cost",
    "results": "study version result_id name labels estimate low high n standing reasons",
    "openings": "study version split freeze_sha256 opened_at",
    "spend": "budget cap guard reserved metered",
}


def test_the_migrated_schema_equals_the_models(empty_lab):
    with empty_lab.open_registry() as registry, registry.db.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": revisions.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        for table in schema.metadata.tables.values():
            assert [c["name"] for c in inspect(connection).get_columns(table.name)] == table.columns.keys()


def test_the_list_of_revisions_matches_the_scripts():
    scripts = ScriptDirectory(str(files("registry.migrations")))
    assert [script.revision for script in scripts.walk_revisions()][::-1] == revisions.list_known_revisions()


def test_every_table_is_under_the_ledger_or_known_to_be_scratch():
    assert set(schema.metadata.tables.values()) == {
        schema.event,
        *schema.SCIENTIFIC_TABLES,
        *schema.SCRATCH_TABLES,
    }
    assert [table.name for table in schema.SCRATCH_TABLES] == [
        "setting",
        "lease",
        "live_metric",
        "live_output",
    ]


def test_the_views_have_the_documented_columns(empty_lab):
    with empty_lab.open_registry():
        for view, columns in DOCUMENTED_COLUMNS.items():
            assert empty_lab.sql(f"SELECT {', '.join(columns.split())} FROM {view}") == []


def test_the_views_that_queries_use_have_those_columns(empty_lab):
    with empty_lab.open_registry() as registry, registry.db.read() as connection:
        for view in (*views.DECLARED_VIEWS, views.metrics, views.certificates, views.certified_risks):
            assert list(connection.execute(select(view)).keys()) == view.columns.keys()


@pytest.mark.parametrize(
    ("dialect", "expected_sha256"),
    [
        ("sqlite", "eccd67cd796e1c81e9aa411c5002007e3ac822eaa7a519d5c8ecca6263a488ca"),
        ("postgresql", "47ef82ac6a6eff8d2bbae1d30ed5d1c46873df85d7a6b4592b26dbc54bf03aea"),
    ],
)
def test_the_first_revision_makes_the_triggers_and_views_that_it_made_in_release_1(dialect, expected_sha256):
    statements = import_module("registry.migrations.versions.0001_initial").definitions(dialect)
    assert hashlib.sha256("\n".join(statements).encode()).hexdigest() == expected_sha256


NEXT_REVISION = """
import pathlib
from registry.migrations import apply, triggers, views
from registry.migrations.tables import NewTables

revision, down_revision = "9000", "{newest}"
new = NewTables()
new.output("remark", "words:t")

def definitions(dialect):
    yield from triggers.for_tables(new, dialect, {{}})
    yield "CREATE VIEW remarks AS " + views.of_output("remark", "o.words")
    yield "DROP VIEW sources"
    yield "CREATE VIEW sources AS SELECT source_sha256, path, sha256, seq FROM source_file"
    yield "DROP VIEW timings"
    yield "ALTER TABLE result ADD COLUMN unit text"

def upgrade():
    apply.create(new, definitions)
    if pathlib.Path({broken!r}).exists():
        apply.create(NewTables(), lambda _: ["SELECT nothing"])
"""


@pytest.fixture
def next_release(monkeypatch, tmp_path):
    """Adds one file, the revision 9000. Its last statement fails while the file `broken` exists."""
    scripts = tmp_path / "scripts"
    shutil.copytree(str(files("registry.migrations")), scripts)
    script = NEXT_REVISION.format(newest=revisions.get_latest_revision(), broken=str(tmp_path / "broken"))
    (scripts / "versions" / "9000_next.py").write_text(script)
    yield lambda: monkeypatch.setattr(versions, "__path__", [str(scripts / "versions")])
    sys.modules.pop("registry.migrations.versions.9000_next", None)


def test_the_audit_derives_the_triggers_and_views_from_the_revisions(study, next_release):
    study.ok("run", "toy.toml")
    next_release()
    study.ok("upgrade")
    assert list_failed_checks(study) == []  # though `sources` is redefined, and `timings` is gone
    with study.client() as client:
        client.execute("DROP TRIGGER remark_insert" + " ON remark" * study.is_postgres)
        assert [row["problem"] for row in list_failed_checks(study)] == [
            "trigger remark_insert is missing or disabled"
        ]
        client.execute("DROP VIEW remarks")
    assert [row["problem"] for row in list_failed_checks(study)] == ["table or view remarks is missing"]


def test_a_failed_upgrade_leaves_the_old_revision_intact_and_a_rerun_works(study, next_release, monkeypatch):
    study.ok("run", "toy.toml", "--open")
    head, old = study.json("audit")[0]["head"], revisions.get_latest_revision()
    next_release()
    too_old = study.call("results", "toy")
    assert (too_old.code, f"older schema {old}" in too_old.err, "sealbook upgrade" in too_old.err) == (
        2,
        True,
        True,
    )

    broken = study.write("broken", "")
    assert study.call("upgrade").code == 1
    with study.client() as client:
        assert client.execute("SELECT version_num FROM sealbook_revision").fetchall() == [(old,)]
        assert "unit" not in [column[0] for column in client.execute("SELECT * FROM result").description]

    broken.unlink()
    assert f"Upgraded {old} to 9000" in study.ok("upgrade")
    study.ok("audit", "--head", head)
    assert "nothing to do" in study.ok("upgrade")

    monkeypatch.undo()
    for command in ("status", "upgrade"):
        too_new = study.call(command)
        assert (too_new.code, "newer Sealbook" in too_new.err) == (2, True)
