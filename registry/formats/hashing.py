"""Canonical JSON and SHA-256, from which every hash in the registry is built."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and torch scalars and arrays
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False, default=_to_json_value
)


def to_canonical_json(value: object) -> str:
    """Serialize `value` as JSON with sorted keys and no spaces.

    Raises TypeError or ValueError for a value that JSON cannot represent, such as NaN.
    """
    return _ENCODER.encode(value)


def hash_bytes(content: bytes) -> str:
    """Return the hexadecimal SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


def hash_json(value: object) -> str:
    """Return the hexadecimal SHA-256 of the canonical JSON of `value`."""
    return hash_bytes(to_canonical_json(value).encode())
