"""Static analysis of the names that each top-level statement of a Python file binds, uses and mutates."""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

from registry.formats.stdlib_3_11 import STDLIB_MODULE_NAMES
from registry.source.global_names import Names, find_global_names

DefinitionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_DISPLAY_FUNCTIONS = {"print", "display"}
_DYNAMIC_LOOKUP = re.compile(r"(?<![\w.])(eval|exec|globals)\(|sys\.modules|__subclasses__|__init_subclass__")
# A library's setter changes global state even if its result, such as the old value, is assigned.
_SETTER_CALL = re.compile(r"\.(set|manual_seed|seed)\w*$")
_PURE_DECORATOR_PACKAGES = {*STDLIB_MODULE_NAMES, "jax", "numba", "torch"}  # these never register a function
_IMMUTABLE_FACTORIES = {"Path", "bool", "float", "int", "os", "pathlib", "range", "str"}


@dataclass(frozen=True)
class Statement:
    """The source of one top-level statement, and how it affects global names when its file is loaded."""

    text: str
    binds: Names
    uses: Names
    mutates: Names = frozenset()  # assigned into, or with a method called for its side effect
    transitive_uses: Names = frozenset()  # `uses`, plus the uses of the file's functions among them
    may_rebind: Names = frozenset()  # declared `global` in those functions, and targets of `:=`
    has_calls: bool = False  # this and the next two fields cover only code that runs at load time
    has_side_effects: bool = False
    sets_seed: bool = False
    binds_mutable: bool = False
    has_global_effect: bool = False  # it may affect any function, so every excerpt includes it
    is_import: bool = False
    is_definition: bool = False
    is_main_block: bool = False

    @property
    def has_dynamic_lookup(self) -> bool:
        """Whether the statement may use a name without mentioning it, as through `eval` or `globals`."""
        return bool(_DYNAMIC_LOOKUP.search(self.text))


@lru_cache(maxsize=4)
def analyze_statements(text: str, study_names: tuple[str, ...], local_annotations: bool) -> list[Statement]:
    """Return the global names that each top-level statement of the source `text` binds, uses and mutates.

    The results are in source order. An import statement gives one result for each imported name.

    Args:
        study_names: The names of the globals that hold a `Study`. Decorators that use them, such as
            `@study.stage`, are removed from function and class definitions.
        local_annotations: Whether names in the annotations of local variables count as used.
    """
    return list(_FileAnalyzer(text, study_names, local_annotations).analyze_file())


def get_definition_source(text: str, node: DefinitionNode, study_names: Collection[str]) -> str:
    """Return the source of the function or class `node` in `text`, without `@study...` decorators.

    Such a decorator holds a stage's parameter values. Omitting it means that an edit to those values does not
    change the stage's source.

    Args:
        study_names: The globals that hold a `Study`, by which those decorators are recognized.
    """
    decorators = [
        f"@{_get_source_segment(text, decorator)}"
        for decorator in node.decorator_list
        if _get_root_name(decorator) not in study_names
    ]
    return "\n".join([*decorators, _get_source_segment(text, node)])


class _FileAnalyzer:
    def __init__(self, text: str, study_names: Collection[str], local_annotations: bool) -> None:
        self._find_names = partial(find_global_names, local_annotations=local_annotations)
        self._text, self._study_names, self._nodes = text, study_names, ast.parse(text).body
        self._defined = {node.name: node for node in self._nodes if isinstance(node, DefinitionNode)}
        self._uses = {
            name: self._find_names(get_definition_source(text, node, study_names)).used
            for name, node in self._defined.items()
        }
        self._packages: dict[str, str] = {}  # the top-level package of each imported name
        self._variables: set[str] = set()
        self._immutable: set[str] = set()

    def analyze_file(self) -> Iterator[Statement]:
        """Yield the analysis of each top-level statement, in order."""
        for node in self._nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from self._analyze_import(node)
            elif isinstance(node, DefinitionNode):
                yield self._analyze_definition(node)
            else:
                yield self._analyze_statement(node)

    def _analyze_import(self, node: ast.Import | ast.ImportFrom) -> Iterator[Statement]:
        """Yield a separate `Statement` for each name that `node` imports.

        Adding a name to an import then does not change the extracted source of functions that do not use it.
        """
        keyword = "lazy " if getattr(node, "is_lazy", False) else ""
        for alias in node.names:
            if isinstance(node, ast.Import):
                text, module = ast.unparse(ast.Import([alias])), alias.name
            else:
                text = ast.unparse(ast.ImportFrom(node.module, [alias], node.level))
                module = node.module or ""
            name = alias.asname or alias.name.partition(".")[0]
            self._packages[name] = module.partition(".")[0]
            has_global_effect = (
                module == "__future__" or name == "*" or "noqa" in self._text.split("\n")[alias.lineno - 1]
            )
            yield Statement(
                keyword + text,
                frozenset([name]),
                frozenset(),
                has_global_effect=has_global_effect,
                is_import=True,
            )

    def _analyze_definition(self, node: DefinitionNode) -> Statement:
        text = get_definition_source(self._text, node, self._study_names)
        decorators = {_get_root_name(decorator) for decorator in node.decorator_list} - {*self._study_names}
        may_register = any(self._packages.get(name) not in _PURE_DECORATOR_PACKAGES for name in decorators)
        names = self._find_names(text)
        return Statement(text, names.bound, names.used, has_global_effect=may_register, is_definition=True)

    def _analyze_statement(self, node: ast.stmt) -> Statement:
        text, load_time_nodes = _get_source_segment(self._text, node), list(_walk_load_time_nodes(node))
        names = self._find_names(text)
        updated = {_get_root_name(part.target) for part in load_time_nodes if isinstance(part, ast.AugAssign)}
        binds, uses = names.bound, names.used | updated
        calls = [
            part
            for part in load_time_nodes
            if isinstance(part, ast.Call) and _get_root_name(part) not in _DISPLAY_FUNCTIONS
        ]
        targets = {
            _get_root_name(part) for part in load_time_nodes if _is_side_effect(part)
        } - _DISPLAY_FUNCTIONS
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and self._is_immutable(node.value):
            self._immutable |= binds - (self._variables - self._immutable)
        else:
            self._immutable -= binds
        self._variables |= binds
        transitive_uses = self._find_transitive_uses(uses) if calls else uses
        functions = (
            part for name in transitive_uses & self._defined.keys() for part in ast.walk(self._defined[name])
        )
        calls_setter = any(
            _get_root_name(call) in self._packages and _SETTER_CALL.search(ast.unparse(call.func))
            for call in calls
        )
        return Statement(
            text,
            binds,
            uses,
            mutates=frozenset(targets),
            transitive_uses=transitive_uses,
            may_rebind=names.bound_in_comprehensions.union(
                name for part in functions if calls and isinstance(part, ast.Global) for name in part.names
            ),
            has_calls=bool(calls),
            has_side_effects=bool(calls or targets or updated),
            sets_seed=any("seed" in ast.unparse(call.func) for call in calls),
            binds_mutable=not binds <= self._immutable,
            has_global_effect=calls_setter
            or not targets <= self._variables
            or "__lazy_modules__" in binds | targets,
            is_main_block=isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'",
        )

    def _find_transitive_uses(self, names: Names) -> Names:
        reachable = list(names)
        for name in reachable:
            reachable += self._uses.get(name, frozenset()) - {*reachable}
        return frozenset(reachable)

    def _is_immutable(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Tuple | ast.UnaryOp | ast.BinOp):
            parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
            return all(map(self._is_immutable, parts))
        return (
            isinstance(node, ast.Constant | ast.JoinedStr)
            or _get_root_name(node) in self._immutable | _IMMUTABLE_FACTORIES
        )


def _walk_load_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants, except for definitions and lambdas, whose code runs later."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, DefinitionNode | ast.Lambda):
            yield from _walk_load_time_nodes(child)


def _is_side_effect(node: ast.AST) -> bool:
    """Return whether `node` is a call whose result is discarded, or an assignment into an object."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]) == "_" and isinstance(node.value, ast.Call)
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)


def _get_root_name(node: ast.AST) -> str:
    """Return the name at the start of an expression, such as "a" for `a.b[c](d)`, or "" if it has none."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Expr | ast.Assign):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _get_source_segment(text: str, node: ast.AST) -> str:
    return ast.get_source_segment(text, node) or ""
