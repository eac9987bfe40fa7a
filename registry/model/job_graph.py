"""Expands the stages of a study into jobs, one for each combination of a stage's parameter values."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from registry import limits
from registry.errors import InputError
from registry.formats.hashing import to_canonical_json
from registry.formats.keys import add_stage_to_key_context, build_job_context, compute_job_key
from registry.formats.project_files import build_replacement_job_context
from registry.model.data import Split

if TYPE_CHECKING:
    from registry.model.protocol import Protocol, Stage

StalenessCheck = Callable[["Stage", str], Mapping[str, Any] | None]
"""Takes a job's stage and key. Returns the record of the changed files if the job is stale, or else None."""


@dataclass(frozen=True)
class CodeReference:
    """A stage's function, as "module:name" or "file.py:name", and the hash of its source."""

    function: str
    source_sha256: str


@dataclass(frozen=True)
class JobSpec:
    """Everything that determines what a job computes.

    Attributes:
        point: The job's value of each parameter that varies between the jobs of its stage.
        params: All of the job's parameters, including those in `point`.
        context: The data splits that the job may read, and the stage settings that affect its result.
        inputs: The keys of the jobs that this job depends on, by stage name.
        key: The hash of `code`, `params`, `context` and `inputs`, which identifies the job.
    """

    stage: str
    point: Mapping[str, Any]
    code: CodeReference
    params: Mapping[str, Any]
    context: Mapping[str, Any]
    inputs: Mapping[str, list[str]]
    key: str

    @property
    def exposed(self) -> list[str]:
        """The names of the held-out splits that this job, or a job that it depends on, may read."""
        return list(self.context.get("exposed", ()))

    @property
    def sealed(self) -> bool:
        """Whether the job depends on held-out data. False in a rehearsal, which uses other data."""
        return bool(self.exposed) and "stand_ins" not in self.context

    @property
    def changes(self) -> list[Mapping[str, Any]]:
        """The changes to project files that caused this job to replace earlier jobs.

        A finished job is replaced by a new one when a file that it read has changed. The list has one record
        for each job that was replaced.
        """
        return list(self.context.get("changes", ()))

    @property
    def label(self) -> str:
        """The job's display name: its stage and its varying parameters, such as "train seed=1"."""
        return format_job_label(self.stage, self.point)


def format_job_label(stage: str, point: Mapping[str, Any]) -> str:
    """Return a display name such as "train seed=1" for the job of `stage` with the parameters `point`."""
    assignments = (
        f"{key}={value if isinstance(value, str) else to_canonical_json(value)}"
        for key, value in point.items()
    )
    return " ".join([stage, *assignments])[: limits.MAX_NAME_LENGTH]


def require_within_job_limits(protocol: "Protocol") -> None:
    """Raise `InputError` if the study definition `protocol` has too many jobs or too much parameter text."""
    job_count = params_length = 0
    for stage in protocol.stage:
        grid_size = math.prod(len(values) for values in stage.grid.values())
        limits.require_within_limit(
            f"The number of jobs in {protocol.name}", job_count := job_count + grid_size, limits.MAX_JOBS
        )
        params_length += grid_size * len(to_canonical_json(stage.params))
        params_length += sum(
            grid_size // len(values) * len(to_canonical_json([key, values]))
            for key, values in stage.grid.items()
        )
    limits.require_within_limit(
        "The length of all the jobs' parameters together", params_length, limits.MAX_PARAMS_LENGTH
    )


def require_storable_seeds(protocol: "Protocol") -> None:
    """Raise `InputError` if a stage repeats a seed, or has one that does not fit a 64-bit column."""
    for stage in protocol.stage:
        seeds = _list_seeds(stage)
        for seed in seeds:
            if abs(seed) > limits.MAX_INTEGER:
                raise InputError(
                    f'Stage "{stage.name}" has the seed {seed!s:.50}, which is too large to record.\n'
                    "Use a seed between -2**63 and 2**63, or give the parameter another name."
                )
        if duplicates := [seed for seed, count in Counter(seeds).items() if count > 1]:
            raise InputError(f'Stage "{stage.name}" lists the seed {duplicates[0]} twice.')


def _list_seeds(stage: "Stage") -> list[int]:
    integers = map(limits.to_integer_or_none, stage.grid.get("seed", [stage.params.get("seed")]))
    return [seed for seed in integers if seed is not None]


def expand_jobs(
    protocol: "Protocol",
    code: Mapping[str, CodeReference],
    splits: Mapping[str, Split],
    stand_ins: Mapping[str, str] | None = None,
    check_staleness: StalenessCheck | None = None,
) -> list[JobSpec]:
    """Return every job of the study definition `protocol`, in dependency order.

    Args:
        code: The function and source hash of each stage, by stage name.
        splits: The study's data splits, by name.
        stand_ins: For a rehearsal, the name of the development split that replaces each held-out split.
        check_staleness: A function that takes a stage and a job's key (its identifying hash). If files have
            changed since that job read them, the function returns a record of the changes, and the job is
            replaced by one with a new key. Otherwise it returns None.
    """
    by_stage: dict[str, list[JobSpec]] = {}
    used_keys: set[str] = set()
    edge_count = 0
    for stage in protocol.sort_stages():
        upstream = {need: _index_by_shared_grid_keys(stage, by_stage[need]) for need in stage.needs}
        inherited = {split for need in stage.needs for split in by_stage[need][0].exposed}
        context = _build_stage_context(
            protocol, stage, splits, sorted({*stage.opens, *inherited}), stand_ins or {}
        )
        compute_key = partial(compute_job_key, code[stage.name].function, code[stage.name].source_sha256)
        by_stage[stage.name] = []
        for values in itertools.product(*stage.grid.values()):
            point = dict(zip(stage.grid, values, strict=True))
            inputs = {need: _find_input_keys(stage, point, need, *upstream[need]) for need in stage.needs}
            edge_count += sum(len(keys) for keys in inputs.values())
            limits.require_within_limit("The number of links between jobs", edge_count, limits.MAX_JOB_INPUTS)
            params, key_context = stage.params | point, context
            if (key := compute_key(params, key_context, inputs)) in used_keys:
                # Two identical stages would otherwise share a job, and its rows would appear twice.
                key_context = add_stage_to_key_context(context, stage.name)
                key = compute_key(params, key_context, inputs)
            used_keys.add(key)
            while check_staleness and (change := check_staleness(stage, key)):
                key_context = build_replacement_job_context(key_context, change)
                key = compute_key(params, key_context, inputs)
            by_stage[stage.name].append(
                JobSpec(stage.name, point, code[stage.name], params, key_context, inputs, key)
            )
    return [job for jobs in by_stage.values() for job in jobs]


def _build_stage_context(
    protocol: "Protocol",
    stage: "Stage",
    splits: Mapping[str, Split],
    exposed: list[str],
    stand_ins: Mapping[str, str],
) -> dict[str, Any]:
    readable = [
        split
        for split in splits.values()
        if not split.held_out or (split.name in stage.opens and not stand_ins)
    ]
    return build_job_context(
        splits={split.name: split.sha256 for split in readable},
        opens=stage.opens,
        exposed=exposed,
        stand_ins={name: stand_ins[name] for name in exposed if stand_ins},
        certifies=stage.certifies.model_dump() if stage.certifies else None,
        # Timings depend on the hardware, so timed jobs are never shared between studies.
        timed_study=protocol.name if stage.timed else None,
        args=stage.args,
    )


def _index_by_shared_grid_keys(stage: "Stage", jobs: list[JobSpec]) -> tuple[list[str], dict[str, list[str]]]:
    shared_keys = [key for key in stage.grid if key in jobs[0].point]
    index = defaultdict(list)
    for job in jobs:
        index[to_canonical_json([job.point[key] for key in shared_keys])].append(job.key)
    return shared_keys, index


def _find_input_keys(
    stage: "Stage",
    point: Mapping[str, Any],
    need: str,
    shared_keys: list[str],
    index: Mapping[str, list[str]],
) -> list[str]:
    if job_keys := index.get(to_canonical_json([point[key] for key in shared_keys])):
        return job_keys
    missing_label = format_job_label(need, {key: point[key] for key in shared_keys})
    raise InputError(
        f'Stage "{stage.name}" needs the job "{missing_label}", which does not exist.\n'
        f'Give "{stage.name}" and "{need}" the same values of {", ".join(shared_keys)}.'
    )
