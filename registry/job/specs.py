"""Parses stored JSON so that a dict key that was a number before serialization still works as a number."""

import json
import re
from typing import Any

# How JSON writes a key that was a number, a boolean or None.
_NON_STRING_KEY = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?|true|false|null")


class Spec(dict[Any, Any]):
    """A dict parsed from JSON, whose string keys can also be looked up by number, boolean or None.

    For example, `spec[1]` finds the key `"1"`.
    """

    def __missing__(self, key: Any) -> Any:
        if (stored := self._resolve_key(key)) is key:
            raise KeyError(key)
        return self[stored]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._resolve_key(key))

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._resolve_key(key))

    def get(self, key: Any, default: Any = None, /) -> Any:
        """Return the value for `key`, or `default` if it is absent. A key such as 1 also matches "1"."""
        return super().get(self._resolve_key(key), default)

    def pop(self, key: Any, /, *default: Any) -> Any:
        """Remove `key` and return its value, as `dict.pop` does. A key such as 1 also matches "1"."""
        return super().pop(self._resolve_key(key), *default)

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        """Return the value for `key`, first inserting `default` if it is absent.

        A key such as 1 also matches "1", the string to which JSON converts it.
        """
        return super().setdefault(self._resolve_key(key), default)

    def copy(self) -> "Spec":
        """Return a shallow copy that is also a `Spec`."""
        return Spec(self)

    def _resolve_key(self, key: Any) -> Any:
        """Return the key in this dict that matches `key`, such as "1" for 1, or `key` if none matches."""
        has_key = super().__contains__
        return key if has_key(key) else next(filter(has_key, _list_equivalent_json_keys(key)), key)


def parse_spec(text: str) -> Any:
    """Parse the JSON `text`, so that dict keys that JSON turned into strings also work with their old types.

    An object with a key that looks like a number, boolean or null becomes a `Spec`, a dict in which `spec[1]`
    finds the key `"1"`.
    """
    return json.loads(
        text,
        object_hook=lambda mapping: (
            Spec(mapping) if any(map(_NON_STRING_KEY.fullmatch, mapping)) else mapping
        ),
    )


def _list_equivalent_json_keys(key: Any) -> list[str]:
    """Return the strings that the dict key `key`, or a key equal to it, may have become in JSON.

    For example, 1 gives "1", "1.0" and "true", because Python treats 1, 1.0 and True as the same key. The
    form of `key` itself comes first. The list is empty unless `key` is a number, a boolean or None.
    """
    key = key.tolist() if hasattr(key, "tolist") else key  # NumPy and torch scalars
    if not (key is None or isinstance(key, int | float)):
        return []
    equal_keys = [kind(key) for kind in (int, float, bool)] if key is not None and abs(key) < 1e308 else []
    return [json.dumps(equal_key) for equal_key in (key, *equal_keys) if equal_key == key]
