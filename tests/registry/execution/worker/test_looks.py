"""An attempt that has read held-out data shows nothing until it commits, by any route."""

import signal
import zipfile

import pytest

from tests.lab import wait_until
from tests.registry import projects, toy
from tests.registry.projects import READ_TEST, get_audited_standing

# The source is stored and appears in tracebacks, so it computes `SECRET` instead of containing it.
SECRET, ASSIGN_SECRET = "918273", "secret = 918000 + 273\n"
LEAKING_BODY = """
print("before the split")
test = job.split("test")
secret = 918000 + 273
print("accuracy", secret)
print("accuracy", secret, file=sys.stderr)
os.write(1, str(secret).encode())
subprocess.run([sys.executable, "-c", f"print({secret})"])
job.log({"accuracy": float(secret)}, step=1)
job.progress(secret / 1e6)
"""


def collect_visible_text(lab):
    """Return the output of `status`, `results`, `audit` and `logs`, and the rows of every table, as one
    string.
    """
    outputs = [lab.call(*command).text for command in (["status"], ["results", "p"], ["audit"], ["logs", 2])]
    with lab.client() as client:
        table_names_query = (
            "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
            if lab.is_postgres
            else "SELECT name FROM sqlite_master WHERE type = 'table'"
        )
        for (table,) in client.execute(table_names_query).fetchall():
            outputs.append(repr(client.execute(f'SELECT * FROM "{table}"').fetchall()))
    return "\n".join(outputs)


def export_archive_text(lab):
    lab.ok("export", "-o", "copy.zip", "--with-data")
    with zipfile.ZipFile(lab.directory / "copy.zip") as archive:
        return b"\n".join(map(archive.read, archive.namelist())).decode(errors="replace")


def test_a_failed_attempt_shows_nothing_until_it_is_revealed(lab):
    lab = projects.write_project(lab, evaluate=LEAKING_BODY + 'raise ValueError(f"only {secret}")')
    result = lab.call("run", "p.toml", "--open")
    assert result.code == 1
    assert "before the split" in result.text and "ValueError" in result.text and "evaluate.py" in result.text
    assert SECRET not in result.text + collect_visible_text(lab) + export_archive_text(lab)
    assert "ValueError" in lab.ok("status")

    revealed_log = lab.ok("logs", 2, "--reveal")
    assert revealed_log.count(SECRET) == 5 and "A retry is exploratory" in revealed_log
    assert "This look is recorded" not in lab.ok("logs", 2, "--reveal")
    assert SECRET not in collect_visible_text(lab)


def test_a_running_attempt_shows_nothing_and_ctrl_c_leaves_a_remark(lab):
    blocking_code = 'Path("waiting").touch()\nwhile not os.path.exists("go"): __import__("time").sleep(0.05)'
    lab = projects.write_project(lab, evaluate=LEAKING_BODY + blocking_code)
    with lab.spawn("run", "p.toml", "--open") as run:
        try:
            wait_until((lab.directory / "waiting").exists)
            expiry_query = "SELECT expires_at FROM lease"
            with lab.client() as client:
                for _ in range(2):  # wait for two heartbeats, each of which could write the metrics
                    last = client.execute(expiry_query).fetchall()
                    wait_until(lambda last=last: client.execute(expiry_query).fetchall() != last)
            visible_text = collect_visible_text(lab)
        finally:
            run.send_signal(signal.SIGINT)
        run_output = run.communicate()[0]
    assert "(evaluate): running\nbefore the split\n" in visible_text
    assert SECRET not in visible_text + run_output + collect_visible_text(lab)
    assert "is hidden" in lab.ok("logs", 2)

    lab.write("go", "")
    assert SECRET in lab.call("run", "p").text
    assert get_audited_standing(lab) == (
        "confirmatory",
        None,
        '"evaluate" took more than one attempt (2 in all)',
    )
    assert lab.ok("logs", 2).count(SECRET) == 4  # those of the attempt that committed


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    "line",
    [
        "sys.exit(secret)",
        'raise __import__("sealbook").InputError(secret)',
        'raise KeyError("a") from ValueError(secret)',
        'raise ExceptionGroup("several", [ValueError(secret)])',
        "error = ValueError(); error.add_note(str(secret)); raise error",
        'job.log({"accuracy": [secret, secret]})',
        'job.log({"accuracy": 1.0}, step=secret + 0.5)',
        'job.result("a", {1: str(secret)})',
        'job.result("a", {1: 1}, predicted=secret)',
        'job.result("a", {1: 1}, note=f"{secret}\\0")',
        'for _ in "ab": job.result("a", {1: 1}, {"correct": secret})',
        'job.policy_outcome("a", "test", labels=test["y"], predictions=np.zeros(secret))',
        'job.mask_outcomes("test", masks=[secret], labels=[1], predictions=[[1]])',
    ],
)
def test_no_error_quotes_a_held_out_value(lab, line):
    result = projects.write_project(lab, evaluate=READ_TEST + ASSIGN_SECRET + line).call(
        "run", "p.toml", "--open"
    )
    assert result.code in (1, 2)
    assert SECRET not in result.text + collect_visible_text(lab)
    assert SECRET in lab.ok("logs", 2, "--reveal")


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    ("line", "standing"),
    [
        ('assert os.path.exists("mended")', "exploratory"),
        ('if not os.path.exists("mended"): raise __import__("sealbook").CheckError("low")', "exploratory"),
        ('np.testing.assert_equal(os.path.exists("mended"), True)', "confirmatory"),
        ('job.log({"a": 1.0} if os.path.exists("mended") else 1)', "confirmatory"),
    ],
)
def test_a_failed_check_is_a_look_only_in_project_code(lab, line, standing):
    assert projects.write_project(lab, evaluate=READ_TEST + line).call("run", "p.toml", "--open").code
    lab.write("mended", "")
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[0] == standing


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    ("error", "standing"), [("AssertionError", "exploratory"), ("OSError", "confirmatory")]
)
def test_a_check_in_a_script_that_the_job_runs_is_a_look(lab, error, standing):
    lab.write("check.py", f'import os\nif not os.path.exists("mended"): raise {error}')
    body = '__import__("subprocess").run([sys.executable, "check.py"], check=True)'
    assert projects.write_project(lab, evaluate=READ_TEST + body).call("run", "p.toml", "--open").code
    lab.write("mended", "")
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[0] == standing


@pytest.mark.usefixtures("inline_jobs")
def test_a_failure_before_the_split_is_read_is_shown_and_is_no_look(lab):
    body = f'{ASSIGN_SECRET}print(secret)\nassert os.path.exists("mended"), secret\n{READ_TEST}'
    assert (
        f"AssertionError: {SECRET}"
        in projects.write_project(lab, evaluate=body).call("run", "p.toml", "--open").text
    )
    assert "look" not in lab.ok("logs", 2, "--reveal")
    lab.write("mended", "")
    lab.ok("run", "p", "--retry")
    assert get_audited_standing(lab)[0] == "confirmatory"


@pytest.mark.usefixtures("inline_jobs")
def test_a_job_that_reads_a_held_out_jobs_outputs_is_hidden_too(lab):
    toy.write_study(lab).edit(
        "summary.py", "    gain =", f"    {ASSIGN_SECRET}    raise ValueError(secret)\n    gain ="
    )
    result = lab.call("run", "toy.toml", "--open")
    assert "ValueError" in result.text and SECRET not in result.text


@pytest.mark.usefixtures("inline_jobs")
def test_a_reveal_is_a_look_at_every_job_that_shared_the_process(lab):
    body = f'jobs = job\nfor job in jobs: job.split("test")\n{ASSIGN_SECRET}print(secret)\nopen("mended")\n'
    body += 'for job in jobs: job.result("score", {1: 1}, job.params)'
    lab.ok(
        "run", toy.write_one_stage(lab, body, 'opens = ["test"]\ngrid.seed = [1, 2]\ntogether = 2', data=True)
    )
    assert lab.call("run", "one", "--open").code == 1
    assert SECRET in lab.ok("logs", 1, "--reveal")
    lab.write("mended", "")
    lab.ok("run", "one", "--retry")
    assert lab.column("SELECT standing FROM results") == ["exploratory"] * 2


@pytest.mark.usefixtures("inline_jobs")
def test_a_secret_from_dotenv_is_in_no_log_row_or_archive(lab):
    lab.write(".env", "API_KEY=sk-0123456789abcdef\nDEBUG=true\n")
    body = (
        'key = __import__("dotenv").dotenv_values(".env")["API_KEY"]\nprint(key, "true")\nraise OSError(key)'
    )
    assert projects.write_project(lab, train=body).call("run", "p.toml").code == 1
    log = lab.ok("logs", 1)
    assert "[API_KEY from .env] true" in log and "OSError: [API_KEY from .env]" in log
    store_text = "".join(path.read_text(errors="replace") for path in lab.store.rglob("*") if path.is_file())
    assert "sk-0123" not in log + collect_visible_text(lab) + export_archive_text(lab) + store_text


@pytest.mark.usefixtures("inline_jobs")
def test_a_log_is_shown_as_text_and_a_progress_bar_as_it_was_last_drawn(lab):
    body = r'print("[bold]a[/] \x1b[31mred\x1b[0m \x0e"); print("10%\r50%\r100%")'
    projects.write_project(lab, train=body).ok("run", "p.toml")
    assert lab.ok("logs", "#1") == "Attempt 1 at job 1 (train): done\n[bold]a[/] red \\x0e\n100%\n"


@pytest.mark.usefixtures("inline_jobs")
@pytest.mark.parametrize(
    ("job_id", "code", "cause"),
    [("2", 0, "is pending"), ("3", 2, "no job 3"), ("9" * 20, 2, "no job 9"), ("train", 2, "not a job ID")],
)
def test_logs_explains_a_pending_job_or_an_invalid_job_id(lab, job_id, code, cause):
    projects.write_project(lab).ok("run", "p.toml")
    result = lab.call("logs", job_id)
    assert result.code == code and cause in result.text
