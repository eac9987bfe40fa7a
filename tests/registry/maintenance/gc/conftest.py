import pytest

from tests.lab import Lab
from tests.registry import toy
from tests.registry.inline import run_jobs_inline
from tests.registry.maintenance.gc.scenarios import copy_lab


@pytest.fixture(scope="session")
def finished_toy(tmp_path_factory):
    lab = toy.write_study(Lab(tmp_path_factory.mktemp("finished")))
    with run_jobs_inline():
        lab.ok("run", "toy.toml", "--open")
    return lab


@pytest.fixture
def finished_lab(finished_toy, tmp_path, inline_jobs):
    """A copy of the finished toy study, which a test may change."""
    return copy_lab(finished_toy, tmp_path / "done")
