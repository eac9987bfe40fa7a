"""The web app's listening socket, access token and Uvicorn server."""

import errno
import os
import re
import secrets
import socket
from dataclasses import dataclass

import uvicorn
from starlette.applications import Starlette

from registry.errors import InputError
from registry.web.access import is_loopback

DEFAULT_PORTS = range(8750, 8770)
_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9_.~-]{16,200}")


@dataclass(frozen=True)
class Listener:
    """A listening socket, and the token that requests to it must carry, if any."""

    socket: socket.socket
    token: str | None

    @property
    def url(self) -> str:
        """The URL to open in a browser, including the token."""
        host, port = self.socket.getsockname()[:2]
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"http://{name}:{port}/" + (f"?token={self.token}" if self.token else "")


def get_token() -> str:
    """Return the web app's access token: the environment variable `SEALBOOK_UI_TOKEN`, or else a random one.

    Raises:
        InputError: The variable's value has an invalid length or an invalid character.
    """
    if token := os.environ.get("SEALBOOK_UI_TOKEN", "").strip():
        if not _TOKEN_PATTERN.fullmatch(token):
            raise InputError("SEALBOOK_UI_TOKEN must have 16 to 200 letters, digits and characters of _.~-")
        return token
    return secrets.token_urlsafe(24)


def open_listener(host: str, port: int | None, *, require_token: bool = True) -> Listener:
    """Listen on `host` and `port`, or on the first free one of `DEFAULT_PORTS` if `port` is None.

    Raises:
        InputError: The address is invalid or in use, or `require_token` is false and `host` is not loopback.
    """
    if not (require_token or is_loopback(host)):
        raise InputError(f'--no-token requires a loopback --host; got "{host}". Omit one of the two options.')
    token = get_token() if require_token else None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = DEFAULT_PORTS if port is None else [port]
    for candidate_port in ports:
        try:
            server_socket = socket.create_server((host, candidate_port), family=family)
            # Connections inherit this. asyncio sets it only on its own sockets, and without it each response
            # on a kept connection waits 40 ms for the client's delayed acknowledgement.
            server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return Listener(server_socket, token)
        except (OSError, TypeError) as error:  # TypeError is raised for an invalid host name
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                cause = str(getattr(error, "strerror", error)).partition(" (")[0]
                raise InputError(f'Cannot listen on "{host}", port {candidate_port}: {cause}.') from None
    raise InputError(f"Port {ports[0]} is in use. Choose another with --port, or any free one with --port 0.")


def create_uvicorn_server(app: Starlette) -> uvicorn.Server:
    """Return a Uvicorn server for `app`, which has not been started."""
    config = uvicorn.Config(
        app, lifespan="off", ws="none", proxy_headers=False, log_level="warning", timeout_graceful_shutdown=2
    )
    return uvicorn.Server(config)
