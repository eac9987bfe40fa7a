"""The JSON endpoints that the web app's scripts call."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from registry.db import ledger
from registry.db.attempts.leases import list_leases
from registry.report.workspace import payloads
from registry.views.curves import ALL_STEPS, load_curves
from registry.views.runs import load_changed_runs, load_run_table
from registry.web import request_params
from registry.web.request_params import get_request_registry, get_request_study

POINTS_PER_CURVE = 600
MAX_CURVES_PER_REQUEST = 1000


def get_activity(request: Request) -> Response:
    """Respond with the ID of the latest ledger event and the number of unexpired leases, as JSON.

    The web app's scripts poll these two values to decide when to reload their data.
    """
    with get_request_registry(request).db.read() as connection:
        running_count = sum(lease.seconds_left > 0 for lease in list_leases(connection))
        return JSONResponse({"head": ledger.get_ledger_head(connection).id, "running": running_count})


def get_runs(request: Request) -> Response:
    """Respond with a JSON table of one stage's jobs and trials.

    The query parameter `stage` names the stage. The response's field `head` is the ID of the latest ledger
    event. A later request can pass that ID as the query parameter `since`, to receive only the rows that may
    have changed. If rows may have been added or removed since then, the whole table is sent.
    """
    study, stage = get_request_study(request), request_params.get_text_param(request, "stage")
    with get_request_registry(request).db.read() as connection:
        changed = None
        if "since" in request.query_params:
            changed = load_changed_runs(
                connection, study, stage, *request_params.get_integer_list_param(request, "since", 1)
            )
        run_table = changed or load_run_table(connection, study, stage)
        metadata = {"head": ledger.get_ledger_head(connection).id, "isWhole": changed is None}
    return JSONResponse(metadata | payloads.serialize_runs(run_table))


def get_curves(request: Request) -> Response:
    """Respond with the downsampled curves of one metric for several attempts, as JSON.

    The query parameter `metric` names the metric, `attempts` lists the attempt IDs, and `from` and `to` limit
    the range of steps.
    """
    study, metric = get_request_study(request), request_params.get_text_param(request, "metric")
    attempts = request_params.get_integer_list_param(request, "attempts", MAX_CURVES_PER_REQUEST)
    step_range = (
        request_params.get_float_param(request, "from", ALL_STEPS[0]),
        request_params.get_float_param(request, "to", ALL_STEPS[1]),
    )
    with get_request_registry(request).db.read() as connection:
        curves_by_attempt = load_curves(connection, study, attempts, metric, POINTS_PER_CURVE, step_range)
    return JSONResponse(payloads.serialize_curves(curves_by_attempt))
