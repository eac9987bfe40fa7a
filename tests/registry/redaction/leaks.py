"""Creates test secrets, and searches everything that Sealbook has written for them."""

import gzip
import re
import zipfile

_SECRET_PATTERN = re.compile(rb"Pl4nt3d([A-Za-z]+)\d*")


def make_secret(route):
    return f"Pl4nt3d{route}0123456789"


def find_leaks(*sources):
    """Return the routes whose secret is in any of these texts, files and directories."""
    return {
        route.decode()
        for source in sources
        for content in _iter_contents(source)
        for route in _SECRET_PATTERN.findall(content)
    }


def _iter_contents(source):
    if isinstance(source, str):
        yield source.encode()
        return
    assert source.exists()
    for path in filter(lambda path: path.is_file(), [source, *source.rglob("*")]):
        yield (content := path.read_bytes())
        if content.startswith(b"\x1f\x8b"):
            yield gzip.decompress(content)
        elif content.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())
