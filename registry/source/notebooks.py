"""Builds a standalone source file for a function defined in a notebook, with the globals that it uses.

Cells can run in any order, so their text does not determine a variable's value. The file therefore assigns
each variable its current value.
"""

import ast
import builtins
import dataclasses
import inspect
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from types import ModuleType
from typing import Any, TypeAliasType

import numpy as np

from registry.errors import InputError
from registry.source.excerpts import assemble_excerpt
from registry.source.global_names import find_global_names
from registry.source.statements import DefinitionNode, get_definition_source

_MAX_VALUE_LENGTH = 100_000  # characters. Anything longer is data, which belongs in a split
_PRIMITIVE_TYPES = (type(None), bool, int, float, str, bytes)
# Python 3.15 added these two types.
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_MAPPINGS = (dict, getattr(builtins, "frozendict", dict))
# Python has changed the `__module__` or `__name__` of these since 3.11, and excerpts must stay the same.
_MOVED_NAMES = {
    "decimal": "getcontext localcontext setcontext",
    "io": "open open_code text_encoding",
    "posixpath": "islink lexists normpath",
    "re": "error match",
    "warnings": "WarningMessage catch_warnings filterwarnings formatwarning resetwarnings showwarning "
    "simplefilter",
}


def build_notebook_excerpt(
    namespace: Mapping[str, Any], function: str, study_names: Collection[str]
) -> bytes:
    """Return source code that defines `function` and the notebook globals in `namespace` that it uses.

    Raises:
        InputError: One of those globals cannot be expressed as source.
    """
    builder = _ExcerptBuilder(namespace, function, study_names)
    builder.add_global(function)
    return assemble_excerpt([*sorted(builder.imports), *builder.statements])


class _ExcerptBuilder:
    def __init__(self, namespace: Mapping[str, Any], function: str, study_names: Collection[str]) -> None:
        self._namespace, self._function, self._study_names = namespace, function, study_names
        self._seen: set[str] = set()
        self.imports: set[str] = set()
        self.statements: list[str] = []  # each after those that it uses

    def add_global(self, name: str) -> None:
        """Add the statement that recreates the global `name`, after the statements that it depends on."""
        if name in self._seen or name not in self._namespace or name.startswith("__"):
            return
        self._seen.add(name)
        value = self._get_value(name)
        if isinstance(value, ModuleType):
            self.imports.add(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
            self._add_attribute_assignments(name, value, self._find_assigned_attributes(name))
        elif text := self._find_definition_source(name, value):
            for used in sorted(find_global_names(text).used):
                self.add_global(used)
            self.imports |= set(self._list_submodule_imports(text))
            self.statements.append(text)
            self._add_runtime_attribute_values(name, value)
        else:
            self._add_assignment(name, value)

    def _get_value(self, name: str) -> Any:
        """Return the value of the notebook global `name`, or None if it is undefined.

        A lazy import is resolved, so that the generated source does not depend on whether the import was used
        yet.
        """
        value: Any = self._namespace.get(name)
        try:
            return value.resolve() if type(value) is _LAZY_IMPORT else value
        except ImportError as error:
            raise InputError(f'"{self._function}" uses "{name}", whose lazy import fails: {error}.') from None

    def _add_assignment(self, target: str, value: object) -> None:
        if not (expression := self._build_expression(value)) or len(expression) > _MAX_VALUE_LENGTH:
            raise InputError(
                f'"{self._function}" uses the notebook\'s "{target}" ({type(value).__name__}), which cannot '
                "be captured as source.\nMake it inside a function, or with `def`. If it is data, load it in "
                "the study's data function and read it with job.split."
            )
        self.statements.append(f"{target} = {expression}")

    def _add_runtime_attribute_values(self, name: str, value: Any) -> None:
        """Add statements that set the attributes of the class or function `value` to their current values.

        A later cell may have changed a class attribute or a function's default arguments, which the source of
        the definition would not show. `name` is the global that holds `value`.
        """
        if inspect.isclass(value):
            for base in value.__bases__:
                if base.__module__ == "__main__" and self._namespace.get(base.__name__) is not base:
                    raise InputError(
                        f'"{name}" derives from an earlier "{base.__name__}". Run its cell again.'
                    )
            primitive_keys = {
                key
                for key, attribute in vars(value).items()
                if key[0] != "_" and type(attribute) in _PRIMITIVE_TYPES
            }
            self._add_attribute_assignments(
                name, value, primitive_keys | self._find_assigned_attributes(name)
            )
        else:
            defaults = {
                key
                for key in ("__defaults__", "__kwdefaults__")
                if self._has_primitive_defaults(getattr(value, key, None))
            }
            self._add_attribute_assignments(name, value, defaults)

    def _has_primitive_defaults(self, defaults: Any) -> bool:
        values = defaults.values() if isinstance(defaults, dict) else defaults
        return bool(defaults) and all(type(value) in _PRIMITIVE_TYPES for value in values)

    def _add_attribute_assignments(self, name: str, owner: object, keys: set[str]) -> None:
        for key in sorted(keys):
            if hasattr(owner, key):
                self._add_assignment(f"{name}.{key}", getattr(owner, key))

    def _find_assigned_attributes(self, name: str) -> set[str]:
        assignment = re.compile(rf"^{name}\.(\w+) *[-+*/]?=[^=]", re.MULTILINE)
        return {key for cell in self._namespace.get("In", ()) for key in assignment.findall(cell)}

    def _find_definition_source(self, name: str, value: object) -> str | None:
        """Return the source of the function, class or `type` alias that a cell defined as `name`, or None."""
        unwrapped: Any = inspect.unwrap(value) if callable(value) else value
        is_alias = isinstance(unwrapped, TypeAliasType)
        defined_name = getattr(unwrapped, "__name__" if is_alias else "__qualname__", None)
        if getattr(unwrapped, "__module__", None) != "__main__" or defined_name != name:
            return None
        cells = list(reversed(self._namespace.get("In", ())))
        # Prefer the cell that created this object to a later cell that failed.
        with suppress(OSError, TypeError):
            cells.insert(0, "".join(inspect.findsource(_find_function_in_definition(unwrapped))[0]))
        for cell in cells:
            with suppress(SyntaxError):
                for node in reversed(ast.parse(cell).body):
                    if isinstance(node, DefinitionNode) and node.name == name:
                        return get_definition_source(cell, node, self._study_names)
                    if is_alias and isinstance(node, ast.TypeAlias) and node.name.id == name:
                        return ast.get_source_segment(cell, node)
        return None

    def _list_submodule_imports(self, text: str) -> Iterator[str]:
        """Yield an import statement for each submodule that the source `text` accesses as an attribute.

        The notebook's globals do not reveal such imports: `import sklearn.svm` binds only the name "sklearn".
        """
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute):
                top, *attributes = (path := ast.unparse(node)).split(".")
                module = self._get_value(top)
                if isinstance(module, ModuleType) and module.__name__ == top:
                    _load_submodules(module, attributes)
                    if path in sys.modules:
                        yield f"import {path}"

    def _build_expression(self, value: Any) -> str | None:
        """Return an expression that recreates `value`, or None if it is neither plain data nor importable."""
        value_type = type(value)
        if value_type is float:
            return f"float('{value!r}')"
        if value is None or value_type in (bool, int, str, bytes, range):
            return repr(value)
        if isinstance(value, PurePath):
            return f"{self._add_import(value_type)}({str(value)!r})"
        if isinstance(value, np.generic) and (literal := self._build_expression(value.item())):
            return f"{self._add_import(value_type)}({literal})"
        if dataclasses.is_dataclass(value_type):
            fields = {
                field.name: self._build_expression(getattr(value, field.name))
                for field in dataclasses.fields(value_type)
                if field.init
            }
            constructor = self._build_expression(value_type)
            arguments = ", ".join(f"{key}={expression}" for key, expression in fields.items())
            return f"{constructor}({arguments})" if constructor and None not in fields.values() else None
        if value_type not in (list, tuple, set, frozenset, *_MAPPINGS):
            return self._add_import(value) or self._add_cell_definition(value)
        items = [
            self._build_expression(item) for item in (value.items() if value_type in _MAPPINGS else value)
        ]
        if None in items:
            return None
        item_texts = map(str, sorted(map(str, items)) if value_type in (set, frozenset) else items)
        return f"{value_type.__name__}([{', '.join(item_texts)}])"

    def _add_import(self, value: Any) -> str | None:
        """Add the import statement that `value` needs, and return the dotted name of `value`.

        Return None if `value` is not importable. The shortest module path is used, since a library's inner
        modules change between versions.
        """
        paths = [(module, name) for module, names in _MOVED_NAMES.items() for name in names.split()]
        name, parts = getattr(value, "__name__", None), str(getattr(value, "__module__", "")).split(".")
        if isinstance(name, str):
            paths += [(".".join(parts[: end + 1]), name) for end in range(len(parts))]
        for module, name in paths:
            if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
                self.imports.add(f"import {module}")
                return f"{module}.{name}"
        return None

    def _add_cell_definition(self, value: Any) -> str | None:
        name = getattr(value, "__name__", None)
        if (
            isinstance(name, str)
            and self._namespace.get(name) is value
            and self._find_definition_source(name, value)
        ):
            self.add_global(name)
            return name
        return None


def _find_function_in_definition(definition: Any) -> Any:
    """Return a function object by which `inspect` can locate the source of `definition`, or None.

    That is `definition` itself, one of its methods if it is a class, or the evaluator of a `type` alias.
    """
    if isinstance(definition, TypeAliasType):
        return getattr(definition, "evaluate_value", None)
    candidates = [definition, *vars(definition).values()]
    return next(filter(inspect.isfunction, candidates), None)


def _load_submodules(module: object, attributes: Sequence[str]) -> None:
    """Access the attribute path `attributes` on `module`, so that lazily loaded submodules are imported.

    Which submodules are lazy varies between a library's releases, and must not affect the generated source.
    """
    for attribute in attributes:
        module = getattr(module, attribute, None) if isinstance(module, ModuleType) else None
