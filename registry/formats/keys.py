"""The hashes that identify a protocol (a study's definition), a stage's source, a job and a study version."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from registry.formats.hashing import hash_json


def canonicalize_protocol(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a protocol (the definition of a study) from which the protocol's hash is computed.

    The result omits the `table` and `report` sections and the data loader's `path` argument. Paths to the
    code of the stages and of the data loader are reduced to their last component.

    Args:
        values: The protocol as a dict. It must omit every key that has its default value, so that adding a
            key to the schema does not change the hashes of existing protocols.
    """
    canonical_values = {key: value for key, value in values.items() if key not in ("table", "report")}
    canonical_values["stage"] = [
        stage | {"run": PurePath(stage["run"]).name} for stage in canonical_values["stage"]
    ]
    if "data" in canonical_values:
        data = canonical_values["data"] = canonical_values["data"] | {
            "load": PurePath(canonical_values["data"]["load"]).name
        }
        if args := {key: value for key, value in data.pop("args", {}).items() if key != "path"}:
            data["args"] = args
    return canonical_values


def hash_source_files(file_hashes: Mapping[str, str]) -> str:
    """Return one hash for all of a stage's source files, from `file_hashes`, their hashes by path."""
    return hash_json(file_hashes)


def build_job_context(
    *,
    splits: Mapping[str, str],
    opens: list[str],
    exposed: list[str],
    stand_ins: Mapping[str, str],
    certifies: Mapping[str, Any] | None,
    timed_study: str | None,
    args: list[str] | None = None,
) -> dict[str, Any]:
    """Return a dict of everything that determines a job's outcome besides its code, parameters and inputs.

    This dict, the job's context, is part of the hash that identifies the job. Empty entries are omitted.

    Args:
        splits: The hash of each data split that the job may read, by split name.
        opens: The names of the held-out splits that the job's stage opens.
        exposed: The names of the held-out splits that the job or an upstream job opens.
        stand_ins: In a rehearsal, the name of the split that replaces each of the `exposed` splits.
        certifies: The stage's `certifies` setting, if it has one. It states a statistical guarantee that the
            stage must test, such as an upper bound on a loss.
        timed_study: The study's name if the stage measures timings, so that no other study reuses the job.
        args: The command-line arguments, if the job runs a script. An empty list is not omitted, since it
            differs from the default, None.
    """
    context = {
        "splits": splits,
        "opens": opens,
        "exposed": exposed,
        "stand_ins": stand_ins,
        "certifies": certifies,
        "timed": timed_study,
    }
    return {key: value for key, value in context.items() if value} | ({} if args is None else {"args": args})


def add_stage_to_key_context(context: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """Return a copy of `context`, a dict that is hashed into a job's key, with the name `stage` added.

    Use this when the job would otherwise have the same key as a job of an earlier stage.
    """
    return {**context, "twin": stage}


def compute_job_key(
    function: str, source_sha256: str, params: object, context: object, inputs: Mapping[str, list[str]]
) -> str:
    """Return a job's key, the hash that identifies the job by everything that determines its outcome.

    Args:
        function: The name of the function that the job runs.
        source_sha256: The hash of the stage's source files.
        params: The job's parameters.
        context: A dict of everything else that determines the outcome, such as the hashes of the data splits
            that the job may read. `build_job_context` builds it.
        inputs: The keys of the upstream jobs whose outputs the job reads, by stage name.
    """
    sorted_inputs = {stage: sorted(keys) for stage, keys in inputs.items()}
    return hash_json([function, source_sha256, params, context, sorted_inputs])


def hash_version(
    protocol_sha256: str, loader_sha256: str, splits: Mapping[str, str], job_keys: Iterable[str]
) -> str:
    """Return the hash that identifies one version of a study.

    Args:
        protocol_sha256: The hash of the protocol, which is the study's definition.
        loader_sha256: The hash of the data loader.
        splits: The hash of each data split, by name.
        job_keys: The hashes that identify the version's jobs, in any order.
    """
    return hash_json([protocol_sha256, loader_sha256, splits, sorted(job_keys)])
