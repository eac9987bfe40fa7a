"""Imports the copy of a job's source code that was captured for it, instead of the current files on disk.

This applies to the job's process and to the workers that it starts. Workers of `multiprocessing` and joblib
inherit `sys.path`, but not the finders in `sys.meta_path`. The source is therefore written to a directory on
`sys.path`, with a manifest from which a worker rebuilds the finder. Workers import this module without the
rest of Sealbook, so it uses only the standard library.
"""

from __future__ import annotations

import json
import linecache
import os
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

COPY_PREFIX = "sealbook-source-"
_MANIFEST = "sealbook-manifest.json"
_WORKER_MAIN = "__mp_main__"  # the name under which a worker runs its parent's script


class CapturedFile(NamedTuple):
    """An in-memory copy of one source file, which a job runs instead of the file on disk."""

    origin: str  # the original absolute path, which becomes `__file__`
    traceback_name: str
    content: bytes


class SourceFinder:
    """An import finder and loader that loads modules from in-memory copies, under their original paths.

    Args:
        modules: The copy of each module's file, by module name. A package with no `__init__.py` has None.
        import_roots: The directories in which to search for submodules that are not in `modules`.
    """

    def __init__(self, modules: Mapping[str, CapturedFile | None], import_roots: Sequence[str]) -> None:
        self.modules, self._import_roots = modules, import_roots

    def save_modules(self, directory: Path) -> None:
        """Write this finder's modules to `directory`, with a JSON manifest for `load_saved_modules`.

        Each module is written at its import path, such as `a/b.py` for `a.b`.
        """
        for name, file in self.modules.items():
            if file:
                path = _get_saved_module_path(directory, name, file.origin)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.content)
        modules = {name: file and (file.origin, file.traceback_name) for name, file in self.modules.items()}
        manifest = {"modules": modules, "import_roots": self._import_roots}
        (directory / _MANIFEST).write_text(json.dumps(manifest))

    @classmethod
    def load_saved_modules(cls, directory: Path) -> SourceFinder:
        """Rebuild the finder that `save_modules` saved in `directory`."""
        manifest = json.loads((directory / _MANIFEST).read_bytes())
        modules = dict.fromkeys(manifest["modules"])
        for name, entry in manifest["modules"].items():
            if entry:
                origin, traceback_name = entry
                content = _get_saved_module_path(directory, name, origin).read_bytes()
                modules[name] = CapturedFile(origin, traceback_name, content)
        return cls(modules, manifest["import_roots"])

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the import spec of the module `fullname`, or None if this finder has no copy of it."""
        if fullname not in self.modules:
            return None
        file = self.modules[fullname]
        loader: Any = self
        is_package = not file or _is_package(file.origin)
        spec = ModuleSpec(fullname, loader, origin=file.origin if file else None, is_package=is_package)
        spec.has_location = bool(file)
        if spec.submodule_search_locations is not None:
            parts = fullname.split(".")
            spec.submodule_search_locations += [str(Path(root, *parts)) for root in self._import_roots]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which selects the default module type."""

    def get_code(self, fullname: str) -> CodeType:
        """Return the code object of the module `fullname`. `python -m` calls this, not `exec_module`."""
        return _compile_file(self.modules[fullname] or CapturedFile("", fullname, b""))

    def exec_module(self, module: ModuleType) -> None:
        """Execute this finder's copy of the source of `module` in the module's namespace."""
        if file := self.modules[module.__name__]:
            execute_file(file, module)


def execute_file(file: CapturedFile, module: ModuleType) -> None:
    """Compile `file`, an in-memory copy of a source file, and execute it in the namespace of `module`."""
    exec(_compile_file(file), module.__dict__)


def _compile_file(file: CapturedFile) -> CodeType:
    name, content = file.traceback_name, file.content
    linecache.cache[name] = (len(content), None, decode_source(content).splitlines(True), name)
    return compile(content, name, "exec", dont_inherit=True)


def install_worker_hooks() -> None:
    """Make this worker process run the same copy of the source code as the job that started it.

    The hooks apply to imports, and to the main script that `multiprocessing` runs again in a worker. They
    look on `sys.path` for a directory that `SourceFinder.save_modules` wrote. Without one they do nothing,
    so other subprocesses are unaffected.
    """
    run_path_from_disk = runpy.run_path

    def run_path(path_name: Any, init_globals: Any = None, run_name: str | None = None) -> dict[str, Any]:
        script = _find_script(path_name) if run_name == _WORKER_MAIN else None
        if script is None:
            return run_path_from_disk(path_name, init_globals, run_name)
        sys.modules[_WORKER_MAIN] = module = ModuleType(_WORKER_MAIN)
        module.__file__ = script.origin
        execute_file(script, module)
        return vars(module)

    # `multiprocessing.spawn` passes the parent's `__main__.__file__` to this function, and has no other hook.
    runpy.run_path = run_path
    sys.meta_path.insert(0, _WorkerFinder())


class _WorkerFinder:
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return next(filter(None, (finder.find_spec(fullname) for finder in _list_finders())), None)


def _find_script(path: str) -> CapturedFile | None:
    files = (file for finder in _list_finders() for file in finder.modules.values() if file)
    return next((file for file in files if os.path.normpath(file.origin) == path), None)


def _list_finders() -> Iterator[SourceFinder]:
    for entry in sys.path:
        is_copy = isinstance(entry, str) and entry.rpartition(os.sep)[2].startswith(COPY_PREFIX)
        if is_copy and (finder := _load_finder(entry)):
            yield finder


@cache
def _load_finder(directory: str) -> SourceFinder | None:
    try:
        return SourceFinder.load_saved_modules(Path(directory))
    except FileNotFoundError:  # the job has ended
        return None


def _is_package(origin: str) -> bool:
    return Path(origin).name == "__init__.py"


def _get_saved_module_path(directory: Path, module_name: str, origin: str) -> Path:
    return directory / (module_name.replace(".", "/") + ("/__init__.py" if _is_package(origin) else ".py"))
