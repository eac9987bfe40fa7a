"""Predicting from a job's progress that it will exceed its timeout."""

import math
from dataclasses import dataclass

MIN_OBSERVATION_SECONDS = 30  # how long progress is observed before any estimate
MIN_OBSERVATION_FRACTION = 0.05  # or this fraction of the timeout, if that is shorter
TIMEOUT_MARGIN = 1.5


@dataclass
class DurationEstimator:
    """An estimator of a job's total duration, which extrapolates the job's progress linearly.

    All times are in seconds, and all timestamps must come from the same clock.
    """

    timeout: float
    started_at: float  # when its attempt started; the timeout itself starts later, after the imports
    _first_sample: tuple[float, float] | None = None  # when some progress was first seen, and how much
    _latest_progress: float = 0.0

    def predict_overrun(self, now: float, progress: float) -> float | None:
        """Record a job's `progress` (0 to 1) at time `now`, and return its estimated total seconds.

        Return None if the estimate is within the timeout, or if no estimate is made: the progress has not
        increased, is complete, or has been observed too briefly.
        """
        if progress <= self._latest_progress:  # a job that reports seldom has not slowed down in between
            return None
        self._latest_progress = progress
        # The time before the first sample includes loading and compiling, so the rate excludes it.
        self._first_sample = self._first_sample or (now, progress)
        elapsed, progress_delta = now - self._first_sample[0], progress - self._first_sample[1]
        if elapsed < min(MIN_OBSERVATION_SECONDS, MIN_OBSERVATION_FRACTION * self.timeout) or progress >= 1:
            return None
        estimated_seconds = now - self.started_at + (1 - progress) * elapsed / progress_delta
        return estimated_seconds if estimated_seconds > self.timeout else None


def format_timeout_warning(stage: str, timeout: float, estimated_seconds: float, *, opened: bool) -> str:
    """Return a warning that `stage` will exceed its `timeout`, with the options that increase it.

    Args:
        estimated_seconds: The predicted duration of a job of the stage.
        opened: Whether the stage uses opened held-out data, so that changing its timeout needs an amendment.
    """
    options = f"--retry --set {stage}.timeout={math.ceil(TIMEOUT_MARGIN * estimated_seconds)}"
    if opened:
        options += ' --amend "more time" (a timeout changes no result\'s standing)'
    return (
        f'At its present pace, stage "{stage}" needs about {estimated_seconds:,.0f} s, but its timeout is '
        f"{timeout:,g} s. A job that passes its timeout is ended and loses its work.\n"
        f"To give it room, stop now and repeat the command with {options}"
    )
