import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest

from registry import InputError
from runners.depth import data
from runners.depth.datasets import download
from tests.runners.depth.idx_files import NAMES, encode_idx, make_idx_arrays, write_idx_files

REAL_MNIST = download.MNIST


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """The directory that a loopback server serves as the MNIST download URL."""
    directory = write_idx_files(tmp_path / "mirror", rename="{}.gz".format, compress=True)
    digests = {
        f"{name}.gz": hashlib.sha256(encode_idx(array)).hexdigest()
        for name, array in zip(NAMES, make_idx_arrays(), strict=True)
    }
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(download, "MNIST", download.Download("mnist", url, digests))
        monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_without_a_path_the_files_are_downloaded_once(mirror_directory):
    expected = data.idx(str(mirror_directory)).splits
    np.testing.assert_equal(data.idx().splits, expected)
    for path in list(mirror_directory.iterdir()):
        path.unlink()
    np.testing.assert_equal(data.idx().splits, expected)


def test_a_missing_file_error_names_the_url_and_the_data_option(mirror_directory):
    (mirror_directory / f"{NAMES[1]}.gz").unlink()
    with pytest.raises(InputError, match=f"Could not download http://127.0.0.1.*{NAMES[1]}.*--data"):
        data.idx()


@pytest.mark.parametrize(
    "wrong_content",
    [b"<html>Sign in</html>", gzip.compress(b"other", mtime=0), gzip.compress(b"cut", mtime=0)[:-9]],
)
def test_wrong_content_is_rejected_and_not_cached(mirror_directory, wrong_content):
    path = mirror_directory / f"{NAMES[0]}.gz"
    valid_content = path.read_bytes()
    path.write_bytes(wrong_content)
    with pytest.raises(InputError, match="did not have the expected content"):
        data.idx()
    path.write_bytes(valid_content)
    assert len(data.idx().splits["train"]["label"]) == 50


def test_the_expected_digests_are_those_of_real_mnist(real_data):
    for name, expected in REAL_MNIST.sha256.items():
        assert (
            hashlib.sha256(gzip.decompress((real_data / "mnist" / name).read_bytes())).hexdigest() == expected
        )
