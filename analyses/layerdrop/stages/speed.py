"""The stage that summarises the inference timings of the branch-skipping policies as results."""

from collections import defaultdict
from statistics import median
from typing import Any

from analyses.layerdrop.stages.findings import ResultCollector
from analyses.layerdrop.stages.states import State
from sealbook import Job

SINGLE_IMAGE_PREFIX = "single_"


def summarise(job: Job) -> None:
    """Record each branch-skipping policy's median inference time, and its ratio to the full network's.

    The result `latency_seconds` is the time for the whole split, and `single_image_seconds` is for one image.
    """
    findings = ResultCollector(job, endpoints=("selected",))
    batched, single = [], []
    for row in job.input("latency").rows("timings"):
        if row["name"].startswith(SINGLE_IMAGE_PREFIX):
            single.append(
                row
                | {
                    "name": row["name"].removeprefix(SINGLE_IMAGE_PREFIX),
                    "seconds": row["seconds"] / row["items"],
                }
            )
        else:
            batched.append(row)
    _add_medians(findings, "latency", batched)
    _add_medians(findings, "single_image", single)
    findings.write_results()


def _add_medians(findings: ResultCollector, family: str, rows: list[dict[str, Any]]) -> None:
    passes: dict[tuple[State, str], list[float]] = defaultdict(list)
    for row in rows:
        state = State(row["arm"], row["seed"], row["endpoint"])
        passes[state, row["name"]].append(row["seconds"])
        changed = row["labels"]["changed_predictions"]
        findings.add_value(state, f"{family}_changed_predictions", changed, policy=row["name"])
    for (state, name), seconds in passes.items():
        findings.add_value(state, f"{family}_seconds", median(seconds), policy=name)
        findings.add_value(
            state, f"{family}_ratio", median(seconds) / median(passes[state, "full"]), policy=name
        )
