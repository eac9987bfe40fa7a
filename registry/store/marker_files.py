"""Creates and removes marker files: empty files in a store that record information in their names alone.

Creating one is fast, because it is not synced to disk.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from registry.permissions import create_directory, create_file
from registry.store.volume import Volume

_MAX_CONCURRENT_REQUESTS = 8  # to a remote store


def create_marker(volume: Volume, name: str) -> None:
    """Create the empty file `name` in `volume`, or update its modification time if it exists."""
    if volume.directory is None:
        volume.write(name, [])
        return
    path = volume.directory / name
    with volume.translate_errors("write to"):
        while True:
            try:
                create_file(path, volume.directory_mode).close()
                return
            except FileExistsError:
                path.touch()
                return
            # the directory is new, or another process just removed it as empty
            except FileNotFoundError:
                create_directory(path.parent, volume.directory_mode)


def remove_markers(volume: Volume, directory: str, names: Iterable[str]) -> None:
    """Remove the files `names` from `directory` in `volume`.

    If `volume` is local and `directory` is then empty, remove the directory too.
    """
    map_requests_concurrently(volume, volume.remove, [f"{directory}/{name}" for name in names])
    if volume.directory:
        with suppress(OSError):
            (volume.directory / directory).rmdir()


def map_requests_concurrently[T](
    volume: Volume, request: Callable[[str], T], names: Iterable[str]
) -> list[T]:
    """Return `request(name)` for each of the `names`. The calls run concurrently if `volume` is remote."""
    if volume.directory:
        return list(map(request, names))
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        return list(executor.map(request, names))
