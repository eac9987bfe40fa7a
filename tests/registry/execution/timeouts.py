"""Timeouts that expire on a condition, so that a test neither sleeps nor races a slow start."""

from unittest import mock

from registry.execution.worker.supervisor import Supervisor


def expire_timeout_when(condition):
    """Return a patch under which a job that `Lab.call` runs times out as soon as `condition()` is true."""
    get_reason = Supervisor._check_stop_conditions
    return mock.patch.object(
        Supervisor,
        "_check_stop_conditions",
        lambda self, is_past_deadline, timeout: get_reason(
            self, is_past_deadline or bool(condition()), timeout
        ),
    )
