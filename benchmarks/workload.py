"""Create a temporary registry for benchmarks, and fill it with synthetic jobs by running Sealbook's CLI."""

import contextlib
import io
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import create_engine, make_url

from registry.cli.app import run_cli

METRIC_COUNT = 20

_STAGE = f"""
def work(job):
    seed, names = job.params["seed"], [f"m{{i}}" for i in range({METRIC_COUNT})]
    for step in range(job.params["steps"]):
        base = seed * 7919 + step
        job.log({{name: (base + i * 104729) % 100003 / 100003 for i, name in enumerate(names)}}, step)
"""


def compute_metric_value(seed: int, metric_index: int, step: int) -> float:
    """Return the pseudo-random value that the synthetic job with `seed` logs for one metric at `step`.

    The benchmarks use it to log the same values with other tools, and to check query results.
    """
    return (seed * 7919 + metric_index * 104729 + step) % 100003 / 100003


@dataclass(frozen=True)
class ScratchRegistry:
    """A temporary project directory, and the URL of its database."""

    directory: Path
    db: str

    def run_study(self, name: str, job_count: int, step_count: int, *options: str) -> None:
        """Run a new study of `job_count` jobs that each have 20 parameters and log 20 metrics per step."""
        (self.directory / "stage.py").write_text(_STAGE)
        params = ", ".join(
            [f'study = "{name}"', f"steps = {step_count}", *(f"p{i} = {i}" for i in range(17))]
        )
        protocol = self.directory / f"{name}.toml"
        protocol.write_text(
            f'name = "{name}"\n[[stage]]\nname = "work"\nrun = "stage.py:work"\ntimeout = 600\n'
            f"grid.seed = {list(range(job_count))}\nparams = {{ {params} }}\n"
        )
        self.run_command("run", str(protocol), "--budget", "priced", *options)

    def run_command(self, *arguments: str) -> None:
        """Run the Sealbook command `arguments` in this process, with its output captured.

        Raises:
            SystemExit: The command failed. The message is its output.
        """
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            exit_code = run_cli(["--db", self.db, *arguments])
        if exit_code:
            raise SystemExit(output.getvalue())


@contextlib.contextmanager
def create_temporary_database(postgres_url: str | None, sqlite_path: Path) -> Iterator[str]:
    """Yield the URL of an empty database, for use in a `with` block.

    If `postgres_url` is None, the database is the SQLite file `sqlite_path`. Otherwise it is created on that
    Postgres server, and dropped when the block exits.
    """
    if postgres_url is None:
        yield f"sqlite:///{sqlite_path}"
        return
    url, name = make_url(postgres_url).set(drivername="postgresql+psycopg"), f"benchmark_{uuid.uuid4().hex}"
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as server:
        server.exec_driver_sql(f"CREATE DATABASE {name}")
        try:
            yield url.set(database=name).render_as_string(hide_password=False)
        finally:
            server.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@contextlib.contextmanager
def create_scratch_registry(postgres_url: str | None) -> Iterator[ScratchRegistry]:
    """Yield a temporary registry, on the server `postgres_url` or, if that is None, in SQLite.

    The registry has a spending budget named "priced", with an hourly rate. The environment variable
    `SEALBOOK_STORE` is set to the registry's artifact directory.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        create_temporary_database(postgres_url, Path(directory, "registry.db")) as db,
    ):
        os.environ["SEALBOOK_STORE"] = f"{directory}/artifacts"
        scratch_registry = ScratchRegistry(Path(directory), db)
        scratch_registry.run_command(
            "budget", "set", "priced", "--cap", "1000000", "--hourly", "1", "--allowance", "60"
        )
        yield scratch_registry
