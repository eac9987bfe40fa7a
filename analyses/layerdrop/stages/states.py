"""List the checkpoints (states) that the layerdrop study trained, and read their stored outcomes."""

from dataclasses import asdict, dataclass
from typing import Any

from analyses.layerdrop.masks import Sweep
from analyses.layerdrop.values import Floats
from sealbook import Input, Job

ENDPOINTS = ("selected", "final")


@dataclass(frozen=True, order=True)
class State:
    """The identifier of one checkpoint of a trained network.

    Attributes:
        arm: The name of the training method.
        endpoint: "selected" for the epoch with the lowest validation loss, or "final" for the last epoch.
    """

    arm: str
    seed: int
    endpoint: str

    @property
    def identifiers(self) -> dict[str, Any]:
        """The fields `arm`, `seed` and `endpoint` as a dict, to pass as keyword arguments."""
        return asdict(self)

    @property
    def name(self) -> str:
        """The prefix of the names of this checkpoint's artifacts: `ARM/SEED/ENDPOINT`."""
        return f"{self.arm}/{self.seed}/{self.endpoint}"


def get_planned_states(job: Job) -> dict[State, bool]:
    """Return a dict from each planned checkpoint to whether its training job finished successfully.

    Each training job that `job` depends on has two planned checkpoints: the best on validation data, and the
    final one. If `job` has the parameter `arms`, only the training methods in that list are included.
    """
    arms = job.params.get("arms")
    return {
        State(run.params["arm"], run.params["seed"], endpoint): run.status == "done"
        for run in job.inputs("train")
        for endpoint in ENDPOINTS
        if arms is None or run.params["arm"] in arms
    }


def list_trained_states(job: Job) -> list[State]:
    """Return the sorted checkpoint identifiers of the finished training jobs that `job` depends on."""
    return sorted(state for state, trained in get_planned_states(job).items() if trained)


def read_sweep(source: Input, split: str, state: State) -> Sweep:
    """Read the outcomes that the job `source` stored for checkpoint `state` under all 16 branch masks."""
    stored = source.mask_arrays(split, **state.identifiers)
    macs = source.load(f"{state.name}/{split}")["macs"]
    return Sweep(stored["labels"], stored["predictions"], stored["ce"], macs)


def read_full_logits(source: Input, split: str, state: State) -> Floats:
    """Read the logits of the checkpoint `state` on `split` with no branch deleted, from the job `source`."""
    return source.load(f"{state.name}/{split}")["full_logits"]
