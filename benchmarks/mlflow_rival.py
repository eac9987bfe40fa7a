"""Compare Sealbook with MLflow on writing metrics, running empty jobs, a top-10 query, and start-up time."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import sealbook
from benchmarks import workload
from benchmarks.harness import Timing, check_agreement, describe_cpu, report_speedup, time_interleaved
from benchmarks.peers import find_comparison_tool_path
from benchmarks.workload import METRIC_COUNT, ScratchRegistry

# MLflow reports usage and fetches a catalogue unless it is told otherwise before it is imported.
OFFLINE_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


class MlflowProcess:
    """A client of a subprocess that runs `mlflow_process.Tracker` in the virtual environment with MLflow."""

    def __init__(self, url: str, directory: Path) -> None:
        script = Path(__file__).with_name("mlflow_process.py")
        self.process = subprocess.Popen(
            [find_comparison_tool_path("python"), "-P", script, url, directory / "mlflow"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call_method(self, method: str, *arguments: object) -> Any:
        """Call `Tracker.<method>(*arguments)` in the subprocess, and return its decoded JSON reply.

        Raises:
            SystemExit: The subprocess exited without replying.
        """
        print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout and self.process.stdout.readline()):
            raise SystemExit(f"MLflow's process exited during {method}.")
        return json.loads(reply)

    def set_workload(self, run_count: int, step_count: int) -> None:
        """Send the subprocess the metric values to log: `run_count` runs of `step_count` steps."""
        points = list(itertools.product(range(step_count), range(METRIC_COUNT)))
        runs = [
            [(f"m{i}", workload.compute_metric_value(seed, i, t), t) for t, i in points]
            for seed in range(run_count)
        ]
        self.call_method("set_workload", runs)


def compare_metric_writes(scratch: ScratchRegistry, mlflow: MlflowProcess, rounds: int) -> None:
    """Print Sealbook's speedup over MLflow in writing the metrics of 40 jobs.

    MLflow writes the metrics of only one job, and its time is multiplied by 40.
    """
    # Sealbook's time includes starting a worker, so it needs many rows to show its rate.
    jobs, steps, scale_factor = 40, 500, 40
    print(f"Metric rows, {METRIC_COUNT * steps:,} to a job: `run`, against create, log_batch and finish")
    names, experiments = (f"rows{i}" for i in itertools.count()), []
    mlflow.set_workload(jobs // scale_factor, steps)
    sealbook_timing, mlflow_timing = time_interleaved(
        {
            "Sealbook": lambda: scratch.run_study(next(names), jobs, steps, "--max-jobs", "1"),
            "MLflow": lambda: experiments.append(mlflow.call_method("log_workload", next(names), 0)),
        },
        rounds,
    )
    expected = mlflow.call_method("sum_curve", experiments[0], "m3")
    query = "SELECT sum(value) AS total FROM metrics WHERE study = 'rows0' AND seed = 0 AND name = 'm3'"
    with sealbook.connect(scratch.db) as reader:
        check_agreement("difference in a curve's sum", abs(reader.sql(query)[0]["total"] - expected), 1e-9)
    scaled = Timing(
        f"MLflow (timed on 1/{scale_factor} of them)",
        tuple(t * scale_factor for t in mlflow_timing.wall),
        mlflow_timing.cpu,
    )
    report_speedup(
        _drop_cpu_time(sealbook_timing),
        scaled,
        10,
        item_count=jobs * steps * METRIC_COUNT // 1000,
        item_name="thousand rows",
    )


def compare_empty_jobs(scratch: ScratchRegistry, mlflow: MlflowProcess, rounds: int) -> None:
    """Print Sealbook's speedup over MLflow in running 500 jobs that log nothing."""
    jobs = 500
    print(f"{jobs} empty jobs, one at a time: `run` on a priced budget, against create and finish")
    names, experiments = (f"empty{i}" for i in itertools.count()), []
    mlflow.set_workload(jobs, 0)
    sealbook_timing, mlflow_timing = time_interleaved(
        {
            "Sealbook": lambda: scratch.run_study(next(names), jobs, 0, "--max-jobs", "1"),
            "MLflow": lambda: experiments.append(mlflow.call_method("log_workload", next(names), 0)),
        },
        rounds,
    )
    mlflow_count = mlflow.call_method("count_finished_runs", experiments[0])
    with sealbook.connect(scratch.db) as reader:
        sealbook_count = len(reader.sql("SELECT 1 FROM jobs WHERE study = 'empty0' AND status = 'done'"))
    check_agreement("difference in jobs finished", abs(sealbook_count - mlflow_count), 0)
    report_speedup(_drop_cpu_time(sealbook_timing), mlflow_timing, 0.5, item_count=jobs, item_name="job")


def _query_top_ten_jobs(reader: sealbook.Reader) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the metric rows and job rows of the ten best jobs: the same data as MLflow's `search_runs`."""
    best = reader.sql(
        "SELECT job_id FROM metrics WHERE study = 'top' AND name = 'm3' ORDER BY value DESC LIMIT 10"
    )
    condition = f"study = 'top' AND job_id IN ({', '.join(str(row['job_id']) for row in best)})"
    metrics = reader.sql(f"SELECT seed, name, value FROM metrics WHERE {condition}")
    return metrics, reader.sql(f"SELECT seed, params, status FROM jobs WHERE {condition}")


def compare_top_ten_query(scratch: ScratchRegistry, mlflow: MlflowProcess, rounds: int) -> None:
    """Print Sealbook's speedup over MLflow in querying the best 10 of 2,000 jobs."""
    print(f"The best 10 of 2,000 jobs by one of {METRIC_COUNT} metrics, with their parameters and metrics")
    scratch.run_study("top", 2000, 1)
    mlflow.set_workload(2000, 1)
    experiment = mlflow.call_method("log_workload", "top", 20)

    def search_mlflow() -> Any:
        return mlflow.call_method("find_best_ten", experiment, "m3")

    with sealbook.connect(scratch.db) as reader:
        actual = {(row["seed"], row["name"], row["value"]) for row in _query_top_ten_jobs(reader)[0]}
        expected = {(seed, *metric) for seed, metrics in search_mlflow() for metric in metrics.items()}
        check_agreement("rows that differ", len(actual ^ expected), 0)
        sealbook_timing, mlflow_timing = time_interleaved(
            {"Sealbook": lambda: _query_top_ten_jobs(reader), "MLflow": search_mlflow}, 3 * rounds
        )
    report_speedup(
        _drop_cpu_time(sealbook_timing),
        mlflow_timing,
        5 if scratch.db.startswith("sqlite") else None,
        item_name="query",
    )


def compare_startup(scratch: ScratchRegistry, _: MlflowProcess, rounds: int) -> None:
    """Print the speedup of `sealbook status` over `mlflow --help`, each run as a new process."""
    print("`sealbook status` against `mlflow --help`, each a new process")
    scratch.run_study("small", 50, 10)

    def run_command(*arguments: str | Path) -> None:
        subprocess.run(arguments, check=True, capture_output=True)

    implementations = {
        "Sealbook": lambda: run_command(
            Path(sys.executable).with_name("sealbook"), "--db", scratch.db, "status"
        ),
        "MLflow": lambda: run_command(find_comparison_tool_path("mlflow"), "--help"),
    }
    time_interleaved(implementations, 1)
    sealbook_timing, mlflow_timing = time_interleaved(implementations, 2 * rounds)
    report_speedup(_drop_cpu_time(sealbook_timing), mlflow_timing, 4, item_name="command")


def _drop_cpu_time(timing: Timing) -> Timing:
    """Return `timing` without its CPU times.

    They would mislead, because they exclude the worker processes and the database server.
    """
    return Timing(timing.name, timing.wall, ())


def main() -> None:
    """Run the comparisons with MLflow that the option `--only` selects, each on new databases."""
    benchmarks = {
        "metric_rows": compare_metric_writes,
        "empty_jobs": compare_empty_jobs,
        "top_ten": compare_top_ten_query,
        "start_up": compare_startup,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--postgres", metavar="URL", help="a server on which to create scratch databases")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(OFFLINE_ENVIRONMENT)
    print(f"{describe_cpu()}; {'Postgres' if options.postgres else 'SQLite'}")
    for name in options.only:
        with (
            workload.create_scratch_registry(options.postgres) as scratch,
            workload.create_temporary_database(options.postgres, scratch.directory / "mlflow.db") as url,
        ):
            mlflow = MlflowProcess(url, scratch.directory)
            with mlflow.process:
                benchmarks[name](scratch, mlflow, options.rounds)


if __name__ == "__main__":
    main()
