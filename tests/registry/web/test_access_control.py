"""Host and token checks of the web app, its read-only access, and its handling of invalid requests."""

import socket
from unittest import mock

import httpx
import pytest
from sqlalchemy import text

from registry.errors import InputError, RefusedError, SealbookError
from registry.web import screens, server
from tests.registry.views import sweep
from tests.registry.web.app_server import build_url, get_token, serve_app

TOKEN = "a-token-that-is-long-enough"


@pytest.fixture(scope="module")
def tokenless_app(sqlite_sweep):
    with serve_app(sqlite_sweep, require_token=False) as client:
        yield client


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8750", "[::1]"])
def test_any_loopback_name_and_port_is_answered_so_that_a_tunnel_works(tokenless_app, host):
    assert tokenless_app.get("/", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["example.invalid", "localhost.example.invalid:80", "127.0.0.1.invalid", "10.0.0.1"]
)
@pytest.mark.parametrize("path", ["/", "/api/pulse", "/static/page.js"])
def test_another_host_is_refused(tokenless_app, host, path):
    response = tokenless_app.get(path, headers={"Host": host})
    assert response.status_code == 400 and "loopback" in response.text


@pytest.mark.parametrize(("options", "has_token"), [([], True), (["--token"], True), (["--no-token"], False)])
def test_the_command_requires_the_token_that_it_prints_by_default(
    sqlite_sweep, monkeypatch, options, has_token
):
    tokens = []
    monkeypatch.setattr("registry.web.app.create_app", lambda _, token: tokens.append(token))
    monkeypatch.setattr(server, "create_uvicorn_server", mock.Mock())
    address = sqlite_sweep.ok("ui", "--port", 0, *options).split()[-1]
    assert ("?token=" in address) is has_token
    assert tokens == [address.partition("?token=")[2] or None]


def test_only_loopback_goes_without_a_token(sqlite_sweep):
    with mock.patch.object(socket, "create_server", side_effect=AssertionError):
        result = sqlite_sweep.call("ui", "--no-token", "--host", "0.0.0.0")
    assert result.code == 2 and "--no-token requires a loopback --host" in result.err


def test_the_token_is_random_unless_the_environment_sets_it(monkeypatch):
    assert server.get_token() != server.get_token()
    monkeypatch.setenv("SEALBOOK_UI_TOKEN", TOKEN)
    assert server.get_token() == TOKEN
    monkeypatch.setenv("SEALBOOK_UI_TOKEN", "short")
    with pytest.raises(InputError, match="16 to 200"):
        server.get_token()


def test_a_token_is_needed_everywhere_and_moves_from_the_address_to_a_cookie(app):
    download = f"/studies/sweep/jobs/{sweep.BEST}/file?name=page.html&path=page.html"
    with httpx.Client(base_url=app.base_url, trust_env=False) as client:
        for path in ("/", download, "/api/pulse", "/static/page.js", "/no", "/?token=wrong", "/?token=é"):
            assert client.get(path).status_code == 401
        assert app.get("/", headers={"Host": "lab-host"}).is_success
        redirect = client.get(f"/sql?q=1&token={get_token(app)}")
        assert redirect.headers["location"] == "/sql?q=1" and "HttpOnly" in redirect.headers["set-cookie"]
        assert client.get("/api/pulse").is_success


def test_one_browser_stays_logged_in_to_two_apps_on_one_host(app, sqlite_sweep, browser):
    with serve_app(sqlite_sweep) as second_app, browser.new_context() as context:
        page = context.new_page()
        assert page.goto(build_url(app, "/budget")).ok and "token" not in page.url
        assert page.goto(str(second_app.base_url)).status == 401
        assert page.goto(build_url(second_app, "/budget")).ok
        assert [page.goto(str(client.base_url)).status for client in (app, second_app)] == [200, 200]


def test_a_port_in_use_is_reported_and_the_default_tries_the_next_port(sqlite_sweep, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        result = sqlite_sweep.call("ui", "--port", port)
        assert result.code == 2 and f"Port {port} is in use" in result.err
        monkeypatch.setattr(server, "DEFAULT_PORTS", [port, 0])
        with server.open_listener("127.0.0.1", None).socket as server_socket:
            assert server_socket.getsockname()[1] != port


def test_nothing_can_write(any_app, any_sweep):
    before = any_sweep.sql("SELECT * FROM events"), any_sweep.sql("SELECT * FROM setting")
    for method in ("POST", "PUT", "PATCH", "DELETE"):
        assert any_app.request(method, "/sql").status_code == 405
    writes = [
        "INSERT INTO setting VALUES ('a', 'b')",
        "/* */ INSERT INTO setting VALUES ('a', 'b')",
        "SELECT 1; INSERT INTO setting VALUES ('a', 'b')",
        "WITH t AS (SELECT 1) INSERT INTO setting SELECT 'a', 'b' FROM t",
    ]
    for query in writes:
        assert 'role="alert"' in any_app.get("/sql", params={"q": query}).text
    with any_sweep.open_registry() as registry:
        database = registry.open_read_only().db
        with pytest.raises(RefusedError):
            database.write()
        with pytest.raises(SealbookError, match=r"read-?only"), database.read() as connection:
            connection.execute(text(writes[0]))
        database.close()
    assert (any_sweep.sql("SELECT * FROM events"), any_sweep.sql("SELECT * FROM setting")) == before


def test_an_endless_query_times_out_and_a_long_result_is_truncated(any_app, monkeypatch):
    endless = "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t) SELECT {} FROM t"
    assert "The first 1,000 rows" in any_app.get("/sql", params={"q": endless.format("n")}).text
    monkeypatch.setattr(screens, "SQL_TIMEOUT_SECONDS", 0.05)
    assert "stopped after 0.05 s" in any_app.get("/sql", params={"q": endless.format("max(n)")}).text


def test_a_link_from_another_site_runs_no_query(app):
    query = {"q": "SELECT 6 * 7000"}
    assert "42000" in app.get("/sql", params=query, headers={"Sec-Fetch-Site": "same-origin"}).text
    linked = app.get("/sql", params=query, headers={"Sec-Fetch-Site": "cross-site"}).text
    assert "42000" not in linked and query["q"] in linked


def test_a_stored_page_is_only_offered_for_saving(app):
    response = app.get(f"/studies/sweep/jobs/{sweep.BEST}/file?name=page.html&path=page.html")
    assert response.content == b"<script>window.ran = 1</script>"
    assert response.headers["content-disposition"].startswith("attachment")
    assert response.headers["content-type"] == "application/octet-stream"


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/studies/swep", 404, "Did you mean"),
        ("/studies/train.py", 404, "No study named"),
        ("/studies/sweep.toml/runs", 404, "No study named"),
        ("/studies/sweep/runs?stage=no", 404, "no stage"),
        ("/studies/sweep/jobs/999", 404, "no job 999"),
        (f"/studies/sweep/jobs/{10**30}", 404, "no job"),
        (f"/jobs/{10**30}", 404, "No study has a job"),
        ("/studies/sweep/jobs/1/file?name=no&path=../../registry.db", 400, "stored no file"),
        ("/studies/sweep/jobs/1/file", 400, "lacks"),
        ("/studies/sweep/compare?of=1+sweep", 200, "cannot be compared"),
        ("/static/app.py", 404, "nothing at this address"),
        ("/api/studies/sweep/curves?metric=%00&attempts=1", 400, "NUL"),
        ("/api/studies/sweep/curves?metric=a&attempts=x", 400, "whole numbers"),
        ("/api/studies/sweep/curves?metric=a&attempts=1&from=nan", 400, "must be a number"),
        ("/api/studies/sweep/runs?stage=train&since=-1", 400, "whole numbers"),
        ("/sql?q=SELECT+%00", 200, "NUL"),
        ("/sql?q=SELECT+nothing", 200, "The query failed"),
    ],
)
def test_a_bad_address_gets_a_message(any_app, path, status, message):
    response = any_app.get(path)
    assert response.status_code == status and message in response.text


def test_the_runs_and_curves_are_those_of_sql(any_app, any_sweep):
    runs = any_app.get("/api/studies/sweep/runs?stage=train").json()
    labels = [column["label"] for column in runs["columns"]]
    done = {row[0]: row[labels.index("val/acc")] for row in runs["rows"] if "done" in row}
    assert done == sweep.query_last_values(any_sweep, "val/acc")
    query_params = {"metric": "train/loss", "attempts": ",".join(map(str, runs["attempts"]))}
    curves = any_app.get("/api/studies/sweep/curves", params=query_params).json()
    by_job = {row[0]: curves[str(n)]["y"] for row, n in zip(runs["rows"], runs["attempts"], strict=True)}
    assert by_job == sweep.query_curves(any_sweep, "train/loss") and by_job[sweep.FAILED][-1] is None

    since = any_app.get("/api/studies/sweep/runs", params={"stage": "train", "since": runs["head"]}).json()
    assert (since["isWhole"], since["rows"]) == (False, [])


def test_connections_send_small_responses_without_delay():
    with (
        server.open_listener("127.0.0.1", 0).socket as server_socket,
        socket.create_connection(server_socket.getsockname()),
        server_socket.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
