"""Imports a function from a saved copy of its source, regardless of later edits to the files on disk."""

import importlib
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from registry.errors import RefusedError
from registry.formats.hashing import hash_bytes
from registry.formats.project_files import normalize_newlines
from registry.model.script import is_script
from registry.model.source import (
    EXCERPT_HEADER,
    Source,
    is_built_in_function,
    is_installed_function,
    path_to_module_name,
)
from registry.project import code_ownership
from registry.project.startup.sealbook_source import COPY_PREFIX, CapturedFile, SourceFinder, execute_file
from registry.project.tracing import prepend_python_path
from registry.source.capture import find_import_root
from registry.source.scripts import preserve_main_module, run_as_main

_API_PACKAGES = ("sealbook", "registry")


def require_installed_source_unchanged(function: str, hashes: Mapping[str, str]) -> None:
    """Raise `RefusedError` if the installed package of `function` has changed since it was registered.

    Nothing is checked if `function` is in a user's file and not in an installed package.

    Args:
        function: A reference such as "package.module:function".
        hashes: The registered hash of each source file, by its path relative to the import root.
    """
    if not is_installed_function(function):
        return
    for path, expected in hashes.items():
        root = find_import_root(path_to_module_name(path).partition(".")[0])
        if root is None or not (root / path).is_file():
            problem = "is not installed on this host"
        elif hash_bytes(normalize_newlines((root / path).read_bytes())) != expected:
            problem = "differs on this host from the source that was registered"
        else:
            continue
        raise RefusedError(f"{path} {problem}.\nInstall the same release here, or run the study again.")


@contextmanager
def import_function(
    source: Source, protocol_directory: str | None = None, temporary_directory: Path | None = None
) -> Iterator[Callable[..., Any]]:
    """Import the saved source files in `source`, and yield the function that `source` names.

    If `source` is a script, the yielded function takes a list of command-line arguments and runs it. The
    user's modules are removed from `sys.modules` on exit, as two studies may use the same module names.

    Args:
        protocol_directory: The directory of the study's protocol file. It is searched, after the source's
            directory, for modules that `source` lacks, such as one that is imported by a computed name.
        temporary_directory: The parent directory of the copy of the source that worker processes import.
    """
    module_reference, _, function = source.function.rpartition(":")
    import_roots = (
        []
        if is_built_in_function(source.function)
        else list(dict.fromkeys(filter(None, [source.import_root, protocol_directory])))
    )
    if is_script(source.function):
        import_roots = list(
            dict.fromkeys([str(Path(source.import_root, module_reference).parent), *import_roots])
        )
    with ExitStack() as stack:
        stack.enter_context(add_import_paths(import_roots))
        if source.uses_installed_package:
            require_installed_source_unchanged(source.function, source.hashes)
            yield getattr(importlib.import_module(module_reference), function)
            return

        # A `TemporaryDirectory` would be deleted by an `atexit` handler, while workers may still import.
        copy_directory = tempfile.mkdtemp(prefix=COPY_PREFIX, dir=temporary_directory)
        stack.callback(shutil.rmtree, copy_directory, ignore_errors=True)
        if source.from_other_release:
            # The installed package now holds other code, so subprocesses must import the stored copy.
            source = replace(source, import_root=copy_directory)
            stack.enter_context(prepend_python_path(copy_directory))
        finder = _build_source_module_finder(source, import_roots)
        finder.save_modules(Path(copy_directory))
        displaced_modules = {
            name: sys.modules.pop(name) for name in list(sys.modules) if name in finder.modules
        }
        sys.meta_path.insert(0, finder)
        sys.path.insert(0, copy_directory)
        try:
            if is_script(source.function):
                script = _get_captured_file(source, module_reference)
                with preserve_main_module():
                    yield partial(run_as_main, script.origin, partial(execute_file, script))
            else:
                yield getattr(importlib.import_module(get_entry_module_name(source)), function)
        finally:
            sys.meta_path.remove(finder)
            for name in finder.modules:
                sys.modules.pop(name, None)
            sys.modules.update(displaced_modules)


@contextmanager
def add_import_paths(directories: Sequence[str]) -> Iterator[None]:
    """Add `directories` to `sys.path` within this context, just before site-packages.

    On exit, any of the user's own modules that were imported meanwhile are removed from `sys.modules`.
    """
    original_path, original_modules = list(sys.path), set(sys.modules)
    index = next(
        (i for i, entry in enumerate(original_path) if entry.endswith(("site-packages", "dist-packages"))),
        len(original_path),
    )
    sys.path[index:index] = [directory for directory in directories if directory not in original_path]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in [
            name for name in set(sys.modules) - original_modules if _is_project_module(sys.modules[name])
        ]:
            del sys.modules[name]
        sys.path[:] = original_path


def _is_project_module(module: object) -> bool:
    spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
    if not isinstance(spec, ModuleSpec):
        return False
    locations = [str(spec.origin)] if spec.has_location else list(spec.submodule_search_locations or ())
    return any(map(code_ownership.is_project_file, locations))


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback of `error`, omitting the leading frames of Sealbook and the import system."""
    package_directory, frame = str(Path(__file__).parents[1]), error.__traceback__
    internal_prefixes = (
        package_directory,
        "<frozen",
        importlib.__file__,
        contextmanager.__code__.co_filename,
    )
    while frame and frame.tb_next and frame.tb_frame.f_code.co_filename.startswith(internal_prefixes):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def get_entry_module_name(source: Source) -> str:
    """Return the name under which `import_function` imports the module that defines `source.function`."""
    name = path_to_module_name(source.function.rpartition(":")[0])
    is_reserved = name in sys.stdlib_module_names or name in _API_PACKAGES  # a file such as select.py
    return f"_{name}_stage" if is_reserved else name


def _build_source_module_finder(source: Source, import_roots: Sequence[str]) -> SourceFinder:
    modules: dict[str, CapturedFile | None] = {
        path_to_module_name(path): _get_captured_file(source, path) for path in source.files
    }
    modules[get_entry_module_name(source)] = modules.pop(
        path_to_module_name(source.function.rpartition(":")[0])
    )
    for name in list(modules):
        while name := name.rpartition(".")[0]:
            modules.setdefault(name, None)
    return SourceFinder(modules, import_roots)


def _get_captured_file(source: Source, path: str) -> CapturedFile:
    origin, content = str(Path(source.import_root, path)), source.files[path]
    # An excerpt's line numbers differ from the file's.
    return CapturedFile(
        origin, f"{origin} (excerpt)" if content.startswith(EXCERPT_HEADER) else origin, content
    )
