"""The commands `sealbook new`, which writes a starter study, and `upgrade`, which migrates the database."""

import re
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from registry import progress
from registry.cli.options import get_database_location
from registry.errors import InputError


def create_starter_study(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty directory.", show_default=False)
    ],
) -> None:
    """Write a small working study to start from.

    Example: sealbook new demo && sealbook run demo --open
    """
    from registry.terminal.output import create_console, render_text

    directory = directory.expanduser()
    name = re.sub(r"[^\w-]+", "-", directory.resolve().name).strip("-")[:100] or "study"
    starter = {file.name: file for file in (files("registry.cli") / "starter").iterdir() if file.is_file()}
    protocol = starter.pop("starter.toml").read_text().replace('name = "starter"', f'name = "{name}"')
    contents = {f"{name}.toml": protocol} | {file: entry.read_text() for file, entry in starter.items()}
    if existing_files := [file for file in contents if (directory / file).exists()]:
        raise InputError(
            f"{directory / existing_files[0]} exists already, and nothing was written. "
            "Choose another directory."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for file, content in contents.items():
            (directory / file).write_text(content)
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}.") from None
    path = shlex.quote(str(directory / f"{name}.toml"))
    message = (
        f"Wrote {', '.join(sorted(contents))} to {directory}. Next:\n"
        f"  sealbook run {path} --rehearse test=validation   # try every stage, with the test split sealed\n"
        f"  sealbook run {path} --open                       # open it, which cannot be undone"
    )
    create_console().print(render_text(message), soft_wrap=True)


def upgrade_registry(context: typer.Context) -> None:
    """Migrate a registry to this release's schema, wholly or not at all.

    Example: sealbook --db old/registry.db upgrade
    """
    from registry.db.engine import revisions
    from registry.db.engine.database import Database
    from registry.disks import path_exists
    from registry.handle import Registry
    from registry.seal import rollback_recovery

    database_location = get_database_location(context)
    if database_location.file and not path_exists(database_location.file):
        raise InputError(f"There is no registry at {database_location}.")
    database = Database(database_location)
    context.call_on_close(database.close)
    with progress.track_task("Upgrading the schema"):
        old_revision, new_revision = revisions.upgrade_schema(database)
    registry = Registry(database)
    registry.add_git_ignore_rules()
    rollback_recovery.try_write_opening_markers(registry)
    print(
        f"Schema {new_revision} is the newest: nothing to do."
        if old_revision == new_revision
        else f"Upgraded {old_revision} to {new_revision}."
    )
