"""The location of the per-user files that belong to no project."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return SEALBOOK_CACHE, or by default the platform's per-user cache directory for Sealbook."""
    return Path(os.environ.get("SEALBOOK_CACHE") or platformdirs.user_cache_dir("sealbook")).expanduser()
