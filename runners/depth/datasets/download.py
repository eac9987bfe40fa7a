"""MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0), fetched once into the user's cache."""

import gzip
import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pooch

from sealbook import InputError


@dataclass(frozen=True)
class Download:
    """A data set's cache name, base URL and file hashes."""

    name: str
    url: str
    sha256: Mapping[str, str]
    """The hash of each file after decompression, because mirrors compress the same bytes differently."""


MNIST = Download(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        "train-images-idx3-ubyte.gz": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels-idx1-ubyte.gz": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "t10k-images-idx3-ubyte.gz": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels-idx1-ubyte.gz": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    },
)


def fetch_dataset(download: Download) -> Path:
    """Download any missing files of `download`, verify their hashes, and return the cache directory.

    Raises:
        InputError: A file cannot be downloaded, or has the wrong hash, in which case it is deleted.
    """
    directory = Path(pooch.os_cache("sealbook")) / download.name
    cache = pooch.create(directory, download.url, registry=dict.fromkeys(download.sha256))
    for name, expected in download.sha256.items():
        try:
            path = Path(cache.fetch(name))
        except OSError as error:
            raise InputError(
                f"Could not download {download.url}{name} into {directory} ({type(error).__name__}). "
                "Check the connection, or give --data a directory that holds the four IDX files."
            ) from error
        if _hash_gzip_content(path) != expected:
            path.unlink()
            raise InputError(
                f"The copy of {download.url}{name} did not have the expected content, and was deleted. "
                "Run again, or give --data a directory that holds the four IDX files."
            )
    return directory


def _hash_gzip_content(path: Path) -> str | None:
    try:
        with gzip.open(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return None
