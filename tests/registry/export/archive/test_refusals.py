import json
import random
import stat
import zipfile

import pytest

from registry.db import ledger, schema
from registry.model.states import EventKind
from tests.lab import Lab

RESULTS, EVENTS = "tables/result.jsonl", "tables/event.jsonl"


@pytest.fixture
def archive_members(source_lab):
    with zipfile.ZipFile(source_lab.directory / "whole.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def import_members(lab, members):
    with zipfile.ZipFile(lab.directory / "a.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return lab.call("import", "a.zip")


def assert_refused(lab, result, code, message):
    assert result.code == code and message in result.err, result.text
    assert [path.name for path in lab.directory.iterdir()] == ["a.zip"]


def get_first_file_member(members):
    return next(name for name in members if name.startswith("files/"))


def remove_last_line(content):
    return b"".join(content.splitlines(keepends=True)[:-1])


def build_contents_member(members, **changes):
    return {"contents.json": json.dumps(json.loads(members["contents.json"]) | changes)}


CORRUPTIONS = {
    "a row changed in table result": lambda m: {RESULTS: m[RESULTS].replace(b'"gain"', b'"loss"')},
    "1 row removed from table result": lambda m: {RESULTS: remove_last_line(m[RESULTS])},
    "removed from table opening": lambda m: {"tables/opening.jsonl": None},
    "has been changed": lambda m: {EVENTS: m[EVENTS].replace(b'"freeze"', b'"commit"')},
    "not in the ledger": lambda m: {EVENTS: remove_last_line(m[EVENTS])},
    "does not end at the head": lambda m: build_contents_member(m, head="0" * 64),
    "the wrong type": lambda m: {RESULTS: m[RESULTS].replace(b'"gain"', b"[1]")},
    "has no column": lambda m: {RESULTS: m[RESULTS].replace(b'"labels"', b'"x); DROP TABLE job"')},
    "UNIQUE": lambda m: {RESULTS: m[RESULTS] + m[RESULTS].splitlines()[-1]},
    "stored file": lambda m: {get_first_file_member(m): b"other bytes"},
    "is missing": lambda m: {get_first_file_member(m): None},
    "no row names": lambda m: {"files/" + "0" * 64: b""},
    "no part of a registry": lambda m: {"sitecustomize.py": b""},
    "names no format": lambda m: {"contents.json": b"{}"},
    "is damaged": lambda m: {RESULTS: m[RESULTS][:-20]},
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_a_damaged_archive_is_refused_before_anything_is_written(lab, archive_members, message):
    changed = {
        name: content
        for name, content in (archive_members | CORRUPTIONS[message](archive_members)).items()
        if content is not None
    }
    assert_refused(lab, import_members(lab, changed), 1, message)


def test_missing_outcomes_cannot_be_declared_as_left_out(source_lab, lab, archive_members):
    digest = source_lab.column("SELECT arrays_sha256 FROM mask_outcomes")[0]
    del archive_members[f"files/{digest}"]
    assert_refused(
        lab,
        import_members(lab, archive_members | build_contents_member(archive_members, left_out=[digest])),
        1,
        f"{digest} is missing",
    )


def test_a_truncation_or_a_flipped_bit_is_refused_or_changes_nothing(source_lab, tmp_path):
    original, rng, refusal_count = (source_lab.directory / "whole.zip").read_bytes(), random.Random(0), 0
    for trial in range(24):
        lab, offset = Lab(tmp_path / str(trial)), rng.randrange(len(original))
        flipped = (
            original[:offset] + bytes([original[offset] ^ 1 << rng.randrange(8)]) + original[offset + 1 :]
        )
        (lab.directory / "a.zip").write_bytes(flipped if trial % 6 else original[:offset])
        if (result := lab.call("import", "a.zip")).code:
            assert_refused(lab, result, result.code, "a.zip")
            refusal_count += 1
        else:  # The bit was in a zip field that has no effect, such as a date.
            lab.ok("export", "-o", "b.zip", "--with-data")
            assert (lab.directory / "b.zip").read_bytes() == original
            (lab.directory / "b.zip").unlink()
    assert refusal_count > 12


@pytest.mark.parametrize("name", ["../out", "files/../../out", "..\\out", "{directory}/out", "link"])
def test_path_traversal_is_refused(archive_members, tmp_path, name):
    lab, info = Lab(tmp_path / "lab"), zipfile.ZipInfo(name.format(directory=tmp_path))
    info.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    assert_refused(lab, import_members(lab, archive_members | {info: b".."}), 3, "leads outside")
    assert not (tmp_path / "out").exists()


def test_path_traversal_is_refused_in_a_valid_ledger_too(lab, tmp_path_factory):
    author = Lab(tmp_path_factory.mktemp("author"))
    with author.open_registry() as registry, registry.db.write() as connection:
        row = {"source_sha256": "0", "path": "../out.py", "sha256": registry.store.put(b"")}
        ledger.append_event(connection, EventKind.REGISTER, "x", {schema.source_file: [row]})
    author.ok("export", "-o", lab.directory / "a.zip")
    assert_refused(lab, lab.call("import", "a.zip"), 3, "leads outside")


@pytest.mark.parametrize("change", [{"format": 2}, {"schema": "9999"}])
def test_a_newer_archive_asks_for_the_newer_release(lab, archive_members, change):
    assert_refused(
        lab,
        import_members(lab, archive_members | build_contents_member(archive_members, **change)),
        2,
        "newer Sealbook",
    )


def test_an_archive_from_before_a_column_was_added_is_read(lab, archive_members):
    lines = [json.loads(line) for line in archive_members["tables/study_version.jsonl"].splitlines()]
    column_index = lines[0].index("amendment")
    old_table = "".join(json.dumps(line[:column_index] + line[column_index + 1 :]) + "\n" for line in lines)
    assert import_members(lab, archive_members | {"tables/study_version.jsonl": old_table}).code == 0
    lab.ok("audit")


def test_a_file_that_is_not_an_archive_is_not_reported_as_damaged(lab):
    assert "Cannot read a.zip" in lab.call("import", "a.zip").err
    lab.write("a.zip", "name = 'a protocol'")
    assert_refused(lab, lab.call("import", "a.zip"), 2, "not a Sealbook archive")
    assert_refused(lab, import_members(lab, {"paper.tex": b""}), 2, "not a Sealbook archive")


def test_only_an_empty_registry_takes_an_import(source_lab, any_lab):
    any_lab.ok("budget", "set", "cloud", "--cap", "1", "--hourly", "1")
    result = any_lab.call("import", source_lab.directory / "whole.zip")
    assert result.code == 3 and "holds a registry already" in result.err
    assert any_lab.sql("SELECT * FROM studies") == [] and not list(any_lab.store.glob("??"))


def test_an_import_that_fails_halfway_leaves_no_registry(source_lab, any_lab, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(
            "registry.store.store.Store.add_registry", raise_interrupt
        )  # the last step before the commit
        assert any_lab.call("import", source_lab.directory / "whole.zip").code != 0
    assert "There is no registry" in any_lab.call("status").err
    any_lab.ok("import", source_lab.directory / "whole.zip")
    any_lab.ok("audit")
