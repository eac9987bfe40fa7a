"""Captures a stage's source: its module and the first-party modules that it imports, found statically."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

from registry import limits
from registry.disks import is_regular_file
from registry.errors import InputError, suggest_name
from registry.formats.project_files import normalize_newlines
from registry.formats.stdlib_3_11 import STDLIB_MODULE_NAMES
from registry.model.script import is_script
from registry.model.source import Source, is_built_in_function, is_installed_function, path_to_module_name
from registry.project.code_ownership import is_sealbook_file
from registry.project.private_files import find_private_files

_SEALBOOK_DIRECTORY = Path(__file__).resolve().parents[2] / "sealbook"


def find_import_root(module: str) -> Path | None:
    """Return the directory from which Python would import the top-level `module`, or None."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    locations = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return Path(locations[0]).parent if locations and locations[0] else None


def capture_source(
    reference: str, protocol_directory: Path, description: str, excerpt: bytes | None = None
) -> Source:
    """Read the module that `reference` names, and the first-party modules that it imports.

    Imports are found by parsing the files, which are not executed.

    Args:
        reference: "/path/file.py:function" or "package.module:function".
        protocol_directory: The directory of the study's protocol file, also searched for imported modules.
        description: Names the stage or data loader in error messages.
        excerpt: Source code to use as the content of the referenced file, which then need not exist.

    Returns:
        The content of all those files.

    Raises:
        InputError: The module or function does not exist, a file is unreadable or invalid, or the code uses a
            user module called `registry`.
    """
    module_reference, _, function = reference.rpartition(":")
    only_package = None
    if is_installed_function(reference):
        top_package = module_reference.partition(".")[0]
        root = find_import_root(top_package)
        entry = _find_module_file(module_reference, [root]) if root else None
        if root is None or entry is None:
            raise InputError(
                f'{description}: there is no module "{module_reference}", installed or beside the protocol.'
            )
        roots, entry_name = [root], module_reference
        # In site-packages, only the stage's own package is first-party.
        only_package = top_package if root.name in ("site-packages", "dist-packages") else None
    else:
        file = Path(module_reference).resolve()
        if excerpt is None and not is_regular_file(file):
            suggestion = suggest_name(file.name, (path.name for path in file.parent.glob("*.py")))
            raise InputError(f"{description}: there is no file {file}. {suggestion}")
        root = next(directory for directory in file.parents if not (directory / "__init__.py").is_file())
        entry = (file.relative_to(root).as_posix(), file)
        roots, entry_name = list(dict.fromkeys([root, file.parent, protocol_directory])), entry[0]

    files: dict[str, bytes] = {}
    locations: dict[str, Path] = {}
    pending = [entry]
    while pending:
        path, file = pending.pop()
        if path in files:
            continue
        locations[path] = file
        files[path] = excerpt if excerpt and path == entry[0] else _read_source_file(file)
        for module in (
            *_list_module_and_parents(path_to_module_name(path)),
            *list_imported_modules(path, files[path]),
        ):
            top_package = module.partition(".")[0]
            first_party = (
                top_package != "registry"
                and top_package not in STDLIB_MODULE_NAMES
                and only_package in (None, top_package)
            )
            # A user's module may be called sealbook, so Sealbook's package is identified by its path.
            if (
                first_party
                and (resolved := _find_module_file(module, roots))
                and _SEALBOOK_DIRECTORY not in resolved[1].resolve().parents
            ):
                pending.append(resolved)
    if not is_script(reference):
        _require_function_defined(function, entry[0], files[entry[0]], description)
    if (user_module := _find_module_file("registry", roots)) and not is_sealbook_file(
        str(user_module[1].resolve())
    ):
        _require_no_package_clash(user_module[0], files, description)
    private = frozenset() if is_built_in_function(reference) else _find_private_paths(locations, entry[0])
    return Source(f"{entry_name}:{function}", files, str(root), private_paths=private)


def _find_private_paths(locations: dict[str, Path], entry_path: str) -> frozenset[str]:
    """Return the paths of the modules in `locations` that are private, and so must not be stored.

    In general, a module is private if git ignores it, or if it is untracked and named like a credentials
    file. The file at `entry_path` is never private, nor is the `__init__.py` of a package with a stored
    module.

    Args:
        locations: The file on disk of each module, by its path relative to the import root.
        entry_path: The path of the module that defines the stage's or data loader's function.
    """
    imported = [file for path, file in locations.items() if path != entry_path]
    private_files = find_private_files(imported, locations[entry_path].parent)
    stored = [path for path, file in locations.items() if file not in private_files]
    packages = {f"{parent}/__init__.py" for path in stored for parent in PurePosixPath(path).parents}
    return frozenset(locations.keys() - stored - packages)


def _read_source_file(file: Path) -> bytes:
    try:
        limits.require_within_limit(
            f"The size of {file} in bytes", file.stat().st_size, limits.MAX_SOURCE_BYTES
        )
        return normalize_newlines(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the source file {file}: {error.strerror}.") from None


@lru_cache(maxsize=1024)
def list_imported_modules(path: str, content: bytes) -> tuple[str, ...]:
    """Return the sorted names of the modules that a Python file may import, and of their parent packages.

    Imports nested in functions and other blocks are included. Imports made by the imported modules are not.

    Args:
        path: The file's path relative to its `sys.path` entry, used to resolve relative imports.
        content: The file's source code.
    """
    package = PurePosixPath(path).parent.parts
    names = []
    for node in ast.walk(_parse_source(path, content)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            base += [node.module] if node.module else []
            names += [".".join([*base, alias.name]) for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [
                a.value for a in node.args[:1] if isinstance(a, ast.Constant) and isinstance(a.value, str)
            ]
    return tuple(sorted({module for name in names for module in _list_module_and_parents(name)}))


def _list_module_and_parents(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[: i + 1]) for i in range(len(parts)) if all(parts[: i + 1]))


def _find_module_file(module: str, roots: list[Path]) -> tuple[str, Path] | None:
    stem = module.replace(".", "/")
    candidates = ((path, root / path) for root in roots for path in (f"{stem}/__init__.py", f"{stem}.py"))
    return next(((path, file) for path, file in candidates if is_regular_file(file)), None)


def _parse_source(path: str, content: bytes) -> ast.Module:
    try:
        return ast.parse(content, path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from None


def _require_function_defined(function: str, path: str, content: bytes, description: str) -> None:
    nodes = list(ast.walk(_parse_source(path, content)))
    defined = {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    }
    bound = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if function not in defined and not bound & {function, "*"}:
        raise InputError(
            f'{description}: {path} has no function "{function}". {suggest_name(function, defined)}'
        )


def _require_no_package_clash(user_module_path: str, files: dict[str, bytes], description: str) -> None:
    """Raise `InputError` if the source `files` use a user's own module that is called `registry`.

    Sealbook's package has the same name, and would be imported in place of that module.

    Args:
        user_module_path: The path of the user's module, for the error message.
        description: Names the stage or data loader in the error message.
    """
    package = sys.modules["registry"]
    for path, content in files.items():
        modules = list_imported_modules(path, content)
        used = {name.split(".")[1] for name in modules if name.startswith("registry.")}
        if "registry" in modules:
            nodes = (
                node for node in ast.walk(_parse_source(path, content)) if isinstance(node, ast.Attribute)
            )
            used |= {node.attr for node in nodes if ast.unparse(node.value) == "registry"}
        if unknown_names := sorted(used - {*package.__all__, *dir(package), "*"}):
            raise InputError(
                f'{description}: {path} takes "{unknown_names[0]}" from your {user_module_path}, '
                'whose name clashes with Sealbook\'s package "registry".\n'
                "Rename that module, or move it into a package of yours."
            )
