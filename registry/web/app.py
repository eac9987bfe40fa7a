"""The web app's routes and its error handler."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from registry.db.engine.errors import DatabaseError
from registry.errors import InputError, RefusedError, SealbookError
from registry.handle import Registry
from registry.web import api, downloads, screens
from registry.web.access import AccessMiddleware
from registry.web.rendering import render_template

ROUTES = [
    Route("/", screens.show_studies),
    Route("/audit", screens.show_audit),
    Route("/audit/findings", screens.show_audit_findings),
    Route("/budget", screens.show_budgets),
    Route("/sql", screens.show_sql_console),
    Route("/jobs/{job_id:int}", screens.redirect_to_job),
    Route("/studies/{study}", screens.show_study),
    Route("/studies/{study}/runs", screens.show_runs),
    Route("/studies/{study}/compare", screens.show_comparison),
    Route("/studies/{study}/timeline", screens.show_timeline),
    Route("/studies/{study}/audit", screens.show_audit),
    Route("/studies/{study}/jobs/{job_id:int}", screens.show_job),
    Route("/studies/{study}/jobs/{job_id:int}/file", downloads.serve_stored_file),
    Route("/api/pulse", api.get_activity),
    Route("/api/studies/{study}/runs", api.get_runs),
    Route("/api/studies/{study}/curves", api.get_curves),
    Route("/static/{name}", downloads.serve_static_file),
]
_STATUS_BY_ERROR_TYPE = {InputError: 400, RefusedError: 403, DatabaseError: 503}
_HEADINGS = {
    400: "That cannot be shown",
    403: "Refused",
    404: "Not found",
    503: "The database is not answering",
}


def create_app(registry: Registry, token: str | None) -> Starlette:
    """Return the read-only Starlette app for `registry`.

    Each request must carry `token`, or a loopback Host header if `token` is None.
    """
    app = Starlette(
        routes=ROUTES,
        middleware=[Middleware(AccessMiddleware, token=token)],
        exception_handlers={SealbookError: _render_error, HTTPException: _render_error},
    )
    app.state.registry = registry.open_read_only()
    return app


def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status = error.status_code
        message = "There is nothing at this address." if error.detail == "Not Found" else error.detail
    else:
        status = next(
            (code for error_type, code in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type)), 500
        )
        message = str(error)
    if request.url.path.startswith("/api/"):
        return JSONResponse({"error": message}, status)
    return render_template(
        request, "error", status, heading=_HEADINGS.get(status, "Something is wrong"), message=message
    )
