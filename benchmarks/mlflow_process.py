"""The subprocess that makes the MLflow calls for `benchmarks.mlflow_rival`.

It runs in the virtual environment `.venv-peers`, and does not import Sealbook. Its arguments are MLflow's
tracking URL and the artifact directory. It reads one JSON request per line, as `[method, *arguments]`, and
writes one JSON reply per line.
"""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

BATCH_SIZE = 1000  # the most that MLflow takes in one call


class Tracker:
    """The MLflow operations that the benchmark times. The parent process calls them by name, in JSON."""

    def __init__(self, url: str, artifact_directory: str) -> None:
        self._client, self._artifact_directory = MlflowClient(url), artifact_directory
        self._runs: list[list[tuple[str, float, int]]] = []

    def set_workload(self, runs: list[list[tuple[str, float, int]]]) -> None:
        """Store each run's (metric name, value, step) points for `log_workload` to log.

        This is a separate call so that the transfer from the parent process is not timed.
        """
        self._runs = runs

    def log_workload(self, name: str, parameter_count: int) -> str:
        """Log the runs from `set_workload` to a new MLflow experiment `name`, and return the experiment's ID.

        `parameter_count` parameters are logged with each batch of metrics.
        """
        experiment_id: str = self._client.create_experiment(name, self._artifact_directory)
        for seed, points in enumerate(self._runs):
            run_id = self._client.create_run(experiment_id).info.run_id
            metrics = [Metric(metric, value, 0, step) for metric, value, step in points]
            parameters = [Param(f"p{index}", str(seed)) for index in range(parameter_count)]
            for first in range(0, len(metrics), BATCH_SIZE):
                self._client.log_batch(run_id, metrics[first : first + BATCH_SIZE], parameters)
            self._client.set_terminated(run_id)
        return experiment_id

    def sum_curve(self, experiment_id: str, metric: str) -> float:
        """Return the sum of all values of `metric` in the experiment's only run."""
        (run,) = self._client.search_runs([experiment_id])
        return float(sum(point.value for point in self._client.get_metric_history(run.info.run_id, metric)))

    def count_finished_runs(self, experiment_id: str) -> int:
        """Return the number of runs in the experiment whose status is FINISHED."""
        return len(self._client.search_runs([experiment_id], "attributes.status = 'FINISHED'"))

    def find_best_ten(self, experiment_id: str, metric: str) -> list[tuple[int, dict[str, Any]]]:
        """Return the seed and the metrics of each of the ten runs with the highest `metric`."""
        runs = self._client.search_runs([experiment_id], max_results=10, order_by=[f"metrics.{metric} DESC"])
        return [(int(run.data.params["p0"]), run.data.metrics) for run in runs]


def main() -> None:
    """Answer the JSON requests on standard input until it closes. MLflow's output goes to standard error."""
    replies = sys.stdout
    with redirect_stdout(sys.stderr):
        tracker = Tracker(*sys.argv[1:])
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(tracker, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
