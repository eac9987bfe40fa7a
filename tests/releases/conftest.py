import pytest

from tests.releases.fixtures import RELEASES
from tests.releases.labs import RestoredLabs

pytest.register_assert_rewrite("tests.releases.resuming")


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def labs(request, tmp_path_factory):
    return RestoredLabs(tmp_path_factory, lambda: request.getfixturevalue("postgres"))
