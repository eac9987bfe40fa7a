"""Finds the global names that Python code binds and reads, from its syntax tree.

The result decides which statements count as a stage's source, and so affects the hashes that identify jobs.
It must therefore be the same on every interpreter, which rules out `symtable`: Python 3.12 inlines
comprehensions (PEP 709), and 3.14 defers annotations (PEP 649).

The rules here are those of Python 3.11's `symtable`. They differ only where it omits a name without which the
code cannot run: `global n; n += 1` reads `n`, and `seed = seed` in a class body reads the global `seed`.
"""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

Names = frozenset[str]
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(frozen=True)
class GlobalNames:
    """The global names that some top-level statements bind and read."""

    bound: Names
    used: Names  # at the top level, or in any nested scope
    bound_in_comprehensions: Names  # the targets of `:=` in top-level comprehensions


def find_global_names(text: str, *, local_annotations: bool = True) -> GlobalNames:
    """Return the global names that the Python source `text` binds and reads.

    Args:
        local_annotations: Whether names in the annotations of local variables count as read, although Python
            never evaluates those annotations.
    """
    visitor = _ScopeVisitor(local_annotations)
    visitor.visit(ast.parse(text))
    return GlobalNames(
        bound=frozenset(visitor.module.bound),
        used=frozenset(name for scope in visitor.scopes for name in scope.list_global_reads()),
        bound_in_comprehensions=frozenset(visitor.bound_in_comprehensions),
    )


class _Kind(Enum):
    MODULE = auto()
    CLASS = auto()
    FUNCTION = auto()
    COMPREHENSION = auto()
    TYPE_PARAMETERS = auto()


@dataclass
class _Scope:
    kind: _Kind
    parent: "_Scope | None" = None
    name: str = ""
    bound: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    read_before_binding: set[str] = field(default_factory=set)  # filled for a class only
    declared_global: set[str] = field(default_factory=set)

    def iter_scope_chain(self) -> Iterator["_Scope"]:
        """Yield this scope, and then each enclosing scope."""
        yield self
        if self.parent:
            yield from self.parent.iter_scope_chain()

    def list_global_reads(self) -> set[str]:
        """Return the names that this scope reads from the module's globals."""
        # Python 3.11 identifies the module's table by its name, "top", so a scope called that is misread.
        misread = self.read & self.bound if self.name == "top" else set()
        return set(filter(self._is_global, self.read)) | (self.read_before_binding & self.bound) | misread

    def _is_global(self, name: str) -> bool:
        for scope in self.iter_scope_chain():
            if scope.kind is _Kind.CLASS and scope is not self:  # nested scopes cannot see a class's names
                continue
            if name in scope.declared_global or name in scope.bound:
                return name in scope.declared_global or scope.kind is _Kind.MODULE
        return True


class _ScopeVisitor(ast.NodeVisitor):
    """An AST visitor that records the names that each lexical scope binds and reads.

    An assignment's value is visited before its targets, in the order in which Python evaluates them.
    """

    def __init__(self, local_annotations: bool) -> None:
        self.module = self._scope = _Scope(_Kind.MODULE)
        self.scopes = [self.module]
        self.bound_in_comprehensions: set[str] = set()
        self._local_annotations = local_annotations
        self._is_in_annotation = False

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._record_read(node.id)
        else:
            self._record_binding(node.id)

    def visit_Global(self, node: ast.Global) -> None:
        self._scope.declared_global.update(map(self._mangle_name, node.names))

    def visit_alias(self, node: ast.alias) -> None:
        if node.name != "*":
            self._record_binding(node.asname or node.name.partition(".")[0])

    def visit_Assign(self, node: ast.Assign) -> None:
        self._visit_nodes([node.value, *node.targets])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name) and self._scope is not self.module:
            self._record_read(node.target.id)
        self._visit_nodes([node.value, node.target])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._visit_nodes([node.value])
        if node.value or node.simple or not isinstance(node.target, ast.Name):  # `(x): int` binds nothing
            self.visit(node.target)
        if self._local_annotations or self._scope.kind is not _Kind.FUNCTION:
            self._visit_annotations([node.annotation])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        owner = next(s for s in self._scope.iter_scope_chain() if s.kind is not _Kind.COMPREHENSION)
        is_in_top_comprehension = owner is self.module and self._scope is not owner
        names = self.bound_in_comprehensions if is_in_top_comprehension else owner.bound
        names.add(self._mangle_name(node.target.id))

    def _visit_capture_binding(
        self, node: ast.ExceptHandler | ast.MatchAs | ast.MatchStar | ast.MatchMapping
    ) -> None:
        if name := node.rest if isinstance(node, ast.MatchMapping) else node.name:
            self._record_binding(name)
        self.generic_visit(node)

    visit_ExceptHandler = visit_MatchAs = visit_MatchStar = visit_MatchMapping = _visit_capture_binding

    def _visit_comprehension(self, node: _Comprehension) -> None:
        first, *others = node.generators
        self.visit(first.iter)
        outer = self._enter_scope(_Kind.COMPREHENSION)
        elements = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._visit_nodes([first.target, *first.ifs, *others, *elements])
        self._scope = outer

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._visit_nodes([*node.args.defaults, *node.args.kw_defaults])
        outer = self._enter_scope(_Kind.FUNCTION, bound=(p.arg for p in _list_parameters(node.args)))
        self.visit(node.body)
        self._scope = outer

    def _visit_function(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        parameters = _list_parameters(node.args)
        self._visit_nodes([*node.decorator_list, *node.args.defaults, *node.args.kw_defaults])
        outer = self._enter_type_parameters(node.type_params)
        self._visit_annotations([*(parameter.annotation for parameter in parameters), node.returns])
        self._enter_scope(_Kind.FUNCTION, node.name, (parameter.arg for parameter in parameters))
        self._visit_nodes(node.body)
        self._scope = outer
        self._record_binding(node.name)

    visit_FunctionDef = visit_AsyncFunctionDef = _visit_function

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit_nodes(node.decorator_list)
        outer = self._enter_type_parameters(node.type_params)
        self._visit_nodes([*node.bases, *node.keywords])
        self._enter_scope(_Kind.CLASS, node.name)
        self._visit_nodes(node.body)
        self._scope = outer
        self._record_binding(node.name)

    def visit_TypeAlias(self, node: ast.TypeAlias) -> None:
        outer = self._enter_type_parameters(node.type_params)
        self._visit_annotations([node.value])
        self._scope = outer
        self.visit(node.name)

    def _enter_scope(self, kind: _Kind, name: str = "", bound: Iterable[str] = ()) -> _Scope:
        """Enter a new lexical scope nested in the current one, and return the enclosing scope.

        Args:
            kind: The type of the new scope.
            name: The name of the definition that creates the scope, if any.
            bound: The names that are bound on entry, such as a function's parameters.
        """
        outer, self._scope = self._scope, _Scope(kind, self._scope, name)
        self._scope.bound.update(map(self._mangle_name, bound))
        self.scopes.append(self._scope)
        return outer

    def _enter_type_parameters(self, parameters: list[ast.type_param]) -> _Scope:
        if not parameters:
            return self._scope
        names = (parameter.name for parameter in parameters)  # type: ignore[attr-defined]
        outer = self._enter_scope(_Kind.TYPE_PARAMETERS, bound=names)
        self._visit_nodes(parameters)
        return outer

    def _visit_nodes(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _visit_annotations(self, nodes: Iterable[ast.expr | None]) -> None:
        self._is_in_annotation = True
        self._visit_nodes(nodes)
        self._is_in_annotation = False

    def _record_binding(self, name: str) -> None:
        self._scope.bound.add(self._mangle_name(name))

    def _record_read(self, name: str) -> None:
        scope, name = self._scope, self._mangle_name(name)
        scope.read.add(name)
        if scope.kind is _Kind.CLASS and name not in scope.bound and not self._is_in_annotation:
            scope.read_before_binding.add(name)

    def _mangle_name(self, name: str) -> str:
        """Return `name` after private name mangling: within `class A`, `__x` becomes `_A__x`."""
        if not name.startswith("__") or name.endswith("__"):
            return name
        classes = (scope.name for scope in self._scope.iter_scope_chain() if scope.kind is _Kind.CLASS)
        prefix = next(classes, "").lstrip("_")
        return f"_{prefix}{name}" if prefix else name


def _list_parameters(arguments: ast.arguments) -> list[ast.arg]:
    named = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [*named, *filter(None, [arguments.vararg, arguments.kwarg])]
