"""Read a directory of IDX files, the format of MNIST, Fashion-MNIST, KMNIST and EMNIST."""

import gzip
import math
import re
import struct
import zlib
from collections import defaultdict
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sealbook import InputError

MAX_BYTES = 2**30
UNSIGNED_BYTE = 0x08
GZIP_MAGIC = b"\x1f\x8b"
FILE_NAME_PATTERN = re.compile(
    r"(?P<prefix>[^.].*[-._])?(?P<part>train|t10k|test)[-._](?P<kind>images|labels)[-._]idx\d[-._]ubyte(\.gz)?",
    re.IGNORECASE,
)
STANDARD_FILE_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}

IdxFiles = dict[tuple[str, str], Path]


@dataclass(frozen=True, eq=False)
class Images:
    """Grayscale images with their class labels."""

    pixels: NDArray[np.uint8]  # [n, height, width]
    labels: NDArray[np.uint8]  # [n]


def read_idx_directory(directory: Path) -> tuple[Images, Images]:
    """Return the training and test images of the single data set in `directory`."""
    files = find_idx_files(directory)
    train, test = (
        _read_labelled_images(files[part, "images"], files[part, "labels"]) for part in ("train", "test")
    )
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise InputError(
            f"The images in {files['train', 'images']} are {_format_shape(train.pixels.shape[1:])}, "
            f"but those in {files['test', 'images']} are {_format_shape(test.pixels.shape[1:])}. "
            "Use the files of one data set."
        )
    return train, test


def find_idx_files(directory: Path) -> IdxFiles:
    """Return the four IDX files in `directory`, or else in torchvision's `raw/` or `*/raw/` below it.

    Raises:
        InputError: The directory is unreadable, or does not hold exactly one complete data set.
    """
    try:
        data_sets = _find_data_sets(directory)
    except (FileNotFoundError, NotADirectoryError):
        cause = "is a file" if directory.exists() else "does not exist"
        raise InputError(f"{directory} {cause}. Give --data the directory of the four IDX files.") from None
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}. Check its permissions."
        ) from None
    if not data_sets:
        raise InputError(
            f"{directory} holds no IDX files. Give --data the directory with "
            f"{', '.join(STANDARD_FILE_NAMES.values())} (gzipped or not)."
        )
    if len(data_sets) > 1:
        raise InputError(
            f"{directory} holds several data sets: {', '.join(sorted(data_sets))}. "
            "Give --data a directory that holds only one."
        )
    [(pattern, files)] = data_sets.items()
    if missing := [name for role, name in STANDARD_FILE_NAMES.items() if role not in files]:
        raise InputError(
            f"The data set {directory / pattern} lacks {' and '.join(missing)}. Add what is missing."
        )
    return files


def _find_data_sets(directory: Path) -> dict[str, IdxFiles]:
    """Return the IDX files in `directory` or its `raw` subdirectories, grouped by data set.

    `glob` silently skips unreadable directories. So if nothing is found, the directories are listed again, to
    raise the `OSError` that may be the cause.
    """
    for pattern in ("*", "raw/*", "*/raw/*"):
        if data_sets := _glob_data_sets(directory, pattern):
            return data_sets
    for searched_directory in (directory, *directory.glob("*/"), *directory.glob("*/raw/")):
        for path in searched_directory.iterdir():
            if FILE_NAME_PATTERN.fullmatch(path.name):
                path.stat()
    return {}


def _glob_data_sets(directory: Path, glob_pattern: str) -> dict[str, IdxFiles]:
    data_sets: dict[str, IdxFiles] = defaultdict(dict)
    # torchvision keeps each file both compressed and uncompressed; the uncompressed one sorts first.
    for path in sorted(directory.glob(glob_pattern)):
        if (name := FILE_NAME_PATTERN.fullmatch(path.name)) and path.is_file():
            part = "train" if name["part"].lower() == "train" else "test"
            pattern = path.parent.relative_to(directory) / f"{(name['prefix'] or '').lower()}*"
            data_sets[str(pattern)].setdefault((part, name["kind"].lower()), path)
    return data_sets


def _read_labelled_images(images: Path, labels: Path) -> Images:
    pair = Images(read_idx_array(images, dimensions=3), read_idx_array(labels, dimensions=1))
    if len(pair.pixels) != len(pair.labels):
        raise InputError(
            f"{images} has {len(pair.pixels):,} images, but {labels} has {len(pair.labels):,} labels. "
            "Use the files of one data set."
        )
    return pair


def read_idx_array(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """Return the array of unsigned bytes in the IDX file `path`, which may be gzipped.

    Args:
        dimensions: The number of axes that the array must have.

    Raises:
        InputError: The file is unreadable or malformed.
    """
    try:
        with path.open("rb") as file:
            # Browsers may decompress a download and keep its .gz name, so detect gzip by its magic bytes.
            is_gzip = file.peek(2).startswith(GZIP_MAGIC)
            return _parse_idx(gzip.GzipFile(fileobj=file) if is_gzip else file, path, dimensions)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file ({error}). Fetch it again.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error


def _parse_idx(stream: BufferedIOBase, path: Path, dimensions: int) -> NDArray[np.uint8]:
    magic = bytes([0, 0, UNSIGNED_BYTE, dimensions])
    header = stream.read(4 + 4 * dimensions)
    if not magic.startswith(header[:4]):
        raise InputError(
            f"{path} is not an IDX file of {'labels' if dimensions == 1 else 'images'} in unsigned bytes: it "
            f"starts with {header[:4].hex(' ')}, not {magic.hex(' ')}. Check that it is the right file."
        )
    if len(header) < 4 + 4 * dimensions:
        raise InputError(f"{path} is truncated: it ends inside its header. Fetch it again.")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    size = math.prod(shape)
    if not 0 < size <= MAX_BYTES:
        raise InputError(
            f"{path} declares {_format_shape(shape)} values, and a file may hold from 1 to {MAX_BYTES:,}. "
            "Check that it is the right file."
        )
    body = stream.read(size + 1)
    if len(body) != size:
        cause = f"is truncated after {len(body):,} of" if len(body) < size else "has more than"
        raise InputError(f"{path} {cause} the {size:,} values that its header declares. Fetch it again.")
    return np.frombuffer(body, np.uint8).reshape(shape)


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(f"{length:,}" for length in shape)
