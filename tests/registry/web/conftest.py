import pytest

from tests.browser import browser  # noqa: F401
from tests.registry.web.app_server import serve_app


@pytest.fixture(scope="module")
def app(sqlite_sweep):
    with serve_app(sqlite_sweep) as client:
        yield client


@pytest.fixture(scope="module")
def any_app(any_sweep):
    with serve_app(any_sweep) as client:
        yield client
