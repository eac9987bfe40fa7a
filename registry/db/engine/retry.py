"""The retry loop with which `Database` waits for a restarting server."""

from collections.abc import Callable

from registry.db.engine.errors import ReconnectTimeoutError, UnreachableError
from registry.log import get_logger

RECONNECT_SECONDS = 120
RETRY_INTERVAL_SECONDS = 0.5

logger = get_logger(__name__)


def retry_on_disconnect[T](step: Callable[[], T], timeout: float = RECONNECT_SECONDS) -> T:
    """Call `step`, repeat the call while the database server is unreachable, and return its result.

    Args:
        step: An idempotent function, since the connection may drop just after a commit.
        timeout: The seconds to keep retrying. They are counted from the first failure, because one call of
            `step` may take longer than `timeout`. With 0, `step` is called once.

    Raises:
        ReconnectTimeoutError: `timeout` has passed. If calls of this function are nested, the outer call does
            not retry after this error.
    """
    try:
        return step()
    except UnreachableError as error:
        if not (timeout and _is_retryable(error)):
            raise
        logger.debug("Reconnecting for up to %g s: %s", timeout, error)

    from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

    retrying = Retrying(
        retry=retry_if_exception(_is_retryable),
        wait=wait_fixed(RETRY_INTERVAL_SECONDS),
        stop=stop_after_delay(timeout),
        before_sleep=lambda state: logger.debug("Reconnect attempt %d failed", state.attempt_number),
        reraise=True,
    )
    try:
        return retrying(step)
    except UnreachableError as error:
        raise ReconnectTimeoutError(str(error)) from None


def _is_retryable(error: BaseException) -> bool:
    """Return whether `error` is a lost connection for which no nested retry loop has already timed out."""
    return isinstance(error, UnreachableError) and not isinstance(error, ReconnectTimeoutError)
