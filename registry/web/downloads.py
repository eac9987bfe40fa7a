"""Endpoints for the web app's static assets and for the files that jobs stored."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.types import Send

from registry.errors import SealbookError
from registry.log import get_logger
from registry.report import assets
from registry.report.workspace import scripts
from registry.views.jobs import open_stored_file
from registry.web import request_params
from registry.web.request_params import get_request_registry, get_request_study

BUFFERED_BYTES = 32_000_000  # a file up to this size is verified in memory before the response starts

logger = get_logger(__name__)
_BINARY_MEDIA_TYPE = "application/octet-stream"
_IMAGE_MEDIA_TYPES = {f".{kind}": f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp", "avif", "bmp")}
_IMAGE_MEDIA_TYPES |= {".jpg": "image/jpeg", ".svg": "image/svg+xml"}
_TEXT_SUFFIXES = (".txt", ".log", ".md", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".py")
# The sandbox gives a stored file an origin of its own, in which no script runs and nothing is requested.
_SANDBOX_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"

_STATIC_FILES = {
    file.name: file
    for directory in (
        Path(assets.__file__).parent,
        scripts.ASSET_DIRECTORY,
        Path(__file__).with_name("static"),
    )
    for file in directory.iterdir()
    if file.suffix in (".js", ".css")
} | {name: scripts.locate_bokeh_file(name) for name in scripts.BOKEH_SCRIPTS}


def is_image(path: str) -> bool:
    """Return whether `path` has the suffix of an image format that the app displays."""
    return PurePosixPath(path).suffix.lower() in _IMAGE_MEDIA_TYPES


def build_static_url(name: str) -> str:
    """Return the URL of the static file `name`.

    The URL includes the file's modification time, so that browsers can cache the file indefinitely.
    """
    return f"/static/{name}?v={_STATIC_FILES[name].stat().st_mtime_ns}"


def serve_static_file(request: Request) -> Response:
    """Respond with the script or style sheet named in the URL, or with 404."""
    if (file := _STATIC_FILES.get(request.path_params["name"])) is None:
        raise HTTPException(404)
    return FileResponse(file, headers={"Cache-Control": "private, max-age=31536000, immutable"})


def serve_stored_file(request: Request) -> Response:
    """Respond with the content of a file that a job stored.

    The URL's path gives the job ID. The query parameter `name` is the name of the job's output, and `path` is
    the file's path within that output.

    Images and plain text of up to `BUFFERED_BYTES` are served inline. Everything else, HTML included, is
    served as a download. A browser displays an inline response while it arrives, so a file is served inline
    only if its hash has been verified in memory first.
    """
    name = request_params.get_text_param(request, "name")
    path = PurePosixPath(request_params.get_text_param(request, "path"))
    file = open_stored_file(
        get_request_registry(request),
        get_request_study(request),
        request.path_params["job_id"],
        name,
        str(path),
    )
    suffix = path.suffix.lower()
    media_type = "text/plain" if suffix in _TEXT_SUFFIXES else _IMAGE_MEDIA_TYPES.get(suffix)
    is_buffered = file.size <= BUFFERED_BYTES
    disposition = "inline" if media_type and is_buffered else "attachment"
    headers = {
        "Content-Security-Policy": _SANDBOX_POLICY,
        "Content-Disposition": f"{disposition}; filename*=UTF-8''{quote(path.name)}",
        "Content-Length": str(file.size),
    }
    if is_buffered:
        return Response(b"".join(file.chunks), headers=headers, media_type=media_type or _BINARY_MEDIA_TYPE)
    return _VerifiedStream(_delay_last_chunk(file.chunks), headers=headers, media_type=_BINARY_MEDIA_TYPE)


class _VerifiedStream(StreamingResponse):
    """A streaming response that closes the connection early if reading its content raises `SealbookError`.

    The body is then shorter than its Content-Length header, so the client reports a failed download.
    """

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except SealbookError as error:
            logger.error("A download was aborted: %s", error)


def _delay_last_chunk(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield `chunks`, but yield the last one only after the iterator has ended without an error.

    A stored file's iterator raises on a hash mismatch only after its last chunk, so this delay keeps a client
    from receiving a corrupt file in full.
    """
    previous = next(chunks, b"")
    for chunk in chunks:
        yield previous
        previous = chunk
    yield previous
