"""Measure the fraction of a layerdrop or halfdrop study's wall time that is spent outside training steps.

The study runs in a new registry, one job at a time. Unknown options, such as --data, go to `sealbook run`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import sealbook

TARGET_OVERHEAD = 0.15
# Jobs that ran as a cohort share one reservation and one duration, which counts once. Halfdrop's timed passes
# also count as training steps.
STAGE_TIMES_QUERY = """
WITH stepping AS (
    SELECT job_id, max(value) AS seconds FROM metrics WHERE name = 'training_seconds' GROUP BY job_id
    UNION ALL
    SELECT job_id, sum(seconds) FROM timings WHERE name = 'training' GROUP BY job_id
), reserved AS (
    SELECT j.stage, a.reservation_id, max(a.seconds) AS seconds, coalesce(max(s.seconds), 0) AS steps
    FROM jobs j JOIN attempts a ON a.job_id = j.job_id LEFT JOIN stepping s ON s.job_id = j.job_id
    GROUP BY j.stage, a.reservation_id
)
SELECT stage AS name, sum(seconds) AS seconds, sum(steps) AS steps
FROM reserved GROUP BY stage ORDER BY min(reservation_id)
"""


@dataclass(frozen=True)
class StageTime:
    """The wall time of one stage of a study, or of another part of the command `sealbook run`.

    Attributes:
        seconds: The total time.
        steps: The part of `seconds` that was spent in training steps.
    """

    name: str
    seconds: float
    steps: float

    @property
    def overhead_share(self) -> float:
        """The fraction of the time that is spent outside training steps."""
        return 1 - self.steps / self.seconds


def measure_stage_times(db: str, study: str, options: Sequence[str]) -> list[StageTime]:
    """Run `study` through its opening in the registry `db`, and return where the wall time went.

    Args:
        options: Further arguments for `sealbook run`.

    Returns:
        One entry for each stage, then one for the time outside all stages, then one for the whole command.

    Raises:
        SystemExit: `sealbook run` failed.
    """
    command = [sys.executable, "-m", "registry", "--db", db, "run", study, "--open", "--max-jobs", "1"]
    start_time = time.perf_counter()
    if exit_code := subprocess.call([*command, *options]):
        raise SystemExit(exit_code)
    wall_seconds = time.perf_counter() - start_time
    with sealbook.connect(db) as reader:
        stages = [StageTime(**row) for row in reader.sql(STAGE_TIMES_QUERY)]
    return [
        *stages,
        StageTime("start-up, commits, audits", wall_seconds - sum(stage.seconds for stage in stages), 0),
        StageTime("whole command", wall_seconds, sum(stage.steps for stage in stages)),
    ]


def main(arguments: list[str] | None = None) -> None:
    """Parse the command-line `arguments`, run the study, and print each stage's overhead."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study")
    parser.add_argument(
        "--keep", type=Path, metavar="DIRECTORY", help="a new directory in which to keep the registry"
    )
    options, run_options = parser.parse_known_args(arguments)
    if options.keep and options.keep.exists():
        raise SystemExit(
            f"--keep {options.keep} already exists, and finished jobs would not be timed. Use a new path."
        )
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure_stage_times(
            str(Path(options.keep or scratch, "registry.db")), options.study, run_options
        )
    print(f"{options.study:<28}{'seconds':>10}{'in steps':>10}{'outside':>10}")
    for row in rows:
        print(f"  {row.name:<26}{row.seconds:>10.1f}{row.steps:>10.1f}{row.overhead_share:>10.1%}")
    verdict = "met" if rows[-1].overhead_share < TARGET_OVERHEAD else "MISSED"
    print(f"  target: under {TARGET_OVERHEAD:.0%} at full size, {verdict}")


if __name__ == "__main__":
    main()
