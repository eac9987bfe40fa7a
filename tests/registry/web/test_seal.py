"""No route of the web app reveals a sealed value."""

import itertools
import re

import pytest

from registry.web.app import ROUTES
from tests.lab import wait_until
from tests.registry import projects
from tests.registry.web.app_server import serve_app

SECRET = "0.731964"  # The stage computes this value, since the app may show its source.
HELD_OUT_BODY = """
    test = job.split("test")
    value = 731964 / 1e6
    for step in range(3):
        job.log({f"loss {value}": value, "loss": value}, step=step)
    job.progress(value)
    print("It is", value, flush=True)
    job.file("found.txt", str(value).encode())
    job.scores("test", {"y": test["y"] * 0 + value}, seed=1)
    job.trial({"found": value}, {"loss": value})
    """
SECRET_PATTERN = re.compile(r"0\.7319|0\.732\b|73\.2%|\b73%")


def fetch_all_routes(client, lab, study, *, tables=False):
    """Return the response text of every route for `study`, across its jobs, stages and attempts."""
    jobs = lab.column("SELECT DISTINCT job_id FROM jobs")
    names = lab.column(
        "SELECT name FROM sqlite_master"
        if not lab.is_postgres
        else "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'"
    )
    readable = [name for name in names if re.fullmatch(r"[a-z_]+", name)]
    queries = {
        "/sql": [
            {"q": f"SELECT * FROM {name}" + ("" if tables else f" WHERE study = '{study}'")}
            for name in readable
        ],
        "/audit/findings": [{}, {"study": study}],
        "/studies/{study}/runs": [{"stage": "train"}, {"stage": "evaluate"}],
        "/studies/{study}/compare": [
            {"of": " ".join(map(str, jobs)), "all": 1},
            {"of": f"{study} {study}", "all": 1},
        ],
        "/studies/{study}/jobs/{job_id:int}": [{}, {"reveal": 1}],
        "/studies/{study}/jobs/{job_id:int}/file": [{"name": "found.txt", "path": "found.txt"}],
        "/api/studies/{study}/runs": [{"stage": "evaluate"}, {"stage": "evaluate", "since": 1}],
        "/api/studies/{study}/curves": [{"metric": "loss", "attempts": "1,2,3,4"}],
    }
    assert queries.keys() <= {route.path for route in ROUTES}
    responses = {}
    for route, job_id in itertools.product(ROUTES, jobs):
        path = route.path_format.format(study=study, job_id=job_id, name="page.js")
        for query in queries.get(route.path, [{}]):
            if (key := (route.path, path, str(query))) not in responses:
                response = client.get(path, params=query)
                assert response.status_code in (200, 307, 400, 403), key
                responses[key] = response.text
    return responses


def find_leaking_routes(responses):
    return {route for (route, *_), text in responses.items() if SECRET_PATTERN.search(text)}


def test_a_sealed_study_shows_nothing_of_a_job_that_another_has_opened(any_lab, inline_jobs):
    projects.write_project(any_lab, evaluate=HELD_OUT_BODY)
    any_lab.ok("run", "p.toml", "--as", "sealed")
    any_lab.ok("run", "p.toml", "--open")
    assert any_lab.column("SELECT count(DISTINCT job_id) FROM jobs") == [2]
    with serve_app(any_lab) as client:
        assert not find_leaking_routes(fetch_all_routes(client, any_lab, "sealed"))
        # Positive control: the same requests reveal the value in the opened study.
        assert find_leaking_routes(fetch_all_routes(client, any_lab, "p")) == {
            "/sql",
            "/studies/{study}",
            "/studies/{study}/compare",
            "/studies/{study}/jobs/{job_id:int}",
            "/studies/{study}/jobs/{job_id:int}/file",
            "/api/studies/{study}/runs",
            "/api/studies/{study}/curves",
        }


@pytest.mark.slow
def test_an_unrevealed_attempt_shows_nothing_while_it_runs_or_once_it_has_failed(any_lab):
    wait_code = """
    Path("waiting").touch()
    while not Path("go").exists():
        __import__("time").sleep(0.05)
    raise ValueError(value)
    """
    projects.write_project(
        any_lab, evaluate='\n    print("Before the split.", flush=True)' + HELD_OUT_BODY + wait_code
    )
    with any_lab.spawn("run", "p.toml", "--open") as process:
        try:
            wait_until((any_lab.directory / "waiting").exists)
            renewals = set()
            wait_until(
                lambda: renewals.update(any_lab.column("SELECT expires_at FROM lease")) or len(renewals) > 2
            )
            with serve_app(any_lab) as client:
                assert not find_leaking_routes(fetch_all_routes(client, any_lab, "p", tables=True))
                assert "Before the split." in client.get("/studies/p/jobs/2").text
        finally:
            any_lab.write("go", "")
    assert process.returncode == 1
    with serve_app(any_lab) as client:
        assert not find_leaking_routes(fetch_all_routes(client, any_lab, "p", tables=True))
        assert "ValueError" in client.get("/studies/p/jobs/2").text
    assert not any_lab.sql("SELECT 1 FROM events WHERE kind = 'look'")
    assert SECRET in any_lab.ok("logs", 2, "--reveal")
