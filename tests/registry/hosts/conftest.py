import importlib.util
from unittest import mock

import fsspec
import pytest

from tests.conftest import skip_or_fail_in_ci
from tests.lab import Lab
from tests.postgres import Postgres, find_binaries
from tests.registry import toy
from tests.registry.hosts.servers import S3, Cluster
from tests.registry.inline import run_jobs_inline


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not all(importlib.util.find_spec(name) for name in ("moto", "flask", "s3fs")):
        skip_or_fail_in_ci("moto, flask or s3fs is not installed")
    server = S3(tmp_path_factory.mktemp("s3") / "server")
    try:
        yield server.wait_for("Running on")
    finally:
        server.kill()


@pytest.fixture(scope="module")
def sftp(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("asyncssh", "paramiko"))):
        skip_or_fail_in_ci("asyncssh or paramiko is not installed")
    from tests.registry.hosts.sftp_server import SftpServer

    with (
        SftpServer(tmp_path_factory.mktemp("sftp")) as server,
        mock.patch.dict(fsspec.config.conf, sftp=server.settings),
    ):
        yield server


@pytest.fixture(scope="session")
def restartable_postgres(postgres):
    """A server that tests may restart."""
    with Postgres(find_binaries()) as server:
        yield server


@pytest.fixture
def remote_lab(restartable_postgres, s3, tmp_path):
    """A lab on Postgres and S3."""
    lab = Lab(tmp_path / "lab", restartable_postgres.create())
    lab.store = f"{s3.create_bucket()}/lab"
    lab.env |= s3.env | {"SEALBOOK_STORE": lab.store, "SEALBOOK_CACHE": str(tmp_path / "cache")}
    return lab


@pytest.fixture(scope="session")
def scheduler(s3, tmp_path_factory):
    if not importlib.util.find_spec("distributed"):
        skip_or_fail_in_ci("Dask distributed is not installed")
    with Cluster(tmp_path_factory.mktemp("dask"), s3.env) as cluster:
        yield cluster


@pytest.fixture
def cluster(scheduler):
    """A scheduler with no workers yet."""
    yield scheduler
    scheduler.clear()


@pytest.fixture(scope="session")
def single_host_results(tmp_path_factory):
    """The results of the toy study when it runs on one host."""
    lab = toy.write_study(Lab(tmp_path_factory.mktemp("alone")))
    with run_jobs_inline():
        lab.ok("run", "toy.toml", "--open")
    return toy.read_deterministic_rows(lab)
