"""Lists the files in a store whose names Sealbook generated. All other files are ignored."""

import re
from dataclasses import dataclass, field

from registry import progress
from registry.store import holders, marker_files
from registry.store.volume import Volume, VolumeFile

_PREFIX_PATTERN = re.compile("[0-9a-f]{2}")
_HASHED_PATH_PATTERN = re.compile(r"([0-9a-f]{2})/(?P<digest>\1[0-9a-f]{62})")
_SNAPSHOT_PATH_PATTERN = re.compile(r"snapshots/(?P<name>[0-9a-f]{32}/\d+-[0-9a-f]{16})/snapshot\.zip")
_DIRECTORIES = ("given-up", "left-out", "logs", "openings", "registries", "snapshots")


@dataclass(frozen=True)
class Inventory:
    """The files in a store: content-addressed files, snapshots for resuming jobs, and unfinished writes."""

    file_sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by digest
    snapshots: dict[str, VolumeFile] = field(default_factory=dict)  # by snapshot name
    # The ID of the attempt or process that wrote each temporary file, or None if release 0.1.0 wrote it.
    partial_files: dict[VolumeFile, str | None] = field(default_factory=dict)


def build_store_file_inventory(volume: Volume) -> Inventory:
    """List the files in the store `volume`, and return them grouped by kind.

    The kinds are content-addressed files, snapshots from which jobs resume, and temporary files of unfinished
    writes. Other files are omitted. The progress of the listing is reported.
    """
    inventory, root_names = Inventory(), volume.list_names("")
    directories = sorted(
        name for name in root_names if name in _DIRECTORIES or _PREFIX_PATTERN.fullmatch(name)
    )
    with progress.track_task("Listing the store", len(directories), "directories") as task:

        def list_directory_files(directory: str) -> list[VolumeFile]:
            items = volume.list_files_recursively(directory)
            task.advance()
            return items

        items = [
            item
            for directory_items in marker_files.map_requests_concurrently(
                volume, list_directory_files, directories
            )
            for item in directory_items
        ]
    for name in filter(holders.PARTIAL_NAME_PATTERN.fullmatch, root_names):
        if (size := volume.get_size(name)) is not None:
            items.append(VolumeFile(name, size))
    for item in items:
        if hashed_match := _HASHED_PATH_PATTERN.fullmatch(item.name):
            inventory.file_sizes[hashed_match["digest"]] = item.size
        elif snapshot_match := _SNAPSHOT_PATH_PATTERN.fullmatch(item.name):
            inventory.snapshots[snapshot_match["name"]] = item
        elif partial_match := holders.PARTIAL_NAME_PATTERN.fullmatch(item.name.rpartition("/")[2]):
            inventory.partial_files[item] = partial_match["holder"]
    return inventory
