"""Builds a draft: a study as its protocol, overrides, source and data now define it.

Nothing is written to the registry.
"""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from registry.attempts.staleness import StalenessChecker
from registry.db.engine.location import DatabaseLocation, reject_password_in_url
from registry.db.studies.versions import get_study_settings, list_version_ids
from registry.disks import path_exists
from registry.errors import InputError, suggest_name
from registry.formats.hashing import hash_json
from registry.formats.keys import hash_version
from registry.handle import Registry
from registry.model import job_graph
from registry.model.data import Split
from registry.model.project import Project
from registry.model.protocol import DataSpec, Protocol
from registry.model.settings import StudySettings
from registry.model.source import Source, is_installed_function
from registry.model.version import Release, Version
from registry.project import split_files, tracing
from registry.project.boundary import ProjectBoundary
from registry.protocol import overrides, resolve, toml_files
from registry.protocol.python_studies import StudyDefinition
from registry.protocol.validation import validate_protocol
from registry.redaction.scanner import SecretScanner
from registry.registration import draft_secrets
from registry.source import capture
from registry.splits import loading
from registry.studies import projects, releases, versions

_USE_NEW_NAME = "To change the study, start a separate one with --as NAME."


@dataclass(frozen=True)
class StudyOptions:
    """The user's options that select a study and override its protocol.

    Attributes:
        study: A study's name, the path of a protocol, or a study declared in Python.
        as_name: Another name under which to register the study (`--as`).
        overrides: The `--set` values, by key.
        unset: The keys of stored overrides to remove (`--unset`).
        data_path: The path or URL to pass to the data loader (`--data`).
        budget: The name of the budget to charge (`--budget`).
    """

    study: str | StudyDefinition
    as_name: str | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    data_path: str | None = None
    budget: str | None = None


@dataclass(frozen=True)
class Draft:
    """A study as its files define it now, before it is registered as a version.

    `previous` is the study's latest registered version, if it has one.
    """

    protocol: Protocol
    settings: StudySettings
    previous: Version | None
    release: Release
    code: dict[str, job_graph.CodeReference]
    project: Project
    check_staleness: job_graph.StalenessCheck | None
    splits: dict[str, Split] = field(default_factory=dict)
    facts: str = "{}"
    loader_sha256: str = ""
    sources: tuple[Source, ...] = ()
    directory: Path | None = None  # the protocol's directory; None if the study runs as stored
    note: str | None = None  # tells the user which parts come from the registry and not from files

    @cached_property
    def jobs(self) -> list[job_graph.JobSpec]:
        """The study's jobs in dependency order."""
        return self.expand_jobs_with_stand_ins(None)

    def expand_jobs_with_stand_ins(self, stand_ins: Mapping[str, str] | None) -> list[job_graph.JobSpec]:
        """Return the study's jobs in dependency order.

        Args:
            stand_ins: For a rehearsal, the name of the split that replaces each held-out split. Otherwise
                None.
        """
        return job_graph.expand_jobs(self.protocol, self.code, self.splits, stand_ins, self.check_staleness)

    @cached_property
    def protocol_sha256(self) -> str:
        """The hash of the protocol's canonical form."""
        return hash_json(self.protocol.to_canonical_dict())

    @cached_property
    def fingerprint(self) -> str:
        """The hash that identifies this study version.

        It covers the protocol, the data loader's source, the splits and the hashes that identify the jobs.
        """
        splits = {name: split.sha256 for name, split in self.splits.items()}
        return hash_version(self.protocol_sha256, self.loader_sha256, splits, (job.key for job in self.jobs))

    @property
    def is_new(self) -> bool:
        """Whether registering this draft would create a new version."""
        return self.previous is None or self.previous.fingerprint != self.fingerprint

    @property
    def notes(self) -> list[str]:
        """Notices that tell the user which parts of the study come from the registry and not from files."""
        release_notice = releases.build_release_notice(self.previous, self.sources, changed=self.is_new)
        return [note for note in (release_notice, self.note) if note]


def prepare_draft(location: DatabaseLocation, registry: Registry | None, options: StudyOptions) -> Draft:
    """Build the current definition of the study that `options` selects, without registering it.

    This reads the study's protocol and source, and runs its data loader. If the protocol file is not on this
    host, the latest registered version is used instead.

    Args:
        location: Where the registry's database is, or will be created.
        registry: The open registry, or None if none exists yet.

    Raises:
        InputError: The protocol, an override, the source or the data is invalid.
        SecretError: The study contains a secret that the registry does not hold already.
    """
    origin, base_name, definition = resolve.resolve_protocol(registry, options.study)
    file = toml_files.find_built_in_protocols().get(origin, Path(origin))
    name = options.as_name or base_name

    # A new study that is made with --as starts from the settings of the one that it is based on.
    stored_settings, previous = _load_registered_study(registry, name)
    base_settings, base = (
        (stored_settings, previous) if previous else _load_registered_study(registry, base_name)
    )
    settings = _apply_options(replace(base_settings or StudySettings(origin), origin=origin), options)
    if not (definition or path_exists(file)):
        if base is None or options.overrides or options.unset or options.data_path:
            raise InputError(
                f"The protocol {settings.origin} is not on this host. Give its path to change the study."
            )
        note = f"{settings.origin} is not on this host, so the study runs as it is stored."
        return _build_stored_draft(
            base, name, previous, settings, projects.build_default_project(location), note
        )

    built_ins = releases.BuiltInResolver(registry, _load_earlier_release_versions(registry, previous))
    stored_protocols = built_ins.release.protocols
    is_unrecorded = built_ins.release == releases.UNRECORDED_RELEASE and not definition
    if (
        registry
        and previous
        and stored_settings
        and is_unrecorded
        and toml_files.read_built_in_protocol_texts(file, stored_protocols)
    ):
        reason = f"Sealbook 0.1.0 did not record the built-in protocol file of {name}"
        note = f"{reason}, so edits to its protocol, source and data are ignored. {_USE_NEW_NAME}"
        draft = _build_stored_draft(
            previous, name, previous, settings, projects.build_default_project(location), note
        )
        lacks_data = any(
            split.sha256 in registry.store.tombstones.omitted_digests for split in previous.splits.values()
        )
        has_new_data = settings.data_path != stored_settings.data_path and not lacks_data
        if has_new_data or settings.overrides != stored_settings.overrides:
            raise InputError(f"{reason}, so --set, --unset and --data cannot change it.\n{_USE_NEW_NAME}")
        return _reload_splits(draft, file, built_ins) if lacks_data else draft

    document = (
        copy.deepcopy(definition.document) if definition else toml_files.read_protocol(file, stored_protocols)
    )
    directory = file.resolve().parent
    scanner = SecretScanner.from_directories(directory)
    recorded = [base.protocol.to_canonical_dict(), vars(base_settings)] if base and base_settings else []
    option_values = {"--as": name, "--budget": settings.budget, "--data": settings.data_path}
    option_values |= {f"--set {key}": text for key, text in settings.overrides.items()}
    draft_secrets.require_no_secret_in_settings(scanner, {**option_values, **document}, recorded)
    protocol, undeclared = _build_protocol(document, file, name, settings)
    job_graph.require_storable_seeds(protocol)
    if origin in toml_files.find_built_in_protocols():
        project = projects.build_default_project(location)
    else:
        location.require_unambiguous_registry(directory)
        project = projects.locate_project(directory)

    def capture_storable_source(function: str, description: str, registered_hash: str | None) -> Source:
        captured = capture_full_source(function, description, registered_hash)
        if captured.sha256 == registered_hash:  # already stored, including any private module
            return captured
        captured = captured.drop_private_files()
        if captured.sha256 != registered_hash:
            draft_secrets.require_no_secret_in_source(scanner, captured)
        return captured

    def capture_full_source(function: str, description: str, registered_hash: str | None) -> Source:
        if definition and function in definition.excerpts:
            captured = capture.capture_source(function, directory, description, definition.excerpts[function])
            stored = releases.find_registered_excerpt(registry, captured, registered_hash, definition)
            return capture.capture_source(function, directory, description, stored) if stored else captured
        return built_ins.get_source(function, directory, description)

    registered_hashes = {stage: code.source_sha256 for stage, code in base.code.items()} if base else {}
    sources = {
        stage.name: capture_storable_source(
            stage.run, f'Stage "{stage.name}"', registered_hashes.get(stage.name)
        )
        for stage in protocol.stage
    }
    for stage, param in undeclared:
        _require_known_parameter(protocol, stage, param, sources[stage])
    draft = Draft(
        protocol=protocol,
        settings=replace(
            settings,
            folders={
                stage: code.import_root or settings.folders.get(stage, "") for stage, code in sources.items()
            },
            tables=[table.model_dump() for table in protocol.table],
            report=protocol.report,
            project=str(location.project) if location.project else None,
        ),
        previous=previous,
        release=Release(
            built_ins.release.number,
            {} if definition else toml_files.read_built_in_protocol_texts(file, stored_protocols),
        ),
        code={stage: job_graph.CodeReference(code.function, code.sha256) for stage, code in sources.items()},
        project=project,
        check_staleness=StalenessChecker(registry, project) if registry else None,
        sources=tuple(sources.values()),
        directory=directory,
    )
    if protocol.data is None:
        return draft
    loader = capture_storable_source(protocol.data.load, "data.load", base.loader_sha256 if base else None)
    draft = replace(draft, loader_sha256=loader.sha256, sources=(*draft.sources, loader))
    draft = _add_splits_to_draft(draft, protocol.data, loader, directory, base, base_settings)
    stored_splits = {split.sha256 for split in base.splits.values()} if base else set()
    draft_secrets.require_no_secret_in_splits(
        scanner, (split for split in draft.splits.values() if split.sha256 not in stored_splits)
    )
    loader_values = {"the loader's facts": draft.facts, "data": draft.protocol.to_canonical_dict()["data"]}
    draft_secrets.require_no_secret_in_settings(
        scanner, loader_values, [recorded, base.facts if base else ""]
    )
    return draft


def _build_protocol(
    document: toml_files.Document, file: Path, name: str, settings: StudySettings
) -> tuple[Protocol, list[tuple[str, str]]]:
    """Validate the protocol `document` from `file`, with `name` and the overrides in `settings` applied.

    Returns:
        The protocol, and a (stage, parameter) pair for each parameter that an override sets and `document`
        does not declare.
    """
    validate_protocol(document, file.name)
    document["name"] = name
    undeclared = overrides.apply_overrides(document, settings.overrides)
    if settings.data_path:
        if "data" not in document:
            raise InputError(f"--data was given, but {file.name} has no [data] section.")
        document["data"].setdefault("args", {})["path"] = settings.data_path
    protocol = validate_protocol(document, f"{file.name} with its overrides")
    job_graph.require_within_job_limits(protocol)
    return protocol, undeclared


def _load_registered_study(
    registry: Registry | None, study: str
) -> tuple[StudySettings | None, Version | None]:
    if registry is None:
        return None, None
    with registry.db.read() as connection:
        settings = get_study_settings(connection, study)
        current = versions.load_current_version(connection, study)
    return settings and settings.relocate_paths(registry.db.location.project), current


def _load_earlier_release_versions(registry: Registry | None, current: Version | None) -> list[Version]:
    """Return all of a study's versions, oldest first, if its `current` one is from another Sealbook release.

    Return an empty list if `current` uses the installed release, or if the study is not registered.
    """
    if registry is None or current is None or current.release.is_installed:
        return []
    with registry.db.read() as connection:
        return [
            versions.load_version(connection, version_id)
            for version_id in sorted(list_version_ids(connection, current.study))
        ]


def _apply_options(settings: StudySettings, options: StudyOptions) -> StudySettings:
    merged = dict(settings.overrides) | ({"data.path": settings.data_path} if settings.data_path else {})
    merged = overrides.merge_overrides(merged, options.unset, options.overrides)
    path = merged.pop("data.path", None)
    if (raw_path := options.data_path or options.overrides.get("data.path")) is not None:
        path = raw_path if "://" in raw_path else str(Path(raw_path).expanduser().resolve())
        reject_password_in_url("--data", path)
        if "://" not in path and not path_exists(Path(path)):
            raise InputError(f"--data {raw_path}: there is no such file or directory.")
    return replace(settings, overrides=merged, data_path=path, budget=options.budget or settings.budget)


def _reload_splits(draft: Draft, file: Path, built_ins: releases.BuiltInResolver) -> Draft:
    """Run the study's data loader again, and return a copy of `draft` with the loaded splits.

    This is needed when the study was imported from an archive that omitted the splits' data.

    Args:
        draft: The study's definition, built from its version in the registry.
        file: The protocol file. The paths of the loader and its data are read from it, since the stored
            protocol has no file paths.
        built_ins: Provides the loader's source code.

    Raises:
        InputError: The loader no longer returns the registered splits.
    """
    spec, directory = draft.protocol.data, file.resolve().parent
    assert spec, "only a study with a loader has splits"
    declared = toml_files.read_protocol(file).get("data", {})
    if path := draft.settings.data_path or declared.get("args", {}).get("path"):
        spec = spec.model_copy(update={"args": spec.args | {"path": path}})
    function = spec.load if is_installed_function(spec.load) else declared.get("load", spec.load)
    splits = loading.run_loader(
        spec, built_ins.get_source(function, directory, "data.load"), directory
    ).splits
    reloaded = replace(draft, splits=splits)
    if reloaded.fingerprint != draft.fingerprint:
        raise InputError(
            f"The loader of {draft.protocol.name} no longer returns the registered splits.\n"
            "Give the original data with --data, or run `sealbook repair --from` a full archive."
        )
    return reloaded


def _build_stored_draft(
    base: Version, name: str, previous: Version | None, settings: StudySettings, project: Project, note: str
) -> Draft:
    """Build a study's definition (a draft) from the registered version `base`, without reading any file.

    Args:
        base: The version whose stored protocol, source and splits are used.
        name: The study name to give the draft.
        previous: The latest registered version of the study called `name`, if any.
        note: A notice to show to the user.
    """
    protocol = validate_protocol(base.protocol.to_canonical_dict() | {"name": name}, "--as")
    return Draft(
        protocol,
        settings,
        previous,
        base.release,
        base.code,
        project,
        base.get_stale_job_file_changes,
        base.splits,
        base.facts,
        base.loader_sha256,
        note=note,
    )


def _add_splits_to_draft(
    draft: Draft,
    spec: DataSpec,
    loader: Source,
    directory: Path,
    base: Version | None,
    stored_settings: StudySettings | None,
) -> Draft:
    path = spec.args.get("path")
    if isinstance(path, str) and path and "://" not in path:
        relative = os.path.relpath(path, directory)
        # Only the path that was read before may be absent. Any other missing path is an error.
        is_known_path = stored_settings and (
            relative == stored_settings.data_read or path == stored_settings.data_path
        )
        if base and is_known_path and not path_exists(Path(path)):
            # The stored splits keep the `seen_before` that their loader declared.
            protocol_as_stored = _add_seen_before_declaration(
                draft.protocol, base.protocol.data.seen_before if base.protocol.data else ""
            )
            is_same_spec = (
                base.protocol.to_canonical_dict().get("data")
                == protocol_as_stored.to_canonical_dict()["data"]
            )
            if is_same_spec and base.loader_sha256 == loader.sha256:
                note = f"{path} is not on this host, so the stored splits are used."
                return replace(
                    draft, protocol=protocol_as_stored, splits=base.splits, facts=base.facts, note=note
                )
        draft = replace(draft, settings=replace(draft.settings, data_read=relative))
    with tracing.trace_loader_reads(ProjectBoundary(draft.project)) as read_paths:
        loaded_data = loading.run_loader(spec, loader, directory)
    splits = loaded_data.splits
    data_files = projects.select_data_files(
        [*read_paths, path] if isinstance(path, str) else read_paths, splits.values()
    )
    project = replace(
        draft.project,
        data_files=data_files,
        split_files=split_files.serialize_example_file_paths(splits.values()),
    )
    protocol = _add_seen_before_declaration(draft.protocol, loaded_data.seen_before)
    return replace(draft, protocol=protocol, splits=splits, facts=loaded_data.facts, project=project)


def _add_seen_before_declaration(protocol: Protocol, seen_before: str) -> Protocol:
    """Return `protocol` with `data.seen_before` set, unless it is already set or `seen_before` is empty.

    `seen_before` is the data loader's statement of how the held-out data was used before. It is copied into
    the protocol because `sealbook audit` reads it from there.
    """
    if not seen_before or protocol.data is None or protocol.data.seen_before:
        return protocol
    document = protocol.model_dump(exclude_defaults=True)
    document["data"]["seen_before"] = seen_before
    return validate_protocol(document, "What the loader returned")


def _require_known_parameter(protocol: Protocol, stage: str, param: str, code: Source) -> None:
    """Raise `InputError` if the parameter in `--set stage.param=...` appears nowhere in the stage's `code`.

    This catches typos in parameters that the protocol does not declare.
    """
    declared = protocol.stages[stage]
    word = param if param in declared.params else param.rpartition(".")[2]  # a key inside a table
    mention = re.compile(rb"""["']%b["']|\b%b: """ % ((re.escape(word).encode(),) * 2))
    if not any(mention.search(content) for content in code.files.values()):
        known_names = {
            *overrides.list_parameter_paths(declared.params | declared.grid),
            *overrides.STAGE_SETTINGS,
        } - {param}
        raise InputError(
            f'--set {stage}.{param}: "{stage}" has no parameter "{param}". {suggest_name(param, known_names)}'
        )
