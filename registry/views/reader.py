"""Read-only access to a registry from Python."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from registry import limits
from registry.db.engine.location import resolve_database_location
from registry.db.reporting import user_sql
from registry.db.reporting.development_rows import is_development_file
from registry.db.seal.openings import is_split_readable
from registry.db.storage.files import is_stored_as_kind
from registry.db.studies.jobs import get_code_by_stage
from registry.errors import InputError, SealedError
from registry.formats.arrays import Arrays, decode_arrays
from registry.handle import Registry
from registry.model.row_set import RowSet
from registry.model.version import VersionName
from registry.studies import lookup

if TYPE_CHECKING:
    from pandas import DataFrame

_ARRAY_FILE_KINDS = ("arrays", "weights", "data")


class Reader:
    """Read-only access to a registry's SQL views, and to the stored files that their rows reference by hash.

    Create one with `sealbook.connect`. It is a context manager that closes its connections on exit. Held-out
    outputs are not visible until their study has been opened.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def sql(self, select: str, /, **params: Any) -> list[dict[str, Any]]:
        """Run one read-only SQL query on the registry's views.

        Args:
            select: The statement, with `:name` placeholders.
            **params: The value of each placeholder. NumPy scalars are accepted.

        Returns:
            One dict for each row, keyed by column name. JSON columns are strings.

        Raises:
            InputError: `select` is not a valid query.
        """
        return list(self._fetch_rows(select, **params).to_dicts())

    def frame(self, select: str, /, **params: Any) -> "DataFrame":
        """Run one read-only SQL query on the registry's views, and return its rows as a DataFrame.

        Args:
            select: The statement, with `:name` placeholders.
            **params: The value of each placeholder. NumPy scalars are accepted.

        Returns:
            The rows that `sql` would return. Integer and boolean columns have nullable dtypes.

        Raises:
            InputError: `select` is not a valid query.
        """
        from registry.views import frames

        return frames.build_frame(self._fetch_rows(select, **params))

    def runs(
        self, study: str, stage: str | None = None, sort: str | None = None, descending: bool = False
    ) -> "DataFrame":
        """Return a table of a study's jobs and trials, with their parameters and last metric values.

        Args:
            study: The study's name, or `name@version` for an earlier version.
            stage: The only stage to include, together with its rehearsal. By default, all stages.
            sort: The column to sort by. Stages without that column are omitted.
            descending: Whether to put the highest value of `sort` first.

        Returns:
            A DataFrame with one row for each job or trial, with the parameters that vary and each metric's
            last value.

        Raises:
            InputError: The study, the stage or the column `sort` does not exist.
        """
        from registry.views import frames
        from registry.views.runs import load_run_table

        for parameter_name, value in (("stage", stage), ("sort", sort)):
            if value is not None:
                limits.validate_text(parameter_name, value)
        version = self._find_version(study)
        with self._registry.db.read() as connection:
            run_table = load_run_table(connection, version, stage)
        return frames.build_runs_frame(run_table, self._fetch_rows, version.study, sort, descending)

    def metrics(self, study: str, name: str | None = None, stage: str | None = None) -> "DataFrame":
        """Return the metric values that a study's jobs logged.

        Args:
            study: The study's name, or `name@version` for an earlier version.
            name: The only metric to include. By default, all metrics.
            stage: The only stage to include. By default, all stages.

        Returns:
            A DataFrame with one row for each logged value, with the parameters that vary, sorted by job,
            metric and step.

        Raises:
            InputError: The study or the stage does not exist, or the study has logged no metric `name`.
        """
        from registry.views import frames

        version = self._find_version(study)
        with self._registry.db.read() as connection:
            stages = get_code_by_stage(connection, version.version_id)
        return frames.build_metrics_frame(self._fetch_rows, version.study, stages, name, stage)

    def results(self, study: str) -> "DataFrame":
        """Return the results that a study's stages reported.

        Args:
            study: The study's name, or `name@version` for an earlier version.

        Returns:
            A DataFrame with one row for each result, and a column for each label and each parameter that
            varies.

        Raises:
            InputError: The study does not exist.
        """
        from registry.views import frames

        return frames.build_results_frame(self._fetch_rows, self._find_version(study).study)

    def claims(self, study: str) -> "DataFrame":
        """Return a study's claims with their estimates and verdicts.

        Args:
            study: The study's name, or `name@version` for an earlier version.

        Returns:
            A DataFrame with one row for each claim, in the protocol's order.

        Raises:
            InputError: The study does not exist.
        """
        from registry.views import frames

        return frames.build_claims_frame(self._fetch_rows, self._find_version(study).study)

    def file(self, sha256: str) -> bytes:
        """Read a file that a job stored with `job.file`.

        Args:
            sha256: The file's hash, from the `files` view.

        Returns:
            The file's content.

        Raises:
            InputError: The registry has no stored file with this hash.
        """
        return self._registry.store.get(self._require_readable_file(sha256, ("file",), "stored file"))

    def arrays(self, sha256: str) -> Arrays:
        """Read a stored set of NumPy arrays, such as a checkpoint, per-example outcomes or a data split.

        Args:
            sha256: The hash of the stored arrays, from a view such as `checkpoints` or `artifacts`.

        Returns:
            The NumPy arrays by name.

        Raises:
            InputError: The registry has no arrays with this hash.
            SealedError: The hash identifies a held-out split that has not been opened.
        """
        return decode_arrays(
            self._registry.store.get_buffer(self._require_readable_file(sha256, _ARRAY_FILE_KINDS, "arrays"))
        )

    def source(self, sha256: str) -> bytes:
        """Read a source file that the registry stored for a study.

        Args:
            sha256: The file's hash, from the `sources` view.

        Returns:
            The file's content.

        Raises:
            InputError: The registry has no source file with this hash.
        """
        return self._registry.store.get(self._require_readable_file(sha256, ("source",), "source file"))

    def close(self) -> None:
        """Close the reader's database connections."""
        self._registry.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch_rows(self, select: str, /, **params: Any) -> RowSet:
        return user_sql.fetch_user_query(
            self._registry.db, _check_query(select), **_convert_numpy_scalars(params)
        )

    def _find_version(self, study: str) -> VersionName:
        with self._registry.db.read() as connection:
            return lookup.resolve_version(connection, str(study))

    def _require_readable_file(self, sha256: str, kinds: tuple[str, ...], description: str) -> str:
        limits.validate_text("sha256", sha256)
        with self._registry.db.read() as connection:
            stored_kinds = [kind for kind in kinds if is_stored_as_kind(connection, sha256, kind)]
            if not stored_kinds:
                raise InputError(f'This registry has no {description} with the hash "{sha256}".')
            if "data" in stored_kinds and not is_split_readable(connection, sha256):
                raise SealedError("that split is sealed. It can be read once its study has been opened.")
        return sha256


class DevelopmentReader(Reader):
    """A `Reader` that sees only development data, and no held-out data or output of any study.

    The function that builds a study's custom report section receives this reader until the study has been
    opened.
    """

    def arrays(self, sha256: str) -> Arrays:
        """Read the arrays with the hash `sha256`. Raise `SealedError` unless they are development data."""
        self._require_development_file(sha256, _ARRAY_FILE_KINDS, "those arrays are")
        return super().arrays(sha256)

    def file(self, sha256: str) -> bytes:
        """Read the stored file with the hash `sha256`. Raise `SealedError` unless it is development data."""
        self._require_development_file(sha256, ("file",), "that file is")
        return super().file(sha256)

    def _fetch_rows(self, select: str, /, **params: Any) -> RowSet:
        return user_sql.fetch_development_rows(
            self._registry.db, _check_query(select), **_convert_numpy_scalars(params)
        )

    def _require_development_file(self, sha256: str, kinds: tuple[str, ...], subject: str) -> None:
        with self._registry.db.read() as connection:
            is_stored = any(is_stored_as_kind(connection, sha256, kind) for kind in kinds)
            if is_stored and not is_development_file(connection, sha256):
                raise SealedError(
                    f"{subject} held out, and a study's section sees only development data "
                    "until the study has been opened."
                )


def _check_query(select: object) -> str:
    return limits.validate_text("The query", select, limits.MAX_JSON_LENGTH)


def _convert_numpy_scalars(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` with NumPy scalars converted to Python values.

    SQLite would bind them as blobs, which match no value.
    """
    return {
        name: value.item() if isinstance(value, np.number | np.bool_) else value
        for name, value in params.items()
    }


def connect(db: str | os.PathLike[str] | None = None) -> Reader:
    """Open a registry for reading.

    Args:
        db: The registry's path or database URL. By default, the registry that the `sealbook` commands would
            use.

    Returns:
        A `Reader`, which can be used as a context manager.

    Raises:
        InputError: There is no registry at that location.
    """
    return Reader(Registry.open(resolve_database_location(db)))
