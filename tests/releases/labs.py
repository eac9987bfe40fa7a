"""Each release's fixtures are restored and upgraded once for each origin, and the tests copy the result."""

import shutil

import pytest

from tests.lab import Lab

# An origin says what is restored (a registry or the archive) and into which database.
ORIGINS = {
    "sqlite": ("registry", False),
    "postgres": ("registry", True),
    "archive": ("archive", False),
    "archive-into-postgres": ("archive", True),
}


def list_origins(*default_origins):
    """Return every origin as a test parameter. Those not in `default_origins` are marked `extended`."""
    return [
        pytest.param(origin, marks=() if origin in default_origins else pytest.mark.extended)
        for origin in ORIGINS
    ]


class RestoredLabs:
    """`get_server` returns the Postgres server, and is called only for an origin that needs it."""

    def __init__(self, tmp_path_factory, get_server):
        self._tmp_path_factory, self._get_server = tmp_path_factory, get_server
        self._templates = {}

    def create_empty(self, origin):
        _, is_postgres = ORIGINS[origin]
        return Lab(
            self._tmp_path_factory.mktemp(origin), self._get_server().create() if is_postgres else None
        )

    def get_read_only(self, release, origin="sqlite"):
        """Return the shared `Lab`, which the caller must not change, and what `release` recorded of it."""
        if (release, origin) not in self._templates:
            lab, (source, _) = self.create_empty(origin), ORIGINS[origin]
            self._templates[release, origin] = lab, release.restore(lab, source)
        return self._templates[release, origin]

    def create_copy(self, release, origin="sqlite"):
        """Return a `Lab` with its own project directory, database and store."""
        template, _ = self.get_read_only(release, origin)
        directory = shutil.copytree(
            template.directory, self._tmp_path_factory.mktemp(origin), dirs_exist_ok=True
        )
        database_name = template.db.rpartition("/")[2]
        return Lab(directory, self._get_server().create(database_name) if template.is_postgres else None)
