"""Runs that are killed at seeded random times. SEALBOOK_KILLS sets the kill count for each database."""

import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.lab import Lab
from tests.registry import toy
from tests.registry.inline import run_jobs_inline

KILL_COUNT = int(os.environ.get("SEALBOOK_KILLS", "3"))
COMMAND = ("run", "toy.toml", "--open")


def start_toy_run(lab):
    """Start the run, and return when its loader is called: before that, Python is only importing."""
    toy.write_study(lab).edit("data.py", "    x = ", '    open("loading", "w").close()\n    x = ')
    # Long enough for the kills to land among the jobs as often as in the start-up of their workers.
    lab.edit("model.py", "    return", '    __import__("time").sleep(0.08)\n    return')
    process = lab.spawn(*COMMAND)
    while not (lab.directory / "loading").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)
    return process


def test_repeating_a_killed_run_finishes_it_with_the_same_results(tmp_path):
    assert_kills_change_no_result(Lab, tmp_path, kill_count=1)


@pytest.mark.extended
def test_a_run_survives_many_kills_on_each_database(new_lab, tmp_path):
    assert_kills_change_no_result(new_lab, tmp_path, KILL_COUNT)


def assert_kills_change_no_result(new_lab, tmp_path, kill_count):
    reference_lab = new_lab(tmp_path / "undisturbed")
    with start_toy_run(reference_lab) as process:
        started_at = time.monotonic()
        process.communicate()
    duration, expected = time.monotonic() - started_at, toy.read_deterministic_rows(reference_lab)
    assert len(expected["results"]) == 3

    seed, last_events = 0, []
    while len(last_events) < kill_count:
        rng, lab, seed = random.Random(seed), new_lab(tmp_path / str(seed)), seed + 1
        with start_toy_run(lab) as process:
            time.sleep(rng.uniform(0, duration))
            # In half of the cases the workers are killed too, as in a power failure; otherwise they are
            # orphaned.
            workers = psutil.Process(process.pid).children() if rng.random() < 0.5 else []
            process.kill()
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
        if process.returncode != -signal.SIGKILL:
            assert seed < 10 * kill_count + 10
            continue  # the run had finished before the kill, so this seed tests nothing
        is_registered = lab.call("status").code == 0
        last_events.append(
            lab.column("SELECT kind FROM events ORDER BY event_id")[-1] if is_registered else "none"
        )
        with run_jobs_inline():
            lab.ok(*COMMAND)
        assert toy.read_deterministic_rows(lab) == expected, f"seed {seed - 1}"
        lab.ok("audit")
    print(
        f"survived {len(last_events)} kills, after:",
        {kind: last_events.count(kind) for kind in set(last_events)},
    )
