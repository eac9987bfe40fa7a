"""Distinguishes the path of a protocol from the name of a study."""

from pathlib import Path

from registry.disks import is_regular_file


def is_protocol_path(study: str) -> bool:
    """Return whether the argument `study` is a path to a protocol file or directory, not a study's name."""
    is_python = study.endswith(".py") and is_regular_file(Path(study))
    return is_python or study.lower().endswith(".toml") or "/" in study or study in (".", "..")
