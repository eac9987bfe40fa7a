import pytest

from tests.registry import toy


@pytest.fixture
def sqlite_study(lab, inline_jobs):
    """The toy study, not yet run, for tests that no database's SQL or locking affects."""
    return toy.write_study(lab)
