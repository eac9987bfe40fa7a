"""Live output reaches `logs` through the database: once, without secrets, and up to an exposure."""

import random
import re
import signal
from unittest import mock

import pytest

from registry.db.attempts.leases import append_live_output, list_live_output
from registry.db.engine.database import Database
from registry.execution.worker import output
from registry.execution.worker.attempt_directory import OUTPUT_HEADER
from registry.job.exposure import OUTPUT, mark_exposed
from registry.model.output import MAX_LOG_BYTES, LogChunk, join_log_chunks
from registry.redaction.scanner import SecretScanner
from registry.views import logs
from tests.lab import wait_until
from tests.registry import projects, toy
from tests.registry.execution.worker.test_looks import ASSIGN_SECRET, SECRET, collect_visible_text
from tests.registry.hosts.job_gate import Gate, wait_for_exit
from tests.registry.inline import run_jobs_inline
from tests.registry.projects import READ_TEST

DOTENV_TEXT = 'A=abcabcabd\nB=abcabcabdé-longer\nC="first-line\\nsecond-line"\nD=abd-overlaps\n'
OUTPUT_FRAGMENTS = [
    "abcabcabd",
    "abc",
    "é-longer",
    "first-line",
    "\nsecond-line",
    "-overlaps",
    "\n",
    "\r",
    "日本",
    "x",
]
OUTPUT_FRAGMENTS += [
    " ",
    " ",
    "hf_" + "aB3" * 12,
    "api_key",
    ": ",
    '"',
    "Bearer ",
    "9f8e7d6c5b4a39281706",
    "s3://me:",
    "@",
]
OUTPUT_FRAGMENTS += [
    "-----BEGIN PRIVATE KEY-----\n",
    "Ab1+" * 16 + "\n",
    "-----END PRIVATE KEY-----",
    "?key=",
]


class SimulatedJobOutput:
    """An attempt's output file, with a reader that takes the live chunks and then continues in the stored
    log.
    """

    def __init__(self, directory):
        (directory / ".env").write_text(DOTENV_TEXT)
        self.attempt_directory, self.scanner = directory, SecretScanner.from_directories(directory)
        (directory / OUTPUT).write_bytes(OUTPUT_HEADER)
        self._tailer, self._position, self.received_text = output.LogTailer(directory), 0, ""

    def write_output(self, content, mode="ab"):
        with (self.attempt_directory / OUTPUT).open(mode) as file:
            file.write(content)

    def read_live_chunks(self):
        self._append_chunks(self._tailer.read_new_chunks(lambda: self.scanner))

    def read_stored_log(self):
        self._append_chunks(
            output.build_log(self.attempt_directory, self.scanner).to_chunks(with_hidden=True)
        )
        return self.received_text

    def _append_chunks(self, chunks):
        new_chunk = join_log_chunks(self._position, chunks)
        self._position, self.received_text = new_chunk.end, self.received_text + new_chunk.text


def read_until(process, expected_text):
    text = ""
    while expected_text not in text:
        line = process.stdout.readline()
        assert line, text
        text += line
    return text


@pytest.mark.parametrize("seed", range(30))
def test_a_reader_gets_the_complete_redacted_output_for_any_chunk_boundaries(tmp_path, seed):
    rng, job_output = random.Random(seed), SimulatedJobOutput(tmp_path)
    content = remaining = b"".join(
        rng.choices([*map(str.encode, OUTPUT_FRAGMENTS), b"\xff", b"\xe6\x97"], k=150)
    )
    while remaining:
        byte_count = rng.randint(1, 12)
        job_output.write_output(remaining[:byte_count])
        remaining = remaining[byte_count:]
        if len(remaining) > seed and rng.random() < 0.7:
            job_output.read_live_chunks()
    assert len(job_output.received_text) > 100
    assert job_output.read_stored_log() == job_output.scanner.redact(content.decode(errors="replace"))


def build_numbered_lines(start, stop):
    return "".join(f"{n:07} abcabcabd\n" for n in range(start, stop)).encode()


def test_a_live_reader_receives_more_output_than_the_stored_log_retains(tmp_path):
    job_output = SimulatedJobOutput(tmp_path)
    for start in range(0, 100_000, 20_000):
        job_output.read_live_chunks()
        job_output.write_output(build_numbered_lines(start, start + 20_000))
    assert job_output.read_stored_log() == build_numbered_lines(0, 100_000).decode().replace(
        "abcabcabd", "[A from .env]"
    )


@pytest.mark.parametrize("is_read_live", [True, False])
def test_an_output_burst_leaves_one_marked_gap_and_repeats_no_line(tmp_path, is_read_live):
    job_output = SimulatedJobOutput(tmp_path)
    job_output.write_output(build_numbered_lines(0, 10))
    job_output.read_live_chunks()
    job_output.write_output(build_numbered_lines(10, 200_000))
    if is_read_live:
        job_output.read_live_chunks()
    job_output.write_output(build_numbered_lines(200_000, 200_010))
    text = job_output.read_stored_log()
    numbers = [int(n) for n in re.findall(r"^(\d{7}) \[A from .env\]$", text, re.M)]
    assert numbers[:10] == list(range(10)) and numbers[-20_000:] == list(range(180_010, 200_010))
    assert numbers == sorted(set(numbers)) and text.count("left out here") == 1 and "cabd" not in text


def test_truncating_the_output_file_repeats_nothing_and_shows_no_hidden_output(tmp_path):
    job_output = SimulatedJobOutput(tmp_path)
    for content, mode in [(b"one\n", "ab"), (b"two\n", "wb"), (b"a much longer third\n", "wb")]:
        job_output.write_output(content, mode)
        job_output.read_live_chunks()
    mark_exposed(tmp_path)
    job_output.write_output(b"hidden\n", "wb")
    job_output.read_live_chunks()
    assert job_output.received_text == "one\ntwo\na much longer third\n"
    assert job_output.read_stored_log() == "one\ntwo\na much longer third\nhidden\n"


def test_the_database_holds_only_the_newest_output_and_a_repeated_write_once(any_lab):
    chunks = [LogChunk(n * 100_000, str(n % 10) * 100_000) for n in range(25)]
    with any_lab.open_registry() as registry, registry.db.write() as connection:
        for chunk in chunks:
            append_live_output(connection, 1, [chunk])
            append_live_output(connection, 1, [chunk])
        assert list_live_output(connection, 1, 0) == chunks[-MAX_LOG_BYTES // 100_000 :]


@pytest.mark.slow
def test_following_waits_for_the_job_and_shows_the_rest_once_it_commits(any_lab):
    gate = Gate(any_lab.directory)
    print_code = 'print("key", "abcabc" + "abd\\0")\nprint("10%\\r100%")\nprint("half the ", end="")\n'
    lab = projects.write_project(
        any_lab, evaluate=print_code + READ_TEST + ASSIGN_SECRET + 'print("line", secret)' + gate.code
    )
    lab.write(".env", DOTENV_TEXT)
    with run_jobs_inline():
        lab.ok("run", "p.toml")
    with lab.spawn("logs", 2, "-f") as follower:
        follower_output = read_until(follower, "is pending")
        with lab.spawn("run", "p", "--open") as run:
            try:
                gate.wait_for_blocked_jobs(1)
                follower_output += read_until(follower, "100%")
                wait_until(lambda: "half the" in lab.ok("logs", 2))
                visible_text = collect_visible_text(lab)
                with (
                    lab.open_registry() as registry,
                    mock.patch.object(Database, "write", side_effect=AssertionError),
                ):
                    (log,) = logs.read_job_logs(registry, 2)
            finally:
                gate.open()
            wait_for_exit(run)
        follower_output += follower.stdout.read()
    assert SECRET not in visible_text and "abcabcabd" not in visible_text
    assert log.plain_output == "key [A from .env]\ufffd\n100%\nhalf the "
    assert follower.returncode == 0
    assert follower_output.splitlines()[1:] == [
        "Attempt 2 at job 2 (evaluate): running",
        "What it prints after it reads held-out data is shown once it commits.",
        "key [A from .env]\ufffd",
        "100%",
        f"half the line {SECRET}",
        "Attempt 2 ended: done",
    ]
    assert lab.sql("SELECT * FROM live_output") == []


@pytest.mark.slow
def test_following_a_groups_second_job_continues_after_an_interruption_and_exits_silently_on_ctrl_c(lab):
    gate = Gate(lab.directory)
    protocol = toy.write_one_stage(
        lab, 'print("working")' + gate.code, "grid = { seed = [1, 2] }\ntogether = 2"
    )
    with lab.spawn("run", protocol) as run:
        gate.wait_for_blocked_jobs(1)
        with lab.spawn("logs", 2, "--follow") as follower:
            follower_output = read_until(follower, "working")
            run.send_signal(signal.SIGINT)
            follower_output += read_until(follower, "is pending")
            follower.send_signal(signal.SIGINT)
            assert wait_for_exit(follower) == ""
        run.communicate()
    assert (
        follower_output.count("working") == 1
        and "Attempt 2 ended: interrupted\nthe run was stopped" in follower_output
    )


@pytest.mark.usefixtures("inline_jobs")
def test_following_a_failed_held_out_job_hides_the_rest_and_is_never_a_look(lab):
    body = 'print("before")\n' + READ_TEST + ASSIGN_SECRET + "print(secret)\nraise ValueError(secret)"
    assert projects.write_project(lab, evaluate=body).call("run", "p.toml", "--open").code == 1
    output = lab.ok("logs", 2, "--follow")
    assert "before\nAttempt 2 ended: failed" in output and "ValueError" in output and SECRET not in output
    reveal_result = lab.call("logs", 2, "--follow", "--reveal")
    assert reveal_result.code == 2 and SECRET not in reveal_result.text
    assert lab.sql("SELECT * FROM look") == []
    assert lab.call("logs", 3, "--follow").code == 2
