"""How commands report a full disk or a missing temporary directory."""

import errno
import os
import tempfile
from unittest import mock

import pytest

from tests.registry import toy


def patch_open_error(error_number, *path):
    return mock.patch(
        "registry.handle.Registry.open", side_effect=OSError(error_number, os.strerror(error_number), *path)
    )


def test_the_disk_of_the_file_is_named(lab):
    with patch_open_error(errno.ENOSPC, str(lab.directory / "file")):
        result = lab.call("audit")
    assert result.code == 1
    assert (
        f"cannot write {lab.directory / 'file'}: No space left on device: the disk mounted at" in result.err
    )


def test_another_os_error_is_not_reported_as_a_full_disk(lab):
    with patch_open_error(errno.EMFILE), pytest.raises(OSError, match="Too many open files"):
        lab.call("audit")


def test_a_missing_temporary_directory_suggests_setting_tmpdir(lab, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    result = toy.write_study(lab).call("plan", "toy.toml")
    assert (result.code, "set TMPDIR" in result.err, "Traceback" in result.err) == (1, True, False), (
        result.err
    )
