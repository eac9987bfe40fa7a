"""The web app's HTML endpoints. Each loads the same data as the matching command, and renders a template."""

import threading
from itertools import islice

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from registry.audit import audit as auditing
from registry.db.engine import catalog
from registry.db.reporting import user_sql
from registry.errors import InputError, SealbookError
from registry.model.row_set import RowSet
from registry.model.version import VersionName
from registry.report import record_tables
from registry.report.report import load_report_outline
from registry.views import diff, logs, spend, status
from registry.views.jobs import list_job_versions, load_job_detail
from registry.views.notes import list_visible_notes
from registry.views.runs import count_run_jobs_by_stage, flatten_params, load_job_metrics
from registry.views.studies import list_study_overviews, list_version_summaries
from registry.web import request_params
from registry.web.access import is_cross_site_request
from registry.web.rendering import build_study_url, render_template
from registry.web.request_params import get_request_registry, get_request_study, resolve_study_name

MAX_SQL_ROWS = 1000
SQL_TIMEOUT_SECONDS = 20
_audit_lock = threading.Lock()


def show_studies(request: Request) -> Response:
    """Render the home page, which lists each study's current version."""
    with get_request_registry(request).db.read() as connection:
        return render_template(request, "studies", cards=list_study_overviews(connection))


def show_study(request: Request) -> Response:
    """Render the overview page of the study version in the URL: claims, results, job status and notes."""
    registry, version = get_request_registry(request), get_request_study(request)
    overview = status.load_status_overview(registry, version.study)
    with registry.db.read() as connection:
        report, notes = load_report_outline(connection, version), list_visible_notes(connection, version)
    return _render_study_page(request, "study", version, report=report, overview=overview, notes=notes)


def show_runs(request: Request) -> Response:
    """Render the page with the table of one stage's jobs and trials, and the charts of their metrics.

    The query parameter `stage` selects the stage. The default is the stage with the most jobs.
    """
    version = get_request_study(request)
    with get_request_registry(request).db.read() as connection:
        stages = count_run_jobs_by_stage(connection, version)
    stage = request.query_params.get("stage") or max(stages, key=stages.__getitem__)
    if stage not in stages:
        raise HTTPException(404, f'{version.study} has no stage "{stage}".')
    return _render_study_page(request, "runs", version, stages=stages, stage=stage)


def show_job(request: Request) -> Response:
    """Render a job's parameters, attempts, output, stored files and notes, or respond with 404."""
    registry, version = get_request_registry(request), get_request_study(request)
    job_id = request.path_params["job_id"]
    try:
        detail = load_job_detail(registry, version, job_id)
    except InputError as error:
        raise HTTPException(404, str(error)) from None
    logs_by_attempt = {
        log.attempt.attempt_id: log
        for log in (logs.read_job_logs(registry, job_id) if detail.attempts else ())
    }
    with registry.db.read() as connection:
        logged = load_job_metrics(connection, version, job_id)
        notes = list_visible_notes(connection, version, job_id)
    params = flatten_params(detail.params)
    return _render_study_page(
        request, "job", version, job=detail, params=params, logs=logs_by_attempt, logged=logged, notes=notes
    )


def redirect_to_job(request: Request) -> Response:
    """Redirect from `/jobs/ID` to the job's page, or respond with 404 if no study has that job.

    A job has one page for each study version that includes it. The redirect prefers a version in which the
    job's outputs are visible, and then a version that has not been replaced.
    """
    job_id = request.path_params["job_id"]
    with get_request_registry(request).db.read() as connection:
        if not (versions := list_job_versions(connection, job_id)):
            raise HTTPException(404, f"No study has a job {job_id}.")
    return RedirectResponse(build_study_url(versions[0], "jobs", job_id))


def show_timeline(request: Request) -> Response:
    """Render the history page of the study version in the URL.

    The page shows the study's registrations, freezes and openings, the decision rules (policies) that its
    freeze fixed, its data splits, and its cost.
    """
    version = get_request_study(request)
    with get_request_registry(request).db.read() as connection:
        report = load_report_outline(connection, version)
        cost = record_tables.build_cost_table(connection, version)
    return _render_study_page(request, "timeline", version, report=report, cost=cost)


def show_comparison(request: Request) -> Response:
    """Render a side-by-side comparison of the jobs or study versions that the query parameter `of` lists.

    A held-out job's outputs are shown only if the study version in the URL has been opened for that job.
    """
    version = get_request_study(request)
    targets = " ".join(request.query_params.getlist("of")).replace(",", " ").split()
    comparison, error = None, None
    try:
        comparison = (
            diff.compare_targets(get_request_registry(request), targets, version) if targets else None
        )
    except InputError as input_error:
        error = str(input_error)
    jobs = [side.job_id for side in comparison.sides if side.job_id] if comparison else []
    with get_request_registry(request).db.read() as connection:
        stages = count_run_jobs_by_stage(connection, version, jobs)
    context = {"include_equal": "all" in request.query_params, "jobs": jobs, "stages": stages}
    return _render_study_page(
        request, "compare", version, targets=targets, comparison=comparison, error=error, **context
    )


def show_audit(request: Request) -> Response:
    """Render the audit page without the audit's findings.

    An audit is slow, so the page loads the findings in a second request, which `show_audit_findings` serves.
    """
    return (
        _render_study_page(request, "audit", get_request_study(request))
        if request.path_params
        else render_template(request, "audit")
    )


def show_audit_findings(request: Request) -> Response:
    """Run an audit, and render its findings as an HTML fragment.

    It covers the study in the query parameter `study`, or else the whole registry.
    """
    study_name = (
        resolve_study_name(request, name).plain if (name := request.query_params.get("study")) else None
    )
    with _audit_lock:
        return render_template(
            request,
            "audit_findings",
            audit=auditing.run_audit(get_request_registry(request), study_name),
            study_name=study_name,
        )


def show_budgets(request: Request) -> Response:
    """Render the page with each budget's limits and spending, and the attempts that are running."""
    return render_template(
        request, "budget", statement=spend.load_budget_usage_report(get_request_registry(request), None)
    )


def show_sql_console(request: Request) -> Response:
    """Render the SQL console page, with the rows that the statement in the query parameter `q` returns.

    If another site initiated the request, the statement is copied into the form but is not executed.
    """
    query, row_set, error = request.query_params.get("q", ""), None, None
    if query.strip() and not is_cross_site_request(request):
        try:
            with user_sql.stream_user_query(
                get_request_registry(request).db,
                request_params.get_text_param(request, "q"),
                timeout=SQL_TIMEOUT_SECONDS,
            ) as rows:
                row_set = RowSet(rows.columns, list(islice(rows.rows, MAX_SQL_ROWS + 1)))
        except SealbookError as query_error:
            error = str(query_error)
    with get_request_registry(request).db.read() as connection:
        views = catalog.get_public_view_columns(connection)
    return render_template(
        request, "sql", query=query, row_set=row_set, error=error, max_rows=MAX_SQL_ROWS, views=views
    )


def _render_study_page(request: Request, template: str, version: VersionName, **values: object) -> Response:
    with get_request_registry(request).db.read() as connection:
        versions = list_version_summaries(connection, version.plain)
    card = next(card for card in versions if card.name == version)
    return render_template(request, template, 200, study=version, card=card, versions=versions, **values)
