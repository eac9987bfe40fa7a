import pytest

from tests.registry.conftest import get_populated_lab
from tests.shared import copy_lab


@pytest.fixture(scope="session")
def source_lab(tmp_path_factory):
    """A finished SQLite registry, with the archives `whole.zip` and `slim.zip` in its directory."""
    lab = copy_lab(get_populated_lab(tmp_path_factory), tmp_path_factory.mktemp("source"))
    lab.ok("export", "-o", "whole.zip", "--with-data")
    lab.ok("export", "-o", "slim.zip", "--without-weights")
    return lab
