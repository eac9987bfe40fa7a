"""The command `sealbook ui`, which serves the read-only web app."""

from contextlib import suppress
from typing import Annotated

import typer

from registry.cli.options import open_registry
from registry.cli.signals import SignalInterrupt


def serve_web_app(
    context: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, max=65535, help="Default: the first free one from 8750. 0 takes any."
        ),
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    no_token: Annotated[
        bool,
        typer.Option(
            "--no-token/--token",
            help="Let any user of this machine read the registry. Loopback only. Default: require a token.",
            show_default=False,
        ),
    ] = False,
) -> None:
    """Browse studies, runs and live curves in a web app that only reads. Ctrl-C stops it.

    Example: sealbook ui --port 8000
    """
    from registry.terminal.output import create_console, render_text
    from registry.web.app import create_app
    from registry.web.server import create_uvicorn_server, open_listener

    registry = open_registry(context)
    listener = open_listener(host, port, require_token=not no_token)
    with listener.socket, suppress(SignalInterrupt):
        app, out = create_app(registry, listener.token), create_console()
        out.print(render_text(f"Showing {registry.db.location}, until Ctrl-C, at", "none"), soft_wrap=True)
        out.print(render_text(listener.url, "bold"), soft_wrap=True)
        create_uvicorn_server(app).run([listener.socket])
