import pytest


@pytest.fixture(scope="session")
def empty_lab(new_lab, tmp_path_factory):
    """A new registry on each database, for tests that only read it."""
    lab = new_lab(tmp_path_factory.mktemp("empty"))
    with lab.open_registry():
        return lab
