import pytest


@pytest.fixture(autouse=True)
def _jobs_run_inline(inline_jobs):
    pass
