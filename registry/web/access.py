"""Access control and security headers for the web app."""

import hashlib
import ipaddress
import secrets
import time

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Bokeh styles its elements inline, and a chart is saved through a data URL.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_cross_site_request(request: Request) -> bool:
    """Return whether the `Sec-Fetch-Site` header says that another origin initiated `request`."""
    return request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


class AccessMiddleware:
    """ASGI middleware that allows only authorized GET and HEAD requests, and adds security headers.

    If `token` is set, every request must carry that token. Otherwise, the Host header must name a loopback
    address. That check stops DNS rebinding: a site can point its domain at 127.0.0.1, but its requests still
    carry that domain in the Host header.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                # The client scripts poll less often when their requests use more CPU time.
                headers["Server-Timing"] = f"process;dur={1000 * time.process_time():.0f}"
            await send(message)

        await (self._intercept_request(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return the response to send in place of the app's, or None if `request` may proceed."""
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("This app only reads.", 405, {"Allow": "GET, HEAD"})
        if self._token is not None:
            return self._check_token(request, self._token)
        if not is_loopback(_parse_host_name(request.headers.get("host", ""))):
            advice = "Use localhost, or start `sealbook ui` without --no-token to use another host name."
            return PlainTextResponse(f"This app answers only to a loopback address. {advice}", 400)
        return None

    def _check_token(self, request: Request, token: str) -> Response | None:
        """Check that `request` carries the access token `token`, and return None if the request may proceed.

        If the token is in the URL, return a redirect that moves it to a cookie. Otherwise, return None if a
        cookie or the Authorization header contains the token, and a 401 response if neither does.
        """

        def is_token(candidate: str) -> bool:
            return secrets.compare_digest(candidate.encode(errors="replace"), token.encode())

        # A browser shares its cookies among a host's ports, so two apps there need two names.
        cookie = f"sealbook-{hashlib.sha256(request.headers.get('host', '').encode()).hexdigest()[:8]}"
        if is_token(request.query_params.get("token", "")):
            clean_url = request.url.remove_query_params("token")
            redirect = RedirectResponse(
                f"/{clean_url.path.lstrip('/')}{'?' * bool(clean_url.query)}{clean_url.query}", 303
            )
            redirect.set_cookie(cookie, token, httponly=True, samesite="lax")
            return redirect
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if is_token(request.cookies.get(cookie, "")) or is_token(bearer):
            return None
        message = (
            "This app needs its token. Open the address that `sealbook ui` printed, "
            'or send the header "Authorization: Bearer TOKEN".'
        )
        return PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})


def _parse_host_name(host_header: str) -> str:
    name, _, port = host_header.rpartition(":")
    return (name if port.isdecimal() else host_header).removeprefix("[").removesuffix("]")
