"""Save training state in each job's working directory, so that an interrupted job can resume from it."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from safetensors.numpy import load_file, save_file

from runners.depth.evaluation import Score
from runners.depth.model import Network
from runners.depth.training.settings import Parameters
from runners.depth.training.trainer import RunSnapshot, SelectedCheckpoint, Trainer
from sealbook import Job

# The time between snapshots is at least this multiple of the time that the last snapshots took.
WORK_PER_SNAPSHOT = 20
_METADATA_FILE = "run.json"


class SnapshotSettings(Parameters):
    """The job parameter that sets how often snapshots are taken."""

    snapshot_seconds: Annotated[float, Field(ge=0)] = 60
    """The least wall time between snapshots. With 0, one follows every epoch, whatever it costs."""


class SnapshotScheduler:
    """A timer that decides when to save resumable training state for a group of jobs, and saves it."""

    def __init__(self, job: Job) -> None:
        self._seconds = SnapshotSettings.from_params(job.params).snapshot_seconds
        self._next_time = time.monotonic() + self._seconds

    @property
    def is_due(self) -> bool:
        """Whether the time for the next snapshot has been reached."""
        return time.monotonic() >= self._next_time

    def take_snapshots(self, trainer: Trainer, jobs: Mapping[int, Job]) -> None:
        """Save the training state of each of `jobs` so that it can resume, and schedule the next snapshot.

        Args:
            jobs: The jobs, keyed by the index of their run in `trainer`.
        """
        start = time.monotonic()
        for run, state in trainer.map_runs(list(jobs), lambda runs: list(map(trainer.create_snapshot, runs))):
            _write_snapshot(jobs[run].workdir, state)
            jobs[run].snapshot()
        if self._seconds:
            end = time.monotonic()
            self._next_time = end + max(self._seconds, WORK_PER_SNAPSHOT * (end - start))


def count_completed_epochs(job: Job) -> int:
    """Return the number of epochs in the snapshot that `job` resumes from, or 0 for a fresh job."""
    return int(_read_metadata(job.workdir)["epoch"]) if job.resumed else 0


def read_snapshot(job: Job) -> RunSnapshot:
    """Return the run state stored in the `workdir` of the resumed `job`."""
    directory, metadata = job.workdir, _read_metadata(job.workdir)
    selected = None
    if best := metadata["selected"]:
        selected = SelectedCheckpoint(
            read_network(directory, "selected"), best["epoch"], Score(**best["validation"])
        )
    dropout = {kind: torch.tensor(state, dtype=torch.uint8) for kind, state in metadata["dropout"].items()}
    network, momentum = read_network(directory, "weights"), read_network(directory, "momentum").layers
    return RunSnapshot(
        metadata["epoch"], metadata["seconds"], metadata["engines"], network, momentum, dropout, selected
    )


def write_network(directory: Path, name: str, network: Network) -> None:
    """Write the weights of `network` to `name`.safetensors in `directory`."""
    save_file(network.to_arrays(), directory / f"{name}.safetensors")


def read_network(directory: Path, name: str) -> Network:
    """Read a network onto the CPU from `name`.safetensors in `directory`."""
    return Network.from_arrays(load_file(directory / f"{name}.safetensors"))


def _write_snapshot(directory: Path, state: RunSnapshot) -> None:
    write_network(directory, "weights", state.network)
    write_network(directory, "momentum", Network(state.momentum, state.network.residual))
    if best := state.selected:
        write_network(directory, "selected", best.network)
    metadata = {
        "epoch": state.epoch,
        "seconds": state.seconds,
        "engines": state.engines,
        "dropout": {kind: state.tolist() for kind, state in state.dropout.items()},
        "selected": best and {"epoch": best.epoch, "validation": asdict(best.validation)},
    }
    (directory / _METADATA_FILE).write_text(json.dumps(metadata))


def _read_metadata(directory: Path) -> Any:
    return json.loads((directory / _METADATA_FILE).read_bytes())
