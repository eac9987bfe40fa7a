"""Splits a nested value, such as an optimiser's state, into named arrays and a JSON "outline".

The outline describes the nesting, and holds every value that is not an array. None, booleans, numbers,
strings and lists are written as plain JSON. Anything else is an object with one key: `{"dict": [[key, value],
...]}`, `{"tuple": [...]}`, `{"array": name}` or `{"scalar": name}`.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from registry.errors import InputError

SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")


def flatten_nested_values(nested: Mapping[Any, Any]) -> tuple[bytes, dict[str, Any]]:
    """Separate the arrays in the nested dict `nested` from its structure and its other values.

    Returns:
        The structure and the other values as JSON, and the arrays by their paths, such as "/state/0/exp_avg".

    Raises:
        InputError: A key or a value cannot be stored, or the nesting is too deep.
    """
    arrays: dict[str, Any] = {}

    def encode_nested_structure(value: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            return {
                "dict": [
                    [_encode_key(key, path), encode_nested_structure(item, f"{path}/{key}")]
                    for key, item in value.items()
                ]
            }
        if isinstance(value, list | tuple):
            items = [encode_nested_structure(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if not isinstance(value, str) and hasattr(value, "__array__"):
            name = path.encode(errors="replace").decode()
            while name in arrays:  # the keys 0 and "0" give one path
                name += "'"
            arrays[name] = value
            return {"scalar" if isinstance(value, np.generic) else "array": name}
        if value is None or isinstance(value, str | int | float):
            return value
        raise InputError.quoting(
            "The value",
            f' at "{path[1:]:.200}"',
            f" has the type {type(value).__name__}, which cannot be stored. "
            "Use arrays, tensors, numbers, text and None, in dicts, lists and tuples.",
        )

    try:
        dump = partial(json.dumps, encode_nested_structure(nested, ""), separators=(",", ":"))
        text = dump()
        # JSON reads two escaped surrogates in a row as one character, so such a text is left unescaped.
        if "\\ud" in text and SURROGATE_PAIR.search(unescaped := dump(ensure_ascii=False)):
            text = unescaped
        return text.encode(errors="surrogatepass"), arrays
    except RecursionError:
        raise InputError("The values to store are nested too deeply, or contain themselves.") from None
    except ValueError:
        raise InputError("The values to store have a whole number with too many digits.") from None


def _encode_key(key: Any, path: str) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return {"tuple": [_encode_key(part, path) for part in key]}
    if key is None or isinstance(key, str | int | float):
        return key
    raise InputError.quoting(
        "A key",
        f' in "{path[1:]:.200}"' if path else "",
        f" has the type {type(key).__name__}, which cannot be stored. Use text, numbers or tuples of them.",
    )


def unflatten_nested_values(outline: bytes, arrays: Mapping[str, Any]) -> Any:
    """Rebuild a nested dict from the two results of `flatten_nested_values`.

    Args:
        outline: JSON that describes the structure and holds the values that are not arrays.
        arrays: The arrays that `outline` refers to, by name.
    """

    def decode_node(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        if kind in ("dict", "tuple"):
            return dict(content) if kind == "dict" else tuple(content)
        return arrays[content] if kind == "array" else arrays[content][()]

    return json.loads(outline, object_hook=decode_node)
