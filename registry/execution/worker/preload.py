"""Deciding which libraries can be imported before a job's process is forked without changing its behaviour.

Code often sets an environment variable and then imports the library that reads it, so importing that library
earlier would be wrong. The stage's source is therefore analyzed, as far as its imports can be followed
statically. If the source may change the environment anywhere, only the libraries that it imports before it
executes any other code are preloaded. A lazy import is treated like an import inside a function, and is not
preloaded.
"""

import ast
import os
import string
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from registry.errors import InputError
from registry.model.source import BUILT_IN_PACKAGES, Source, path_to_module_name
from registry.project import code_ownership
from registry.source.capture import find_import_root, list_imported_modules

# These are slow to load, and loading them starts no thread or device, and seeds no generator but those that
# each job reseeds.
PRELOADABLE_LIBRARIES = frozenset(
    {"matplotlib", "numpy", "pandas", "PIL", "scipy", "sklearn", "torch", "torchvision", "transformers"}
)
_SEALBOOK_PACKAGES = frozenset({"registry", "sealbook", *BUILT_IN_PACKAGES})
# These change the environment or other libraries, and ask to be imported before them.
_IMPORT_FIRST_LIBRARIES = frozenset({"comet_ml", "dotenv", "eventlet", "gevent", "sklearnex", "unsloth"})
# Code that names one of these may change the environment, or import a module that cannot be found statically.
_SETUP_FRAGMENTS = (
    "putenv",
    "unsetenv",
    "sys.path",
    "sys.modules",
    "import_module",
    "__import__",
    "spec_from_file",
    "runpy",
)
_SETUP_WORDS = frozenset({"environ", "hydra"})
_PUNCTUATION_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))
_INERT_STATEMENTS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAX_FILES = 1000


@dataclass(frozen=True)
class PreloadPlan:
    """The modules to import in the parent process before a stage's jobs are forked from it.

    Attributes:
        modules: The modules to import.
        is_strict: Whether no other module may be preloaded, as when the stage's code may change environment
            variables that a library reads on import.
        project_modules: The top-level names of the project's modules. A library with such a name must not be
            preloaded.
    """

    modules: tuple[str, ...]  # in the order in which the source imports them
    is_strict: bool  # whether nothing else may have been loaded
    # The top-level names of the project's modules, which may shadow libraries.
    project_modules: frozenset[str]
    imports: frozenset[str] = frozenset()  # see `Assignment`

    def is_compatible_with(self, loaded_modules: Iterable[str]) -> bool:
        """Return whether this stage's jobs may be forked from a process that has imported `loaded_modules`.

        The result is False if a loaded module has the same top-level name as a module of the user's project.
        It is also False if this plan allows only the modules that it lists (`is_strict`), and another one is
        loaded.
        """
        top_level_names = {name.partition(".")[0] for name in loaded_modules}
        return self.project_modules.isdisjoint(top_level_names) and not (
            self.is_strict and set(loaded_modules) - set(self.modules)
        )


def plan_preload(source: Source) -> PreloadPlan:
    """Analyze a stage's `source` statically, and return the modules to import before its jobs are forked."""
    entry_module = source.function.rpartition(":")[0]
    if source.uses_installed_package and _is_sealbook_module(entry_module):
        imported_names = {
            name for content in source.files.values() for name in _list_top_level_imports(content)
        }
        return PreloadPlan((entry_module,), False, frozenset(), frozenset(imported_names))
    analyzer = _ImportAnalyzer(source)
    analyzer.follow_import(path_to_module_name(entry_module))
    analyzer.follow_deferred_imports()
    modules = (
        analyzer.modules[: analyzer.import_count_before_code] if analyzer.is_strict else analyzer.modules
    )
    return PreloadPlan(tuple(dict.fromkeys(modules)), analyzer.is_strict, frozenset(analyzer.project_modules))


def filter_preloadable_modules(names: Iterable[str]) -> list[str]:
    """Return those of the imported modules `names` that are safe to import before later jobs are forked.

    These are the modules of `PRELOADABLE_LIBRARIES` and of Sealbook, unless a project file shadows them.
    """
    preloadable = []
    for name in names:
        if name.partition(".")[0] in PRELOADABLE_LIBRARIES or name.startswith("registry."):
            spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
            if spec and spec.name == name and spec.origin and not code_ownership.is_project_file(spec.origin):
                preloadable.append(name)
    return preloadable


class _ImportAnalyzer:
    """A static analyzer that follows a stage's imports and collects the libraries that can be preloaded.

    It also detects code that may change the environment.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._captured = {
            path_to_module_name(path): (path, content) for path, content in source.files.items()
        }
        self._visited: dict[str, tuple[str, bytes] | None] = {}
        self.project_modules = {name.partition(".")[0] for name in self._captured}
        self.modules: list[str] = []
        self.import_count_before_code: int | None = None  # the length of `modules` when code first executes
        self.is_strict = False

    def follow_import(self, name: str) -> None:
        """Visit the module `name` and, recursively, the project modules it imports, in execution order."""
        if name in self._visited:
            return
        if parent_name := name.rpartition(".")[0]:
            self.follow_import(parent_name)
        self._visited[name] = project_file = self._find_project_file(name)
        top_level_name = name.partition(".")[0]
        if project_file:
            self._analyze_module_statements(*project_file)
        elif top_level_name in _IMPORT_FIRST_LIBRARIES:
            self._record_executed_code(may_change_environment=True)
        elif top_level_name not in self.project_modules and (
            top_level_name in PRELOADABLE_LIBRARIES or _is_sealbook_module(top_level_name)
        ):
            self.modules.append(name)

    def follow_deferred_imports(self) -> None:
        """Analyze the modules that the files analyzed so far import anywhere, even inside functions.

        The only purpose is to detect code that may change environment variables. These modules are not added
        to the list of modules to preload.
        """
        self._record_executed_code(may_change_environment=False)
        count, finished = len(self.modules), set[str]()
        while pending := self._visited.keys() - finished:
            finished |= pending
            for project_file in filter(None, [self._visited[name] for name in pending]):
                try:
                    for name in list_imported_modules(*project_file):
                        self.follow_import(name)
                except InputError:  # a syntax error, which the job reports
                    self.is_strict = True
        del self.modules[count:]

    def _analyze_module_statements(self, path: str, content: bytes) -> None:
        lazy_modules: set[object] = set()
        statements = _parse_statements(content)
        for statement in statements:
            if _mentions_lazy_modules(statement):
                lazy_modules |= {node.value for node in ast.walk(statement) if isinstance(node, ast.Constant)}
                # This also covers module names that are computed at run time.
                self._record_executed_code(may_change_environment=False)
            elif _is_lazy_import(statement, lazy_modules):
                # Any later statement, even a definition, may resolve the lazy import.
                self._record_executed_code(may_change_environment=False)
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                for name in list_imported_modules(path, ast.unparse(statement).encode()):
                    self.follow_import(name)
            elif not _is_side_effect_free(statement):
                self._record_executed_code(may_change_environment=False)
        self.is_strict |= any(map(_may_change_environment, statements))

    def _record_executed_code(self, *, may_change_environment: bool) -> None:
        self.is_strict |= may_change_environment
        if self.import_count_before_code is None:
            self.import_count_before_code = len(self.modules)

    def _find_project_file(self, name: str) -> tuple[str, bytes] | None:
        top_level_name, stem = name.partition(".")[0], name.replace(".", "/")
        if name in self._captured or top_level_name in sys.stdlib_module_names:
            return self._captured.get(name)
        roots = [Path(self._source.import_root), find_import_root(top_level_name)]
        for root, path in ((r, p) for r in roots if r for p in (f"{stem}/__init__.py", f"{stem}.py")):
            if code_ownership.is_project_file(str(root / path)) and (root / path).is_file():
                self.project_modules.add(top_level_name)
                if len(self._visited) < _MAX_FILES:
                    return path, (root / path).read_bytes()
                self._record_executed_code(may_change_environment=True)
        if name == top_level_name and top_level_name not in self.project_modules and roots[1] is None:
            # The module cannot be located now, but may be importable once the job runs.
            self._record_executed_code(may_change_environment=False)
        return None


def _is_sealbook_module(name: str) -> bool:
    top_level_name = name.partition(".")[0]
    root = find_import_root(top_level_name) if top_level_name in _SEALBOOK_PACKAGES else None
    return root is not None and code_ownership.is_sealbook_file(str(root / top_level_name / "__init__.py"))


def _parse_statements(content: bytes) -> list[ast.stmt]:
    try:
        return ast.parse(content).body
    except (SyntaxError, ValueError):
        return []


def _may_change_environment(node: ast.AST) -> bool:
    """Return whether the code under `node` may change `os.environ` or how modules are imported.

    Reading a variable does not count, nor does a docstring. Other strings do, since they may be executed.
    """
    pending = [node]
    while pending:
        match node := pending.pop():
            case ast.Expr(value=ast.Constant()):
                continue
            case ast.Subscript(value=mapping, slice=key, ctx=ast.Load()) if _is_environ(mapping):
                pending.append(key)
                continue
            case ast.Attribute(value=mapping, attr="get" | "copy") if _is_environ(mapping):
                continue
        text = _get_node_text(node)
        words = text.translate(_PUNCTUATION_TO_SPACES).split()
        if words and (_SETUP_WORDS.intersection(words) or any(part in text for part in _SETUP_FRAGMENTS)):
            return True
        pending.extend(ast.iter_child_nodes(node))
    return False


def _is_environ(node: ast.AST) -> bool:
    return _get_node_text(node).rpartition(".")[2] == "environ"


def _get_node_text(node: ast.AST) -> str:
    """Return the identifier, module name or string that `node` itself holds, or else an empty string."""
    match node:
        case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=attribute):
            return f"{owner}.{attribute}"
        case (
            ast.Attribute(attr=text)
            | ast.Name(id=text)
            | ast.alias(name=text)
            | ast.ImportFrom(module=str(text))
            | ast.Constant(value=str(text))
        ):
            return text
    return ""


def _mentions_lazy_modules(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Name) and node.id == "__lazy_modules__" for node in ast.walk(statement))


def _is_lazy_import(statement: ast.stmt, lazy_modules: set[object]) -> bool:
    """Return whether `statement` is a lazy import, which loads its module only at first use.

    Args:
        lazy_modules: The module names that the same file lists in `__lazy_modules__`.
    """
    if isinstance(statement, ast.Import):
        is_listed = any(alias.name in lazy_modules for alias in statement.names)
    elif isinstance(statement, ast.ImportFrom):
        is_listed = statement.module in lazy_modules
    else:
        return False
    has_keyword = getattr(statement, "is_lazy", False)  # the field is new in Python 3.15
    return is_listed or has_keyword or os.environ.get("PYTHON_LAZY_IMPORTS") == "all"


def _is_side_effect_free(statement: ast.stmt) -> bool:
    """Return whether `statement` is an import, a definition, a docstring or a simple assignment.

    An assignment is simple if it has no call, subscript or attribute access.
    """
    effectful_nodes = (ast.Call, ast.Subscript, ast.Attribute)
    is_plain = isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign)
    return isinstance(statement, _INERT_STATEMENTS) or (
        is_plain and not any(isinstance(n, effectful_nodes) for n in ast.walk(statement))
    )


@cache  # the built-in stages share most of their files
def _list_top_level_imports(content: bytes) -> list[str]:
    """Return the top-level packages that the module-level import statements of the source `content` name."""
    names = []
    for statement in _parse_statements(content):
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
    return [name.partition(".")[0] for name in names]
