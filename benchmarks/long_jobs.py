"""Measure a job's logging speed against Trackio, and the memory that ten million metric values take."""

import argparse
import contextlib
import itertools
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from sqlalchemy import Connection

import sealbook
from benchmarks import workload
from benchmarks.harness import Timing, check_agreement, describe_cpu, report_speedup
from benchmarks.large_file import RSS_UNIT_BYTES, measure_peak_rss
from benchmarks.peers import find_comparison_tool_path
from benchmarks.workload import METRIC_COUNT
from registry.attempts import lifecycle
from registry.db.engine.database import Database
from registry.db.engine.location import resolve_database_location

TARGET_MB = 300
POLL_SECONDS = 0.05
OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}

# Sealbook and Trackio both run this loop, which records its start time in a file.
LOOP = """
import os, pathlib, time

def record_time(event):
    pathlib.Path(os.environ["TIMESTAMP_DIRECTORY"], event).write_text(f"{time.time()} {time.process_time()}")

def loop(log, metrics, steps):
    names = [f"m{i}" for i in range(metrics)]
    record_time("began")
    for step in range(steps):
        log({name: (step + i * 104729) % 100003 / 100003 for i, name in enumerate(names)}, step=step)
"""
STAGE = f"""{LOOP}
def work(job):
    loop(job.log, job.params["metrics"], job.params["steps"])
"""
TRACKIO = f"""{LOOP}
import sys, trackio

trackio.init("long", embed=False, auto_log_gpu=False, auto_log_cpu=False)
loop(trackio.log, {METRIC_COUNT}, int(sys.argv[1]))
trackio.finish()
record_time("durable")
"""


@dataclass(frozen=True)
class LoggingResult:
    """The time and CPU time that one run took to log its metrics, and the number of values that it stored."""

    commit_seconds: float  # from the first call of `log` until all values are committed
    cpu_seconds: float  # of all the run's processes, during `commit_seconds`
    total_seconds: float  # from the process's launch to its exit
    value_count: int  # in the database after the run


def write_logging_study(directory: Path, db: str, metric_count: int, step_count: int) -> dict[str, str]:
    """Write a study with one job that logs metrics, and return the environment variables to run it with.

    The study's files go in the subdirectory `project` of `directory`.

    Args:
        db: The path or URL of the registry's database.
        metric_count: The number of metrics that the job logs in each step.
        step_count: The number of steps.
    """
    (project := directory / "project").mkdir()
    (project / "stage.py").write_text(STAGE)
    (project / "long.toml").write_text(
        'name = "long"\n[[stage]]\nname = "work"\nrun = "stage.py:work"\n'
        f"params = {{ metrics = {metric_count}, steps = {step_count} }}\n"
    )
    locations = {"DB": db, "STORE": f"{directory}/store", "CACHE": f"{directory}/cache"}
    return (
        os.environ
        | {f"SEALBOOK_{name}": location for name, location in locations.items()}
        | {"TIMESTAMP_DIRECTORY": str(directory)}
    )


def count_metric_values(db: str) -> int:
    """Return the number of rows in the `metrics` view of the registry at `db`."""
    with sealbook.connect(db) as reader:
        return int(reader.sql("SELECT count(*) AS n FROM metrics")[0]["n"])


def read_timestamps(path: Path) -> list[float]:
    """Return the wall-clock time and the CPU time that the logging process wrote to `path`."""
    return list(map(float, path.read_text().split()))


def get_process_tree_cpu_seconds(pid: int) -> float:
    """Return the CPU seconds used by the process `pid` and all its descendants."""
    total = 0.0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
            total += sum(process.cpu_times()[:4])
    return total


def is_job_finished(connection: Connection) -> bool:
    """Return whether the study's only job has finished."""
    return lifecycle.get_job_states(connection, [1])[1].is_finished


def time_sealbook_logging(directory: Path, postgres_url: str | None, step_count: int) -> LoggingResult:
    """Run a job that logs `step_count` steps in a new registry, and return its measurements.

    Raises:
        SystemExit: `sealbook run` failed. The message is its output.
    """
    with (
        workload.create_temporary_database(postgres_url, directory / "registry.db") as db,
        tempfile.TemporaryFile("w+") as log,
    ):
        environment = write_logging_study(directory, db, METRIC_COUNT, step_count)
        command = [sys.executable, "-P", "-m", "registry", "run", "long.toml"]
        launch_time = time.time()
        with subprocess.Popen(
            command, cwd=directory / "project", env=environment, stdout=log, stderr=log
        ) as process:
            while not (directory / "began").exists() and process.poll() is None:
                time.sleep(POLL_SECONDS)
            cpu_before = get_process_tree_cpu_seconds(process.pid)
            with contextlib.closing(Database(resolve_database_location(db))) as database:
                while not database.read_with_retry(is_job_finished) and process.poll() is None:
                    time.sleep(POLL_SECONDS)
            commit_time, cpu = time.time(), get_process_tree_cpu_seconds(process.pid) - cpu_before
        total_seconds = time.time() - launch_time
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
        return LoggingResult(
            commit_time - read_timestamps(directory / "began")[0], cpu, total_seconds, count_metric_values(db)
        )


def time_trackio_logging(directory: Path, step_count: int) -> LoggingResult:
    """Log `step_count` steps with Trackio in a subprocess, and return the measurements.

    Raises:
        SystemExit: The subprocess failed. The message is its standard error.
    """
    # A TRACKIO_* variable could send the run to a server.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRACKIO_")}
    environment |= OFFLINE_ENVIRONMENT | {
        "TRACKIO_DIR": str(directory),
        "TIMESTAMP_DIRECTORY": str(directory),
    }
    launch_time = time.time()
    process = subprocess.run(
        [find_comparison_tool_path("python"), "-P", "-c", TRACKIO, str(step_count)],
        env=environment,
        capture_output=True,
    )
    total_seconds = time.time() - launch_time
    if process.returncode:
        raise SystemExit(process.stderr.decode(errors="replace"))
    start_times, commit_times = read_timestamps(directory / "began"), read_timestamps(directory / "durable")
    with contextlib.closing(sqlite3.connect(directory / "long.db")) as connection:
        query = "SELECT count(*) FROM metrics m, json_each(CAST(m.metrics AS text))"
        return LoggingResult(
            commit_times[0] - start_times[0],
            commit_times[1] - start_times[1],
            total_seconds,
            connection.execute(query).fetchone()[0],
        )


def compare_logging_speed(postgres_url: str | None, step_count: int, rounds: int) -> None:
    """Time Sealbook and Trackio in turn, check that both stored every value, and print the speedups."""
    print(f"Logging {METRIC_COUNT} metrics a step for {step_count:,} steps")
    results_by_tool: dict[str, list[LoggingResult]] = {"Sealbook": [], "Trackio": []}
    for round_ in range(rounds):
        for name in sorted(results_by_tool, reverse=round_ % 2 == 1):
            with tempfile.TemporaryDirectory() as scratch:
                directory = Path(scratch)
                results_by_tool[name].append(
                    time_trackio_logging(directory, step_count)
                    if name == "Trackio"
                    else time_sealbook_logging(directory, postgres_url, step_count)
                )
    missing = max(
        abs(result.value_count - METRIC_COUNT * step_count)
        for result in itertools.chain(*results_by_tool.values())
    )
    check_agreement("values missing on either side", missing, 0)
    print(" From the first value until all are durable")
    sealbook_timing, trackio_timing = (
        Timing(name, tuple(r.commit_seconds for r in results), ())
        for name, results in results_by_tool.items()
    )
    report_speedup(sealbook_timing, trackio_timing, 1, item_count=step_count, item_name="step")
    sealbook_cpu, trackio_cpu = (
        sum(r.cpu_seconds for r in results) / rounds for results in results_by_tool.values()
    )
    cpu_ratio = trackio_cpu / sealbook_cpu
    print(f"  ratio by CPU time {cpu_ratio:.2f}x ({sealbook_cpu:.1f} s against {trackio_cpu:.1f} s)")
    print(" The whole process, which for Sealbook makes a registry and ends with an audit")
    sealbook_timing, trackio_timing = (
        Timing(name, tuple(r.total_seconds for r in results), ()) for name, results in results_by_tool.items()
    )
    report_speedup(sealbook_timing, trackio_timing, None, item_name="run")


def measure_command_memory(postgres_url: str | None, metric_count: int, value_count: int) -> None:
    """Print the peak memory and time of `run`, `runs`, `status` and `report` for a job that logs many values.

    The job logs `value_count` values in all, `metric_count` in each step. A command's peak is that of its
    largest process, which may be the job's.
    """
    steps = value_count // metric_count
    print(f"One job that logs {metric_count * steps:,} values, {metric_count} a step")
    with (
        tempfile.TemporaryDirectory() as scratch,
        workload.create_temporary_database(postgres_url, Path(scratch, "r.db")) as db,
    ):
        environment = write_logging_study(Path(scratch), db, metric_count, steps)
        for command in (
            ["run", "long.toml"],
            ["runs", "long"],
            ["status"],
            ["report", "long", "-o", "long.html"],
        ):
            start_time = time.perf_counter()
            peak = measure_peak_rss(command, Path(scratch, "project"), environment) * RSS_UNIT_BYTES / 1e6
            verdict = f"target {TARGET_MB} MB {'met' if peak < TARGET_MB else 'MISSED'}"
            print(f"  {command[0]:<8}{peak:>7.0f} MB{time.perf_counter() - start_time:>8.1f} s   {verdict}")
        check_agreement("values missing", abs(count_metric_values(db) - metric_count * steps), 0)


def main() -> None:
    """Run the comparison with Trackio and the memory measurement, unless the options disable them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000, help="against Trackio; 0 leaves that out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--values", type=int, default=10_000_000, help="for the memory; 0 leaves that out")
    parser.add_argument(
        "--metrics", type=int, default=METRIC_COUNT, help="among which those values are shared"
    )
    parser.add_argument("--postgres", metavar="URL", help="a server on which to make a scratch database")
    options = parser.parse_args()
    print(f"{describe_cpu()}; {'Postgres' if options.postgres else 'SQLite'}")
    if options.steps:
        compare_logging_speed(options.postgres, options.steps, options.rounds)
    if options.values:
        measure_command_memory(options.postgres, options.metrics, options.values)


if __name__ == "__main__":
    main()
