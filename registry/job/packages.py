"""Detects which packages a job imports, and looks up their versions."""

import builtins
import importlib
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import Any

from registry.project import code_ownership
from registry.release import RELEASE


@contextmanager
def record_imports(project_modules: Iterable[str]) -> Iterator[set[str]]:
    """Yield a set that collects the top-level modules that the user's code imports inside the `with` block.

    This wraps Python's import functions. Neither `sys.modules` nor an audit hook can tell which modules a job
    imports, because most libraries are already loaded when it starts. If a library that the user's code
    imported calls `importlib.import_module`, as Hydra does, that module is collected too.

    Args:
        project_modules: The names of modules to treat as the user's code, besides those in the project's
            files.
    """
    names: set[str] = set()
    is_project_module: dict[str, bool] = dict.fromkeys(project_modules, True)
    original_import, original_import_module = builtins.__import__, importlib.import_module

    def is_project_namespace(namespace: Mapping[str, Any]) -> bool:
        if (is_project := is_project_module.get(name := namespace.get("__name__", ""))) is None:
            is_project = is_project_module[name] = code_ownership.is_project_file(
                str(namespace.get("__file__"))
            )
        return is_project

    def import_and_record(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        module = original_import(name, globals, locals, fromlist, level)
        if not level and is_project_namespace(globals or sys._getframe(1).f_globals):
            names.add(name.partition(".")[0])
        return module

    def import_module_and_record(name: str, package: str | None = None) -> ModuleType:
        module = original_import_module(name, package)
        caller = sys._getframe(1).f_globals
        caller_package = str(caller.get("__name__")).partition(".")[0]
        if is_project_namespace(caller) or caller_package in names - {"registry"}:
            names.add(name.partition(".")[0])
        return module

    builtins.__import__, importlib.import_module = import_and_record, import_module_and_record
    try:
        yield names
    finally:
        builtins.__import__, importlib.import_module = original_import, original_import_module


def find_loaded_libraries(names: Iterable[str]) -> dict[str, str | None]:
    """Return the `__version__` of each module in `names` that is loaded from an installed library.

    The result maps each such name to its version, or to None if the module has no `__version__`.
    """
    declared_versions = {}
    for name in names:
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        path = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), "")
        if code_ownership.is_installed_library(path):
            declared_versions[name] = str(attributes["__version__"]) if "__version__" in attributes else None
    return declared_versions


def resolve_package_versions(declared_versions: Mapping[str, str | None]) -> dict[str, str]:
    """Return the versions of Python, Sealbook and each library in `declared_versions`, by name.

    Args:
        declared_versions: Each library's `__version__` attribute or None, by import name. The attribute is
            used only for a library that has no installed package metadata.
    """
    package_versions = {"python": platform.python_version(), "sealbook": RELEASE}
    for name, declared_version in declared_versions.items():
        package_versions |= get_installed_versions(name) or (
            {name: declared_version} if declared_version else {}
        )
    return package_versions


@cache
def get_installed_versions(name: str) -> dict[str, str]:
    """Return `{name: version}` for the installed distribution that provides the module `name`.

    If several distributions provide it, as for "google", return the version of each by distribution name. If
    none does, return an empty dict.
    """
    with suppress(metadata.PackageNotFoundError, ValueError):
        return {name: metadata.version(name)}
    providers = {
        provider: metadata.version(provider) for provider in _get_distributions_by_module().get(name, ())
    }
    return dict.fromkeys([name], *providers.values()) if len(providers) == 1 else providers


def clear_version_cache() -> None:
    """Clear the cached versions of installed packages, so that the next lookup reads them again.

    This is needed in a long-lived process, such as a Dask worker, because packages may be upgraded while it
    runs.
    """
    get_installed_versions.cache_clear()
    _get_distributions_by_module.cache_clear()


@cache
def _get_distributions_by_module() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
