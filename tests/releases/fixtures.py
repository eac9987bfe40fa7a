"""The data that earlier releases stored, restored into a `Lab`.

Each numbered directory is a release, and the tests run on all of them. A new one needs these files:

| File | Holds |
|---|---|
| `make.py` | the script that made the rest with that release's code |
| `project.toml` | the user's files, which that script reads |
| `lab.tar.xz` | `project/`, a user's files; `sqlite/` and `postgres/`, each a `.sealbook`; and `dump.sql` |
| `archive.zip` | the SQLite registry, exported with its data |
| `recorded.json.xz` | the studies; for each registry its head, its views, and the results of an opening |
| `surface.json` | the public surface |
"""

import json
import lzma
import shutil
import tarfile
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

RELEASES_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class Release:
    directory: Path

    def __str__(self):
        return f"release{self.directory.name}"

    @cached_property
    def recorded(self):
        return json.loads(lzma.decompress((self.directory / "recorded.json.xz").read_bytes()))

    @cached_property
    def surface(self):
        return json.loads((self.directory / "surface.json").read_text("utf-8"))

    def get_run_arguments(self, state, source):
        """Return the arguments of `run` for each study in `state`. `source` is "own" or "installed"."""
        criteria = {"state": state, "source": source}.items()
        arguments_by_study = {
            name: study["run"]
            for name, study in self.recorded["studies"].items()
            if criteria <= study.items()
        }
        assert arguments_by_study, f"{self} has no {state} study with {source} source"
        return arguments_by_study

    def unpack(self, part, target):
        with tarfile.open(self.directory / "lab.tar.xz") as tar:
            members = [member for member in tar if member.name.startswith(f"{part}/")]
            for member in members:
                member.name = member.name.removeprefix(f"{part}/")
            tar.extractall(target, members, filter="data")

    def restore(self, lab, origin):
        """Fill an empty lab from the "registry" or the "archive", upgrade it, and return its record."""
        self.unpack("project", lab.directory)
        if origin == "archive":
            kind = "archive"
            lab.ok("import", shutil.copy(self.directory / "archive.zip", lab.directory))
        else:
            kind = "postgres" if lab.is_postgres else "sqlite"
            self.unpack(kind, lab.directory / ".sealbook")
        if kind == "postgres":
            with tarfile.open(self.directory / "lab.tar.xz") as tar, lab.client() as client:
                client.execute(tar.extractfile("dump.sql").read().decode())
        lab.ok("upgrade")
        return self.recorded[kind]


RELEASES = [Release(directory) for directory in sorted(RELEASES_DIRECTORY.glob("[0-9]*"))]
RELEASE_2 = Release(RELEASES_DIRECTORY / "2")


def transpose_table(table):
    """Return the rows of `table`, which maps each column name to its values."""
    return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]


def diff_views(lab, views):
    """Return up to three lost and three gained rows for each view that differs in its recorded columns."""
    differences_by_view = {}
    for view, table in views.items():
        rows = lab.sql(f"SELECT {', '.join(table)} FROM {view}")
        expected, actual = (
            Counter(zip(*table.values(), strict=True)),
            Counter(tuple(row.values()) for row in rows),
        )
        if expected != actual:
            differences_by_view[view] = {
                "lost": list(expected - actual)[:3],
                "gained": list(actual - expected)[:3],
            }
    return differences_by_view
