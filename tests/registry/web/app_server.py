"""Serves the web app on a free loopback port, in a thread of the test process."""

import contextlib
import threading

import httpx

from registry.web.app import create_app
from registry.web.server import create_uvicorn_server, open_listener


@contextlib.contextmanager
def serve_app(lab, require_token=True):
    """Serve the app and yield an HTTP client that sends its token. `build_url` returns URLs for a browser."""
    with lab.open_registry() as registry:
        listener = open_listener("127.0.0.1", 0, require_token=require_token)
        app = create_app(registry, listener.token)
        server = create_uvicorn_server(app)
        thread = threading.Thread(target=server.run, args=([listener.socket],))
        thread.start()
        base_url = listener.url.partition("?")[0]
        headers = {"Authorization": f"Bearer {listener.token}"} if require_token else {}
        try:
            with httpx.Client(base_url=base_url, headers=headers, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
            app.state.registry.db.close()


def get_token(client):
    return client.headers["Authorization"].removeprefix("Bearer ")


def build_url(client, path):
    return str(client.base_url.join(path).copy_add_param("token", get_token(client)))
