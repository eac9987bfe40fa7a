"""A download from any kind of store has the stored bytes, or fails."""

import io
import os
import random
from unittest import mock

import httpx
import pytest
from PIL import Image

from registry.formats.hashing import hash_bytes
from registry.store.store import get_digest_path
from registry.web import downloads
from tests.browser import browser  # noqa: F401
from tests.lab import Lab
from tests.registry import toy
from tests.registry.inline import run_jobs_inline
from tests.registry.web.app_server import build_url, serve_app

CHUNK_BYTES = 1000


def create_image():
    Image.new("RGB", (12, 8), "red").save(image := io.BytesIO(), "bmp")  # BMP has no checksum of its own
    return image.getvalue()


FILES = {
    "image.bmp": create_image(),
    "small.txt": b"accuracy 0.91\n",
    "large.log": random.Random(0).randbytes(5 * CHUNK_BYTES),
}


@pytest.fixture(scope="module", params=["local", "s3", "sftp"])
def stored_lab(request, tmp_path_factory):
    """A lab whose job 1 stored FILES. Only "large.log" is above the size that the app buffers."""
    lab = Lab(tmp_path_factory.mktemp("downloads"))
    lab.env["SEALBOOK_CACHE"] = str(lab.directory / "cache")
    if request.param == "s3":
        server = request.getfixturevalue("s3")
        lab.env |= server.env | {"SEALBOOK_STORE": f"{server.create_bucket()}/lab"}
    elif request.param == "sftp":
        lab.env["SEALBOOK_STORE"] = f"{request.getfixturevalue('sftp').url}/lab"
    with run_jobs_inline():
        lab.ok("run", toy.write_one_stage(lab, f"for item in {FILES!r}.items(): job.file(*item)"))
    with (
        mock.patch.dict(os.environ, lab.env),
        mock.patch("registry.store.chunks.CHUNK_BYTES", CHUNK_BYTES),
        mock.patch.object(downloads, "BUFFERED_BYTES", 2 * CHUNK_BYTES),
        serve_app(lab) as lab.app,
    ):
        yield lab


@pytest.fixture(params=["uncached", "cached"])
def corrupt_lab(request, stored_lab):
    """Each stored file has one flipped byte. If "cached", a job has read it before that."""
    with stored_lab.open_registry() as registry:
        for content in FILES.values():
            if request.param == "cached":
                registry.store.get(hash_bytes(content))
            registry.store.volume.write(
                get_digest_path(hash_bytes(content)), [content[:-1], bytes([content[-1] ^ 1])]
            )
        yield stored_lab
        for content in FILES.values():
            registry.store.volume.write(get_digest_path(hash_bytes(content)), [content])
            (stored_lab.directory / "cache/store" / hash_bytes(content)).unlink(missing_ok=True)


def get_file_path(name):
    return f"/studies/one/jobs/1/file?name={name}&path={name}"


def load_image_width(page):
    page.locator("figure img").scroll_into_view_if_needed()
    return page.locator("figure img").evaluate(
        "image => image.decode().then(() => image.naturalWidth, () => 0)"
    )


def download_large_file(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="large.log").click()
    return download.value


def test_intact_files_are_served_exactly_and_leave_no_copy_in_the_cache(stored_lab, tmp_path):
    for name, content in FILES.items():
        response = stored_lab.app.get(get_file_path(name))
        assert response.content == content
        assert response.headers["content-disposition"].startswith("inline") is (name != "large.log")
        stored_lab.ok("get", 1, name, "-o", tmp_path / name)
        assert (tmp_path / name).read_bytes() == content
        assert not (stored_lab.directory / "cache/store" / hash_bytes(content)).exists()


def test_a_flipped_byte_fails_the_request_and_the_command(corrupt_lab, tmp_path):
    for name in ("image.bmp", "small.txt"):
        response = corrupt_lab.app.get(get_file_path(name))
        assert response.status_code == 500 and "has been changed" in response.text
    with pytest.raises(httpx.RemoteProtocolError, match="without sending complete message body"):
        corrupt_lab.app.get(get_file_path("large.log"))
    for name in FILES:
        result = corrupt_lab.call("get", 1, name, "-o", tmp_path / name)
        assert result.code == 1 and "has been changed" in result.err
    assert list(tmp_path.iterdir()) == []


def test_chromium_shows_and_downloads_intact_files(stored_lab, browser):  # noqa: F811
    with browser.new_page() as page:
        page.goto(build_url(stored_lab.app, "/jobs/1"))
        assert load_image_width(page) == 12
        assert download_large_file(page).path().read_bytes() == FILES["large.log"]


@pytest.mark.parametrize("corrupt_lab", ["uncached"], indirect=True)
def test_chromium_neither_shows_nor_downloads_a_file_with_a_flipped_byte(corrupt_lab, browser):  # noqa: F811
    with browser.new_page() as page:
        page.goto(build_url(corrupt_lab.app, "/jobs/1"))
        assert load_image_width(page) == 0
        assert download_large_file(page).failure() is not None
        page.get_by_role("link", name="small.txt").click()
        assert "has been changed" in page.inner_text("main")
