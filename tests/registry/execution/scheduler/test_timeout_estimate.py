import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.execution.scheduler.timeout_estimate import DurationEstimator
from tests.registry import toy


def simulate_first_warning(timeout, startup_seconds, epoch_seconds, epoch_count):
    """Poll a constant-rate job twice a second. Return the first warning's time and estimated duration, or
    None.
    """
    estimator = DurationEstimator(timeout, started_at=0)
    for tick in range(1, int(2 * min(timeout, startup_seconds + epoch_count * epoch_seconds))):
        completed_epochs = max(tick / 2 - startup_seconds, 0) // epoch_seconds
        if estimated_seconds := estimator.predict_overrun(tick / 2, completed_epochs / epoch_count):
            return tick / 2, estimated_seconds
    return None


def test_a_20_percent_overrun_is_predicted_after_two_epochs():
    warned_at, estimated_seconds = simulate_first_warning(
        5400, startup_seconds=40, epoch_seconds=65, epoch_count=100
    )
    assert (warned_at, estimated_seconds) == (40 + 2 * 65, pytest.approx(40 + 100 * 65))


def test_a_slow_start_counts_towards_the_timeout():
    assert simulate_first_warning(30, startup_seconds=15, epoch_seconds=1, epoch_count=20)[
        1
    ] == pytest.approx(35)


@given(st.floats(0, 500), st.floats(0.1, 100), st.integers(1, 100))
def test_a_job_that_will_finish_in_time_is_never_warned_about_however_slowly_it_starts(
    startup_seconds, epoch_seconds, epoch_count
):
    assert (
        simulate_first_warning(
            max(1.1 * (startup_seconds + epoch_count * epoch_seconds), 600),
            startup_seconds,
            epoch_seconds,
            epoch_count,
        )
        is None
    )


@pytest.mark.parametrize("retry_seconds", [0, pytest.param(9, marks=pytest.mark.extended)])
def test_run_warns_once_and_its_advice_works_even_after_the_opening_and_the_timeout(lab, retry_seconds):
    body = """
        began, seconds = time.monotonic(), float(os.environ["JOB_SECONDS"])
        while (elapsed := time.monotonic() - began) < seconds:
            job.progress(elapsed / seconds)
            time.sleep(0.05)
        job.result("size", {1: len(job.split("test")["y"])})
        """
    study = toy.write_one_stage(lab, body, 'timeout = 5\nopens = ["test"]', data=True)
    lab.env["JOB_SECONDS"] = "9"
    result = lab.call("run", study, "--open")
    (suggested_options,) = re.findall(r"repeat the command with (.*) \(a timeout changes no", result.out)
    assert 'stage "work" needs about' in result.out and "past its timeout" in result.err
    assert int(*re.findall(r"timeout=(\d+)", suggested_options)) > 9
    lab.env["JOB_SECONDS"] = str(retry_seconds)
    assert "pace" not in lab.ok("run", study, "--open", *shlex.split(suggested_options))
    assert lab.column("SELECT standing FROM results WHERE study = 'one'") == ["prespecified"]
