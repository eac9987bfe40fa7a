import json
import sqlite3
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry.db import ledger, schema
from registry.model.states import EventKind
from tests.lab import Lab
from tests.registry import toy
from tests.registry.conftest import populate_every_table


def run_audit(lab):
    return {row["check"]: row for row in lab.json("audit")}


def get_stored_path(lab, digest):
    return lab.store / digest[:2] / digest


def test_sqlite_to_postgres_to_sqlite_keeps_the_head_and_a_clean_audit(postgres, tmp_path):
    source = populate_every_table(Lab(tmp_path / "source"))
    source.ok("export", "-o", "whole.zip", "--with-data")
    middle, end = Lab(tmp_path / "middle", postgres.create()), Lab(tmp_path / "end")
    middle.ok("import", source.directory / "whole.zip")
    middle.ok("export", "-o", tmp_path / "again.zip", "--with-data")
    end.ok("import", tmp_path / "again.zip")

    assert (tmp_path / "again.zip").read_bytes() == (source.directory / "whole.zip").read_bytes()
    head = source.column("SELECT sha256 FROM events ORDER BY event_id")[-1]
    for lab in (middle, end):
        assert {(row["ok"], row["skipped"], row["head"]) for row in run_audit(lab).values()} == {
            (True, None, head),
            (True, "1 file of weights, given up by `gc --weights spent`", head),
        }
        assert toy.read_deterministic_rows(lab) == toy.read_deterministic_rows(source)


@settings(max_examples=5)
@given(
    st.text(st.characters(codec="utf-8", min_codepoint=1)),
    st.floats(0, allow_infinity=False),
    st.integers(0, 2**63 - 1),
)
def test_any_text_and_number_survives_both_databases(postgres, tmp_path_factory, name, real, integer):
    directory = tmp_path_factory.mktemp("values")
    first, second = Lab(directory / "first"), Lab(directory / "second", postgres.create())
    row = {"name": name, "cap": integer, "guard": 0, "hourly": 0, "allowance": real}
    with first.open_registry() as registry, registry.db.write() as connection:
        ledger.append_event(connection, EventKind.BUDGET, name, {schema.budget: [row] * 101})
    first.ok("export", "-o", directory / "a.zip")
    second.ok("import", directory / "a.zip")
    assert second.sql("SELECT DISTINCT name, cap, guard, hourly, allowance FROM budget") == [row]
    for count in (1, 101):  # as literals, and by COPY
        with second.open_registry() as registry, registry.db.write() as connection:
            ledger.append_event(connection, EventKind.BUDGET, name, {schema.budget: [row] * count})
    second.ok("audit")


def test_an_imported_registry_is_append_only_and_runs_further_studies(source_lab, any_lab, inline_jobs):
    any_lab.ok("import", source_lab.directory / "whole.zip")
    with any_lab.client() as client, pytest.raises(Exception, match="append-only"):
        client.execute("UPDATE result SET estimate = 1")
    assert "Jobs: 0 run" in toy.write_study(any_lab, certified=True).ok("run", "toy.toml", "--open")
    any_lab.ok("run", "toy.toml", "--as", "again", "--open")
    assert toy.get_standings(any_lab, "again")["gain"] == ("exploratory", "examples opened 1 time before")


def test_data_is_excluded_by_default_and_weights_on_request(source_lab):
    data = {
        digest
        for row in source_lab.sql("SELECT sha256, digests_sha256 FROM split")
        for digest in row.values()
    }
    weights = set(source_lab.column("SELECT sha256 FROM checkpoints"))
    source_lab.ok("export", "-o", "usual.zip")
    all_digests = {path.name for path in source_lab.store.glob("??/*")}
    for name, absent in {"whole": set(), "usual": data, "slim": data | weights}.items():
        with zipfile.ZipFile(source_lab.directory / f"{name}.zip") as archive:
            assert {
                n.removeprefix("files/") for n in archive.namelist() if "files/" in n
            } == all_digests - absent


def test_the_audit_names_what_was_left_out_and_still_finds_real_damage(source_lab, any_lab):
    any_lab.ok("import", source_lab.directory / "slim.zip")
    checks = run_audit(any_lab)
    assert checks["Stored files"]["skipped"].startswith("8 files of data and 4 files of weights")
    assert checks["Outcomes"]["checked"] == run_audit(source_lab)["Outcomes"]["checked"] > 0
    any_lab.ok("results", "toy")
    any_lab.ok("report", "toy", "-o", "page.html")
    assert "Left out: 8 files of data and 4 files" in any_lab.ok("export", "-o", "again.zip", "--with-data")

    digest = any_lab.column("SELECT arrays_sha256 FROM mask_outcomes")[0]
    get_stored_path(any_lab, digest).unlink()
    (any_lab.store / "left-out" / digest).touch()  # outcomes are never left out, whatever the store claims
    assert any_lab.call("audit").code == 1


def test_a_run_with_the_data_restores_it(source_lab, lab, inline_jobs):
    lab.ok("import", source_lab.directory / "slim.zip")
    assert "Restored the splits" in toy.write_study(lab, certified=True).ok("run", "toy.toml")
    assert run_audit(lab)["Stored files"]["skipped"].startswith("4 files of weights,")
    get_stored_path(lab, lab.column("SELECT sha256 FROM splits")[0]).unlink()
    assert lab.call("audit").code == 1


def test_a_study_is_not_opened_without_the_weights_it_will_need(lab, tmp_path, inline_jobs):
    toy.write_study(lab).ok("run", "toy.toml")
    lab.ok("export", "-o", "slim.zip", "--without-weights")
    other = toy.write_study(Lab(tmp_path / "other"))
    other.ok("import", lab.directory / "slim.zip")
    result = other.call("run", "toy.toml", "--open")
    assert result.code == 3 and "4 files of weights, left out" in result.err
    assert other.sql("SELECT * FROM openings") == []


def test_importing_and_auditing_run_no_stored_code(lab, tmp_path, inline_jobs):
    toy.write_study(lab)
    for name in ("data.py", "model.py"):
        lab.write(
            name, f"open({str(tmp_path / 'ran')!r}, 'w').close()\n" + (lab.directory / name).read_text()
        )
    lab.ok("run", "toy.toml", "--open")
    lab.ok("export", "-o", "a.zip", "--with-data")
    (tmp_path / "ran").unlink()
    reviewer = Lab(tmp_path / "reviewer")
    reviewer.ok("import", lab.directory / "a.zip")
    reviewer.ok("audit")
    assert not (tmp_path / "ran").exists()


def test_an_archive_holds_neither_the_password_nor_the_address_of_the_store(postgres, tmp_path, inline_jobs):
    lab = toy.write_study(Lab(tmp_path, postgres.create().replace("sealbook@", "sealbook:canary-7Q@")))
    lab.ok("run", "toy.toml", "--open")
    lab.ok("export", "-o", "a.zip", "--with-data")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
        assert json.loads(archive.read("contents.json"))["format"] == 1
    assert b"gain" in content and b"canary" not in content and str(lab.store).encode() not in content


def test_a_damaged_registry_is_not_exported_and_no_other_file_is_overwritten(source_lab, lab):
    lab.ok("import", source_lab.directory / "whole.zip")
    assert lab.call("export", "-o", lab.db).code == 2
    lab.ok("export", "-o", "earlier.zip")
    earlier = (lab.directory / "earlier.zip").read_bytes()
    assert lab.call("export", "-o", "earlier.zip", "--without-weights").code == 2
    assert (lab.directory / "earlier.zip").read_bytes() == earlier
    get_stored_path(lab, lab.column("SELECT sha256 FROM checkpoints")[0]).write_bytes(b"")
    assert "has been changed" in lab.call("export", "-o", "out/a.zip").err
    with sqlite3.connect(lab.db) as client:
        client.executescript("DROP TRIGGER result_update; UPDATE result SET estimate = 1")
    assert "table result" in lab.call("export", "-o", "out/a.zip", "--without-weights").err
    assert not list((lab.directory / "out").iterdir())
