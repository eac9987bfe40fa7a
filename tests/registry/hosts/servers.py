"""Temporary S3 and Dask servers that listen only on the loopback interface."""

import itertools
import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from tests.lab import wait_until
from tests.postgres import find_free_port

LOOPBACK = "127.0.0.1"


class Server:
    """A Python module that runs as a process, in a new directory that holds its log."""

    def __init__(self, directory, *args, env=None):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True)
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", *map(str, args)],
                cwd=self.directory,
                env=os.environ | (env or {}),
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def wait_for(self, expected_text):
        wait_until(lambda: expected_text in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        ports = psutil.Process(self.process.pid).net_connections()
        assert {port.laddr.ip for port in ports if port.status == psutil.CONN_LISTEN} == {LOOPBACK}
        return self

    def kill(self):
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self.process.wait()


class S3(Server):
    def __init__(self, directory):
        port = find_free_port()
        super().__init__(directory, "moto.server", "--host", LOOPBACK, "--port", port)
        self.url, self._names = f"http://{LOOPBACK}:{port}", itertools.count()
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": LOOPBACK,
        }

    def create_bucket(self):
        name = f"bucket{next(self._names)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(urllib.request.Request(f"{self.url}/{name}", method="PUT")).close()
        return f"s3://{name}"

    def count_get_requests(self, store, digest):
        return self.log.count(f"GET /{store.removeprefix('s3://')}/{digest[:2]}/{digest} ")


class Cluster:
    """A Dask scheduler, and workers that share no directory with each other or with the run."""

    def __init__(self, directory, env=None):
        self._directory, self._env, self._names = Path(directory), env or {}, itertools.count()
        port = find_free_port()
        self.address, self.workers = f"tcp://{LOOPBACK}:{port}", []
        self.scheduler = self._start("scheduler", "scheduler", "--port", port)

    def __enter__(self):
        self.scheduler.wait_for("Scheduler at")
        return self

    def __exit__(self, *_):
        for server in (*self.workers, self.scheduler):
            server.kill()

    def add(self, *options, count=1, threads=1, nanny=False, env=None):
        worker_arguments = ["--nthreads", threads, "--nanny" if nanny else "--no-nanny", *options]
        for _ in range(count):
            name = f"worker{next(self._names)}"
            self.workers.append(
                self._start(name, "worker", self.address, "--name", name, *worker_arguments, env=env)
            )
        return [worker.wait_for("Registered to") for worker in self.workers[-count:]]

    def clear(self):
        while self.workers:
            self.workers.pop().kill()

    def _start(self, name, *args, env=None):
        directory = self._directory / name
        server_env = {"SEALBOOK_CACHE": str(directory / "cache"), "DASK_TEMPORARY_DIRECTORY": str(directory)}
        network_arguments = ["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0", "--no-dashboard"]
        return Server(directory, "dask", *args, *network_arguments, env=self._env | server_env | (env or {}))


def create_fake_gpus(directory, gpu_count):
    """Write a fake nvidia-smi that lists `gpu_count` GPUs. Return the environment that selects it."""
    directory.mkdir(exist_ok=True)
    lines = "".join(f"echo '{i}, GPU-{i}{i}aa, Fake H{i}00'\n" for i in range(gpu_count))
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (directory / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}"}


def create_fake_torch(directory, errors_by_uuid, cuda="13.0"):
    """Write a fake PyTorch that raises `errors_by_uuid` on those GPUs. Return the environment that selects
    it.
    """
    directory.mkdir(exist_ok=True)
    (directory / "torch.py").write_text(
        "import os\n"
        "from unittest.mock import MagicMock\n"
        f"__version__, version, cuda = '0.0', MagicMock(cuda={cuda!r}), MagicMock()\n"
        "get_num_threads = set_num_threads = MagicMock()\n"
        "def ones(*shape, device):\n"
        f"    if message := {errors_by_uuid!r}.get(os.environ['CUDA_VISIBLE_DEVICES']):\n"
        "        raise RuntimeError(message)\n"
        "    return MagicMock()\n"
    )
    return {"PYTHONPATH": str(directory)}


def reserve_closed_port():
    """Return a socket that is bound to a loopback port and does not listen on it."""
    bound_socket = socket.socket()
    bound_socket.bind((LOOPBACK, 0))
    return bound_socket
