"""Time the computation of one claim, from arrays and from the scores in a registry."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import sealbook
from benchmarks.harness import check_agreement, time_interleaved
from registry.claims.evidence import load_evidence
from registry.claims.verdicts import compute_verdicts
from registry.db import ledger
from registry.db.engine.location import resolve_database_location
from registry.db.seal.claims import ComputedClaim
from registry.db.studies.versions import list_version_ids
from registry.handle import Registry
from registry.studies import versions

TARGET_SECONDS = 5.0
SEEDS, EXAMPLES, ROUNDS = 10, 1_000_000, 3

_PROTOCOL = f"""
name = "large"
data = {{ load = "study.py:load", held_out = ["test"] }}

[[claim]]
name = "wins"
score = "correct"
arm = "new"
versus = "old"
expect = "higher"

[[stage]]
name = "evaluate"
run = "study.py:evaluate"
grid = {{ arm = ["new", "old"], seed = {list(range(SEEDS))} }}
opens = ["test"]
"""
_STUDY = """
import numpy as np

def load():
    return {{"train": {{"row": [-1]}}, "test": {{"row": np.arange({examples})}}}}

def evaluate(job):
    rng = np.random.default_rng([job.params["arm"] == "old", job.params["seed"]])
    job.scores("test", {{"correct": 1.0 * (rng.random({examples}) < 0.8)}})
"""


@contextmanager
def create_stored_claim(example_count: int) -> Iterator[Callable[[], list[ComputedClaim]]]:
    """Run a study through its opening in a temporary registry, and yield a function that computes its claim.

    The function reads the stored scores of `example_count` test examples each time that it is called.
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "study.py").write_text(_STUDY.format(examples=example_count))
        Path(directory, "large.toml").write_text(_PROTOCOL)
        db, store = f"{directory}/.sealbook/registry.db", f"{directory}/.sealbook/artifacts"
        variables = {
            "SEALBOOK_DB": db,
            "SEALBOOK_STORE": store,
            "SEALBOOK_CACHE": f"{directory}/.sealbook/cache",
        }
        command = [sys.executable, "-P", "-m", "registry", "run", "large.toml", "--open"]
        subprocess.run(command, cwd=directory, env=os.environ | variables, check=True, capture_output=True)
        yield partial(_compute_stored_claims, db, store)


def _compute_stored_claims(db: str, store: str) -> list[ComputedClaim]:
    registry = Registry.open(resolve_database_location(db), store)
    try:
        with registry.db.read() as connection:
            (version_id,) = list_version_ids(connection, "large")
            evidence = load_evidence(
                connection,
                versions.load_version(connection, version_id),
                ledger.get_ledger_head(connection).id,
            )
        assert evidence, "the study has been opened"
        return compute_verdicts(registry.store, evidence, evidence)
    finally:
        registry.db.close()


def time_claim_methods(example_count: int, rounds: int) -> dict[str, tuple[float, float]]:
    """Time several ways of comparing two models on `example_count` examples, `rounds` times each.

    One way computes a claim from the scores stored in a registry. The others call `sealbook.compare` on
    arrays, with different statistics.

    Returns:
        A dict from a description, such as "compare, AUC", to the median (wall seconds, CPU seconds).
    """
    reals = np.array(
        [
            [np.random.default_rng([arm, seed]).random(example_count) for seed in range(SEEDS)]
            for arm in (0, 1)
        ]
    )
    correct, rng = reals < 0.8, np.random.default_rng(4)
    labels, groups = rng.integers(0, 10, example_count), rng.integers(0, example_count // 10, example_count)
    classes = np.where(correct, labels, (labels + 1) % 10)
    with create_stored_claim(example_count) as from_registry:
        (stored,), direct = from_registry(), sealbook.compare(*correct)
        low = np.nan if stored.result.low is None else stored.result.low
        check_agreement("the registry's lower end, less that of compare", abs(low - direct.low), 1e-12)
        methods: dict[str, Callable[[], object]] = {
            "registry, mean": from_registry,
            "compare, mean": partial(sealbook.compare, *correct),
            "compare, mean in groups of about ten": partial(sealbook.compare, *correct, groups=groups),
            "compare, RMSE": partial(sealbook.compare, *reals, statistic="rmse", label=labels),
            "compare, AUC": partial(sealbook.compare, *reals, statistic="auc", label=labels % 2),
            "compare, macro F1": partial(sealbook.compare, *classes, statistic="macro_f1", label=labels),
        }
        return {
            timing.name: (timing.median, statistics.median(timing.cpu))
            for timing in time_interleaved(methods, rounds)
        }


def report_speed() -> list[str]:
    """Print the time of each way to compute a claim, and return the names of those over `TARGET_SECONDS`."""
    print(
        f"Two arms of {SEEDS} x {EXAMPLES:,}, the median of {ROUNDS}. "
        f"The target is under {TARGET_SECONDS:g} s."
    )
    timings = time_claim_methods(EXAMPLES, ROUNDS)
    for name, (wall, cpu) in timings.items():
        print(f"  {name:<44}{wall:>6.2f} s ({cpu:.2f} s of CPU time)")
    return [f"speed: {name}" for name, (wall, _) in timings.items() if wall >= TARGET_SECONDS]
