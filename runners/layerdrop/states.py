"""Load the trained checkpoints that the layerdrop study's later stages examine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from runners.depth.checkpoints import read_networks
from runners.depth.model import Network
from sealbook import Input, Job

ENDPOINTS = ("selected", "final")


@dataclass(frozen=True, eq=False)
class State:
    """One trained checkpoint, loaded as a network.

    Attributes:
        run: The training job that saved it.
        endpoint: Its name: "selected" (lowest validation loss) or "final".
    """

    run: Input
    endpoint: str
    network: Network

    @property
    def identifiers(self) -> dict[str, Any]:
        """The keyword arguments that identify this checkpoint in recorded results.

        They are `arm` (the experimental condition), `seed`, and `endpoint` (the checkpoint's name).
        """
        return {"arm": self.run.params["arm"], "seed": self.run.params["seed"], "endpoint": self.endpoint}

    @property
    def epoch(self) -> int:
        """The epoch after which this checkpoint's weights were taken."""
        return next(
            int(row["epoch"]) for row in self.run.rows("checkpoints") if row["endpoint"] == self.endpoint
        )

    @property
    def name(self) -> str:
        """The prefix of this checkpoint's artifact names: its experimental condition, seed and name.

        An example is `residual/1/final`.
        """
        return "{arm}/{seed}/{endpoint}".format_map(self.identifiers)


def iter_checkpoints(job: Job, endpoints: Sequence[str] = ENDPOINTS) -> Iterator[State]:
    """Yield the checkpoints of the training jobs that `job` depends on, and report the progress of `job`.

    Jobs that diverged are skipped. If `job` has the parameter `arms`, only the experimental conditions that
    it lists are included.

    Args:
        endpoints: The names of the checkpoints to load from each training job.
    """
    arms = job.params.get("arms")
    runs = [run for run in job.inputs("train") if run.status == "done"]
    runs = [run for run in runs if arms is None or run.params["arm"] in arms]
    runs.sort(key=lambda run: (run.params["arm"], run.params["seed"]))
    checkpoints = list(product(runs, endpoints))
    for index, network in enumerate(read_networks(checkpoints, job.device)):
        job.progress(index / len(checkpoints))
        yield State(*checkpoints[index], network)
