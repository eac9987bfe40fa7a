"""Check that the training runs of one seed differ only in which branches they may drop."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sealbook import CheckError, Input

SHARED = {"initial": "initial weights", "order": "example order", "draws": "gate draws", "data": "data"}


@dataclass(frozen=True)
class Pairing:
    """The record used to check that training runs with the same seed had the same random inputs.

    Attributes:
        arm: The name of the run's training configuration.
        hashes: The hashes of the run's initial weights, data, example order, and random draws for skipping
            branches.
        skips: The number of times that the run skipped each residual branch.
    """

    arm: str
    seed: int
    hashes: dict[str, str]
    skips: list[int]


def read_pairing(run: Input) -> Pairing:
    """Return the hashes and branch skip counts that the training job `run` saved as `pairing`."""
    record = run.load("pairing")
    hashes = {name: str(record[name][0]) for name in (*SHARED, "gates")}
    return Pairing(run.params["arm"], run.params["seed"], hashes, record["skips"].tolist())


def check_runs_are_paired(runs: Iterable[Pairing]) -> None:
    """Raise `CheckError` unless `runs` of the same seed share initial weights, data and random draws.

    Their source code is not compared, because all jobs of one stage in one version run the same source.
    """
    by_seed = defaultdict(list)
    for run in runs:
        by_seed[run.seed].append(run)
    for seed, (first, *others) in by_seed.items():
        for other in others:
            if differences := [
                description
                for name, description in SHARED.items()
                if other.hashes[name] != first.hashes[name]
            ]:
                raise CheckError(
                    f"Seed {seed} is not paired: {first.arm} and {other.arm} differ in their "
                    f"{' and '.join(differences)}. Train all of a seed's runs with one version of PyTorch."
                )
