"""Splits whose examples are files."""

import hashlib
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry.errors import InputError
from registry.formats import arrays
from registry.model.data import Files, Split
from registry.project import hash_cache, split_files
from registry.project.startup.sealbook_journal import SplitFiles
from tests.lab import Lab
from tests.registry import projects
from tests.registry.projects import get_audited_standing, get_read_kinds

LOADER = """
from pathlib import Path
import sealbook

def load(path="images"):
    paths = {name: sorted(Path(path, name).iterdir()) for name in ("train", "validation", "test")}
    labels = {name: [int(file.read_text()[-1]) % 2 for file in files] for name, files in paths.items()}
    return {name: {"image": sealbook.Files(files), "y": labels[name]} for name, files in paths.items()}
"""
NO_CAVEATS = ("confirmatory", None, None)


def build_split_read_code(name):
    return f'value = sum(len(Path(path).read_bytes()) for path in job.split("{name}")["image"])\n'


def build_direct_read_code(name, directory="images"):
    return f'value = sum(len(path.read_bytes()) for path in Path("{directory}/{name}").iterdir())\n'


READ_TRAIN_FILES, READ_TEST_FILES = build_split_read_code("train"), build_split_read_code("test")


def write_image_project(lab, train=READ_TRAIN_FILES, evaluate=READ_TEST_FILES):
    projects.write_project(lab, train, evaluate)
    lab.write("data.py", LOADER)
    for name in ("train", "validation", "test"):
        (lab.directory / "images" / name).mkdir(parents=True, exist_ok=True)
        for n in range(6):
            (lab.directory / "images" / name / f"{name}-secret-{n}.img").write_text(f"\0pixels of {name} {n}")
    return lab.directory / "images"


def get_latest_version(lab):
    return lab.column("SELECT max(version) FROM studies")[0]


def normalize_output(result):
    return " ".join(result.text.split())


def test_stages_read_split_files_without_a_warning_and_without_storing_them(lab):
    write_image_project(lab)
    assert "Warning" not in normalize_output(lab.call("run", "p.toml", "--rehearse", "test=validation"))
    lab.ok("run", "p", "--open")
    assert projects.list_logged_values(lab) == [6 * len("\0pixels of train 0")]
    assert get_audited_standing(lab) == NO_CAVEATS
    assert not [
        path for stage in ("train", "evaluate") for path in get_read_kinds(lab, stage) if "images" in path
    ]
    stored_bytes = b"".join(
        path.read_bytes() for path in (lab.directory / ".sealbook").rglob("*") if path.is_file()
    )
    assert b"pixels of" not in stored_bytes
    assert b"secret" not in stored_bytes


def test_one_image_under_two_names_is_an_overlap(lab):
    images = write_image_project(lab)
    shutil.copy(images / "train/train-secret-3.img", images / "test/another.img")
    lab.ok("run", "p.toml", "--open")
    assert get_audited_standing(lab)[0] == "exploratory"
    assert "same example" in normalize_output(lab.call("overlap", "p"))


def test_renamed_and_shuffled_files_have_still_been_opened(lab):
    images = write_image_project(lab)
    lab.ok("run", "p.toml", "--open")
    for n, path in enumerate(sorted((images / "test").iterdir())[1:]):
        path.rename(path.with_name(f"{9 - n}.img"))
    lab.ok("run", "p.toml", "--as", "again", "--open")
    standing, reasons, _ = get_audited_standing(lab, "again")
    assert standing == "exploratory"
    assert "opened" in reasons


def test_an_edited_file_is_changed_data_and_a_moved_directory_is_not(lab):
    images = write_image_project(lab)
    lab.ok("run", "p.toml", "--data", "images")
    moved_directory = images.rename(lab.directory / "moved")
    lab.ok("run", "p.toml", "--data", "moved", "--rehearse", "test=validation")
    assert get_latest_version(lab) == 1
    (moved_directory / "train/train-secret-0.img").write_text("\0pixels of other 0")
    assert 'split "train"' in normalize_output(lab.call("plan", "p.toml"))
    lab.ok("run", "p.toml")
    assert get_latest_version(lab) == 2


def test_a_moved_project_is_the_same_version(tmp_path):
    before = Lab(tmp_path / "before")
    write_image_project(before)
    before.ok("run", "p.toml")
    after = Lab(before.directory.rename(tmp_path / "after"))
    after.ok("run", "p", "--open")
    assert get_latest_version(after) == 1
    assert get_audited_standing(after) == NO_CAVEATS


def test_a_job_reports_that_the_files_of_a_stored_split_are_not_on_this_host(lab):
    images = write_image_project(lab)
    lab.ok("run", "p.toml", "--data", "images")
    shutil.rmtree(images)
    assert "this host has not found them" in normalize_output(
        lab.call("run", "p", "--rehearse", "test=validation")
    )


@pytest.mark.parametrize(
    ("change", "message"), [('write_text("0")', "has changed since"), ("unlink()", "is missing")]
)
def test_a_job_refuses_a_file_that_changed_after_the_registration(lab, change, message):
    write_image_project(lab, f'Path("images/train/train-secret-2.img").{change}\n{READ_TRAIN_FILES}')
    result = lab.call("run", "p.toml")
    assert result.code
    assert f"train-secret-2.img, {message}" in normalize_output(result)


def test_a_changed_held_out_file_is_not_named(lab):
    write_image_project(lab, 'sorted(Path("images/test").iterdir())[2].write_text("0")')
    output = normalize_output(lab.call("run", "p.toml", "--open"))
    assert 'The file at position 2 of split "test" has changed' in output
    assert "secret" not in output


def test_a_job_fails_if_a_file_changes_while_it_runs_but_not_if_the_directory_moves(lab):
    write_image_project(lab, READ_TRAIN_FILES + 'Path("images/train/train-secret-2.img").write_text("0")')
    assert "has changed since" in normalize_output(lab.call("run", "p.toml"))
    write_image_project(lab, READ_TRAIN_FILES + 'os.rename("images", "moved")')
    lab.ok("run", "p.toml")


@pytest.mark.parametrize("directory", ["images", "link"])
def test_a_development_job_that_lists_the_held_out_directory_gets_a_remark(lab, directory):
    (lab.directory / "link").symlink_to(write_image_project(lab, build_direct_read_code("test", directory)))
    assert "read the loader's data file" in normalize_output(lab.call("run", "p.toml"))
    assert get_read_kinds(lab)["images/test/test-secret-0.img"] == "data"
    lab.ok("run", "p", "--open")
    standing, _, remarks = get_audited_standing(lab)
    assert standing == "confirmatory"
    assert "read the loader's data file" in remarks


def test_a_rehearsal_that_lists_the_held_out_directory_gets_a_warning(lab):
    write_image_project(lab, evaluate=build_direct_read_code("test"))
    assert "read the loader's data file" in normalize_output(
        lab.call("run", "p.toml", "--rehearse", "test=validation")
    )


def test_reading_a_splits_files_directly_is_recorded_as_reading_the_split(lab):
    child = "subprocess.run([sys.executable, '-c', 'open(\"images/test/test-secret-1.img\")'], check=True)"
    write_image_project(lab, build_direct_read_code("train"), child)
    lab.ok("run", "p.toml", "--open")
    assert get_audited_standing(lab) == NO_CAVEATS
    assert not [
        path for stage in ("train", "evaluate") for path in get_read_kinds(lab, stage) if "images" in path
    ]
    assert lab.column("SELECT name FROM reading WHERE kind = 'split' ORDER BY job_id") == ["train", "test"]


def test_a_held_out_job_that_lists_its_directory_is_exposed(lab):
    write_image_project(
        lab,
        evaluate=build_direct_read_code("test") + 'print("seen", value)\nraise ValueError(f"seen {value}")',
    )
    output = normalize_output(lab.call("run", "p.toml", "--open"))
    assert "ValueError" in output
    assert f"seen {6 * len('.pixels of test 0')}" not in output


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ('["gone.img"]', '["data.py"]', "names a file that does not exist at position 0: /"),
        ('["data.py"]', '["p.toml", "secret.img"]', "names a file that does not exist at position 1. "),
        ('["images"]', '["data.py"]', "names a directory at position 0"),
        ("[]", '["data.py"]', 'Split "train", column "image", has no files.'),
        ('"images"', '["data.py"]', "Files takes a list of paths"),
        ("[None]", '["data.py"]', "position 0 has the type NoneType"),
    ],
)
def test_an_invalid_list_of_files_is_refused(lab, train, test, message):
    write_image_project(lab)
    splits = f'{{"train": {{"image": Files({train})}}, "test": {{"image": Files({test})}}}}'
    lab.write("data.py", f"from sealbook import Files\n\ndef load():\n    return {splits}\n")
    result = lab.call("plan", "p.toml")
    assert result.code == InputError.exit_code
    assert message in normalize_output(result)
    assert "secret" not in normalize_output(result)


def test_a_parent_component_after_a_symlink_is_resolved_as_open_resolves_it(tmp_path, monkeypatch):
    (tmp_path / "far/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/inner")
    monkeypatch.chdir(tmp_path)
    resolved_root = tmp_path.resolve()
    assert Files(["link/../a", "./link/b"]).paths == (f"{resolved_root}/far/a", f"{resolved_root}/link/b")


def test_the_hashes_in_many_small_directories_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(hash_cache, "_MIN_AGE_SECONDS", -1)
    paths = [tmp_path / str(n % 20) / f"{n}.img" for n in range(200)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.name)
    first, _ = split_files.hash_example_files(Files(paths).paths)
    monkeypatch.setattr(hash_cache, "hash_project_file", lambda path: pytest.fail(f"{path} was hashed again"))
    assert np.array_equal(split_files.hash_example_files(Files(paths).paths)[0], first)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=50), min_size=1, max_size=6), st.binary(max_size=8))
def test_a_stored_column_has_each_files_sha256_whatever_its_name(tmp_path_factory, contents, name):
    directory = tmp_path_factory.mktemp("files")
    stem = os.fsdecode(name.replace(b"/", b"").replace(b"\0", b""))
    paths = [directory / f"{stem}{n}.img" for n in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    files = Files(paths)
    encoded_split = arrays.encode_arrays(
        {"f": split_files.hash_example_files(files.paths)[0], "y": np.arange(len(files))}, ["f"]
    )
    assert arrays.list_file_columns(encoded_split) == ["f"]
    assert list(map(bytes, arrays.decode_arrays(encoded_split)["f"])) == [
        hashlib.sha256(c).digest() for c in contents
    ]
    packed = split_files.serialize_example_file_paths(
        [Split("test", True, len(files), "", (), files={"f": files.paths})]
    )
    assert SplitFiles(packed).columns == {"test": {"f": list(map(str, paths))}}
