"""Sealbook's public Python API: the names in `registry.__all__`. Importing it loads no torch."""

from typing import TYPE_CHECKING

import registry

try:
    from registry.release import RELEASE
except ModuleNotFoundError:
    raise ImportError(
        f'The name of {registry.__file__} clashes with Sealbook\'s package "registry". '
        "Rename that module, or move it into a package of yours."
    ) from None

__version__ = RELEASE

if TYPE_CHECKING:
    from registry import *  # noqa: F403
else:
    __all__ = [*registry.__all__, "__version__"]

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'sealbook' has no attribute {name!r}")
        return getattr(registry, name)

    def __dir__():
        return __all__
