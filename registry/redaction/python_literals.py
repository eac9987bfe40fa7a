"""Finding the string literals of a Python module, each with the names that it is assigned to."""

import ast
import warnings
from collections.abc import Iterator

_Names = tuple[str, ...]


def list_named_literals(source: bytes) -> list[tuple[str, str]]:
    """Return a (name, literal) pair for each string literal that is assigned to a name in Python `source`.

    The name may be a variable, a dict key or a parameter. The default value of a lookup is paired with the
    key that is looked up, so `os.getenv("API_KEY", "k")` gives ("API_KEY", "k"). A literal inside a list, a
    dict or a lookup is also paired with the variable that receives the whole expression, so `keys = ["k"]`
    gives ("keys", "k"). Invalid source gives an empty list.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # the import reports invalid escapes
            return list(_iter_named_string_literals(ast.parse(source), ()))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _iter_named_string_literals(node: ast.AST, names: _Names) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from ((name, node.value) for name in names if name)
    for child, child_names in _list_children(node, names):
        yield from _iter_named_string_literals(child, child_names)


def _list_children(node: ast.AST, names: _Names) -> Iterator[tuple[ast.AST, _Names]]:
    match node:
        case (
            ast.Assign(targets=[target, *_], value=value)
            | ast.AnnAssign(target=target, value=ast.expr() as value)
        ):
            yield value, (_get_name(target),)
        case ast.Dict(keys=keys, values=values):
            yield from ((value, (*names, _get_name(key))) for key, value in zip(keys, values, strict=True))
        case ast.Call(func=function, args=arguments, keywords=keywords):
            yield function, ()
            # The first argument of a lookup or of add_argument is a name, and another may be its default.
            is_lookup = _get_name(function) in ("getenv", "get", "setdefault", "putenv", "add_argument")
            default_names = (*names, *map(_get_name, arguments[:1])) if is_lookup else ()
            yield from (
                (argument, default_names if index else ()) for index, argument in enumerate(arguments)
            )
            for keyword in keywords:
                is_login = keyword.arg == "key" and _get_name(function) == "login"  # as in wandb.login
                keyword_names = ("api_key" if is_login else keyword.arg or "",)
                yield keyword.value, default_names if keyword.arg == "default" else keyword_names
        case ast.arguments(posonlyargs=leading, args=positional, defaults=defaults):
            parameters = [*reversed(positional), *reversed(leading)]
            pairs = [
                *zip(node.kwonlyargs, node.kw_defaults, strict=True),
                *zip(parameters, reversed(defaults), strict=False),
            ]
            yield from ((default, (parameter.arg,)) for parameter, default in pairs if default)
        case _:
            is_container = isinstance(node, ast.List | ast.Tuple | ast.Set | ast.BoolOp)
            yield from ((child, names if is_container else ()) for child in ast.iter_child_nodes(node))


def _get_name(node: ast.AST | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str() as name):
            return name.lstrip("-")
        case ast.Subscript(slice=index):
            return _get_name(index)
    return ""
