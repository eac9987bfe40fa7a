"""Postgres as hosted services offer it: behind a pooler, and with floats rounded to 15 digits."""

from contextlib import ExitStack

import pytest

from registry.db.reporting import user_sql
from registry.errors import InputError, RefusedError
from tests.conftest import skip_or_fail_in_ci
from tests.lab import Lab
from tests.postgres import PgBouncer, find_pgbouncer
from tests.registry import toy
from tests.registry.web.app_server import serve_app
from tests.releases.fixtures import RELEASES, diff_views

SESSION_COUNT = 3
SEVENTEEN_DIGIT_FLOAT = 0.1 + 0.2  # to 15 digits it is 0.3
READER_STAGE = '[[stage]]\nname = "read"\nrun = "reader.py:read"\nneeds = ["work"]'
READER_SOURCE = """
    def read(job):
        (row,) = job.input("work").rows("metrics")
        job.result("seen", {1: row["value"]}, {"text": repr(row["value"])})
    """


def create_pooler(postgres, session_count):
    if not (program := find_pgbouncer()):
        skip_or_fail_in_ci("PgBouncer is not installed")
    return PgBouncer(program, postgres, session_count)


@pytest.fixture(scope="module")
def pooler(postgres):
    with create_pooler(postgres, SESSION_COUNT) as server:
        yield server


def enable_float_rounding(postgres, url):
    postgres.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET extra_float_digits = 0")
    return url


def query_every_session(lab, query):
    """Run `query` in each pooled session and return the rows. Each open transaction occupies one session."""
    with ExitStack() as stack:
        clients = [stack.enter_context(lab.client()) for _ in range(SESSION_COUNT)]
        for client in clients:
            client.execute("BEGIN")
        assert (
            len({client.execute("SELECT pg_backend_pid()").fetchone() for client in clients}) == SESSION_COUNT
        )
        return [client.execute(query).fetchall() for client in clients]


@pytest.fixture(scope="module")
def pooled_lab(postgres, pooler, tmp_path_factory):
    """The toy study, run by real workers through the pooler."""
    lab = Lab(
        tmp_path_factory.mktemp("pooled"),
        pooler.to_pooled_url(enable_float_rounding(postgres, postgres.create())),
    )
    query_every_session(lab, "SELECT 1")  # Open every session, so that the pooler alternates between them.
    toy.write_study(lab).ok("run", "toy.toml", "--open", "--max-jobs", 2)
    return lab


def test_a_study_through_a_pooler_matches_single_host_results(pooled_lab, single_host_results):
    assert toy.read_deterministic_rows(pooled_lab) == single_host_results
    assert "clean" in pooled_lab.ok("audit")


def test_the_app_reads_through_a_pooler_and_cannot_write(pooled_lab):
    with serve_app(pooled_lab) as client:
        for path in ("/", "/studies/toy", "/studies/toy/runs", "/audit/findings", *["/api/pulse"] * 12):
            assert client.get(path).status_code == 200, path
        assert "confirmatory" in client.get("/sql", params={"q": "SELECT standing FROM results"}).text
    with pooled_lab.open_registry() as registry, pytest.raises(RefusedError, match="read-only"):
        user_sql.fetch_user_query(
            registry.db, "WITH gone AS (DELETE FROM lease RETURNING 1) SELECT * FROM gone"
        )


def test_no_session_state_leaks_to_the_next_client(pooled_lab):
    slow_query = "SELECT pg_sleep(60)"
    with (
        pooled_lab.open_registry() as registry,
        pytest.raises(InputError, match="was stopped after"),
        user_sql.stream_user_query(registry.db, slow_query, timeout=0.2) as query_result,
    ):
        list(query_result.rows)
    pooled_lab.ok("sql", "SELECT set_config('work_mem', '77MB', false)")
    assert len(pooled_lab.json("sql", "SELECT generate_series(1, 5000)")) == 5000
    leftovers_query = """
        SELECT name FROM pg_settings WHERE source = 'session'
        UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT name FROM pg_cursors
        UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
        """
    assert query_every_session(pooled_lab, leftovers_query) == [[]] * SESSION_COUNT


def test_an_archive_passes_through_a_pooler_both_ways(postgres, pooler, pooled_lab, tmp_path):
    pooled_lab.ok("export", "-o", tmp_path / "a.zip", "--with-data")
    other = Lab(tmp_path / "other", pooler.to_pooled_url(enable_float_rounding(postgres, postgres.create())))
    other.ok("import", tmp_path / "a.zip")
    other.ok("export", "-o", tmp_path / "b.zip", "--with-data")
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()


def test_a_released_registry_is_upgraded_through_a_pooler(postgres, pooler, tmp_path):
    direct = Lab(tmp_path, postgres.create())
    pooled = Lab(tmp_path, pooler.to_pooled_url(direct.db))
    pooled.client = direct.client  # a dump changes its session's settings
    recorded = RELEASES[0].restore(pooled, "registry")
    assert not diff_views(pooled, recorded["views"])


def test_one_session_is_enough(postgres, tmp_path, inline_jobs):
    """A lock holder that needed a second session would deadlock with the clients that wait for the lock."""
    with create_pooler(postgres, 1) as pooler:
        lab = toy.write_study(Lab(tmp_path, pooler.to_pooled_url(postgres.create())))
        lab.ok("run", "toy.toml", "--open")
        assert "clean" in lab.ok("audit")


def test_a_direct_connection_keeps_its_prepared_statements(postgres, tmp_path):
    with Lab(tmp_path, postgres.create()).open_registry() as registry, registry.db.read() as connection:
        count_query = "SELECT count(*) FROM pg_prepared_statements"
        assert [connection.exec_driver_sql(count_query).scalar() for _ in range(10)][-1] > 0


@pytest.mark.parametrize("setting", ["database", "role", "pooled database"])
def test_stages_sql_and_the_audit_read_exact_floats(postgres, request, tmp_path, inline_jobs, setting):
    url = postgres.create()
    if setting == "role":
        postgres.execute(
            f"ALTER ROLE sealbook IN DATABASE {url.rpartition('/')[2]} SET extra_float_digits = 0"
        )
    else:
        enable_float_rounding(postgres, url)
    lab = Lab(tmp_path, request.getfixturevalue("pooler").to_pooled_url(url) if "pooled" in setting else url)
    lab.write("reader.py", READER_SOURCE)
    lab.ok("run", toy.write_one_stage(lab, 'job.log({"loss": 0.1 + 0.2})', more=READER_STAGE))
    with lab.client() as client:
        assert client.execute("SELECT value FROM metrics").fetchall() == [(0.3,)]
    assert lab.json("sql", "SELECT value FROM metrics") == [{"value": SEVENTEEN_DIGIT_FLOAT}]
    assert lab.sql("SELECT estimate, labels ->> 'text' AS text FROM results") == [
        {"estimate": SEVENTEEN_DIGIT_FLOAT, "text": repr(SEVENTEEN_DIGIT_FLOAT)}
    ]
    assert "clean" in lab.ok("audit")


def test_a_read_only_database_is_reported_as_read_only(postgres, tmp_path):
    lab = Lab(tmp_path, postgres.create())
    lab.ok("budget", "set", "cloud", "--cap", 1, "--hourly", 1)
    postgres.execute(f"ALTER DATABASE {lab.db.rpartition('/')[2]} SET default_transaction_read_only = on")
    assert "clean" in lab.ok("audit")
    result = lab.call("budget", "meter", "cloud", 0)
    assert (result.code, "is read-only" in result.err) == (1, True)
