"""Building work orders: the descriptions from which a worker process runs a job or a group of jobs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from registry.db.attempts.traces import list_exposed_path_keys
from registry.db.studies.sources import get_source_file_hashes
from registry.execution.devices import discovery
from registry.execution.scheduler import plan
from registry.formats.hashing import to_canonical_json
from registry.handle import Registry
from registry.model.job_graph import JobSpec
from registry.model.order import WorkOrder
from registry.model.project import Project, TraceSettings
from registry.model.version import Version
from registry.project import git
from registry.registration.draft import Draft


class WorkOrderBuilder:
    """A callable that takes a group of jobs of the study `version`, and returns their `WorkOrder`.

    Args:
        draft: The loaded study from which `version` was registered.
        ids_by_key: Each job's database ID, by job key.
        retry_until: The ID of a ledger event. Jobs that failed up to that event are retried; 0 retries none.
        threads: The thread count of every job, or None for the default.
    """

    def __init__(
        self,
        registry: Registry,
        draft: Draft,
        version: Version,
        project: Project,
        ids_by_key: Mapping[str, int],
        retry_until: int,
        threads: int | None,
    ) -> None:
        self._registry, self._draft, self._version, self._project = registry, draft, version, project
        self._ids_by_key, self._retry_until, self._threads = ids_by_key, retry_until, threads
        self._stages, self._stage_sizes = draft.protocol.stages, Counter(job.stage for job in draft.jobs)
        self._source_files = registry.db.read_with_retry(
            lambda connection: {
                name: get_source_file_hashes(connection, code.source_sha256)
                for name, code in draft.code.items()
            }
        )
        self._exposing_files = registry.db.read_with_retry(list_exposed_path_keys)

    def __call__(self, group: Sequence[JobSpec]) -> WorkOrder:
        stage, code, sealed = self._stages[group[0].stage], group[0].code, group[0].sealed
        if sealed:  # earlier held-out jobs may have written more exposing files
            self._exposing_files = self._registry.db.read_with_retry(list_exposed_path_keys)
        return WorkOrder(
            study=self._version.study,
            version_id=self._version.id,
            stage=stage.name,
            job_ids=tuple(self._ids_by_key[job.key] for job in group),
            labels=tuple(job.label for job in group),
            params=tuple(to_canonical_json(job.params) for job in group),
            contexts=tuple(to_canonical_json(job.context) for job in group),
            function=code.function,
            source_sha256=code.source_sha256,
            source_files=self._source_files[stage.name],
            from_other_release=self._version.release.requires_stored_source(code.function),
            held_out=tuple(self._draft.protocol.held_out),
            source_directory=self._draft.settings.folders.get(stage.name, ""),
            together=stage.together,
            timed=stage.timed,
            timeout=stage.timeout,
            budget=plan.get_budget_name(self._draft, stage.name),
            retry_until=self._retry_until,
            tracking=TraceSettings(
                self._project,
                tuple(stage.files),
                tuple(stage.ignore),
                sealed,
                tuple(self._exposing_files),
                *self._git_state,
                readable=tuple(group[0].context.get("splits", ())),
            ),
            threads=self._threads
            or discovery.choose_thread_count(job_count=self._stage_sizes[stage.name], timed=stage.timed),
            args=stage.args,
        )

    @cached_property
    def _git_state(self) -> tuple[str | None, int | None]:
        return git.read_git_state(Path(self._project.root))
