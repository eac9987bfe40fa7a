"""Parses the arguments that identify a study or a hash, for the command line and the Python API.

SQLAlchemy is imported only inside functions, to keep `sealbook --help`, which imports this module, fast.
"""

import re
from typing import TYPE_CHECKING

from registry.errors import InputError

if TYPE_CHECKING:
    from registry.handle import Registry
    from registry.model.version import VersionName


def parse_hash_prefix(flag: str, raw_value: str | None, description: str) -> str | None:
    """Return `raw_value` as a lowercase hexadecimal hash prefix, or None if it is None.

    Args:
        flag: The option that supplied the value, for the error message.
        description: What the hash identifies, for the error message.

    Raises:
        InputError: `raw_value` is not 12 to 64 hexadecimal digits.
    """
    if raw_value is not None and not re.fullmatch(r"[0-9a-f]{12,64}", raw_value := raw_value.strip().lower()):
        raise InputError(
            f"{flag} takes {description} as `audit` prints it, or at least its first 12 characters."
        )
    return raw_value


def find_study(registry: "Registry", study: str) -> "VersionName":
    """Return the registered study version that `study`, a name or a protocol's path, refers to."""
    from registry.studies import lookup

    with registry.db.read() as connection:
        return lookup.resolve_version(connection, study)
