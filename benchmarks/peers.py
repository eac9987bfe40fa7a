"""Locate the virtual environment of the tools that the benchmarks compare Sealbook with."""

from pathlib import Path

_PROGRAM_DIRECTORY = Path(__file__).parents[1] / ".venv-peers" / "bin"


def find_comparison_tool_path(name: str) -> str:
    """Return the path of the program `name` in `.venv-peers`, or exit if it is not installed there.

    That virtual environment has the tools that Sealbook is compared with, such as MLflow and DVC.
    """
    if not (path := _PROGRAM_DIRECTORY / name).exists():
        raise SystemExit(f"This benchmark needs {path}. Run `make peers` to install it.")
    return str(path)
