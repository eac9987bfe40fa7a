"""Measure the time and peak memory of `sealbook status`, `audit` and `sql` on 2,000 and 20,000 jobs."""

import argparse
import subprocess
import sys
import time

from benchmarks import workload
from benchmarks.harness import check_agreement, describe_cpu
from benchmarks.large_file import RSS_UNIT_BYTES

STEPS = 25
# A child inherits its parent's peak memory, so this small script starts the command.
MEASURE_SCRIPT = (
    "import resource, subprocess, sys\n"
    "child = subprocess.Popen([sys.executable, '-m', 'registry', *sys.argv[1:]], stdout=subprocess.PIPE)\n"
    "lines = sum(chunk.count(b'\\n') for chunk in iter(lambda: child.stdout.read(1 << 20), b''))\n"
    "code = child.wait()\n"
    "print(lines, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)\n"
    "sys.exit(code)"
)


def measure_command_time_and_memory(db: str, *command: str) -> int:
    """Run the Sealbook `command` on the registry `db`, and return the number of lines that it outputs.

    The command's time and peak memory are printed.
    """
    start_time = time.perf_counter()
    line_count, peak_rss = map(
        int, subprocess.check_output([sys.executable, "-c", MEASURE_SCRIPT, "--db", db, *command]).split()
    )
    seconds, megabytes = time.perf_counter() - start_time, peak_rss * RSS_UNIT_BYTES / 2**20
    print(f"  {command[0]:<8}{seconds:>8.2f} s{megabytes:>8.0f} MB", flush=True)
    return line_count


def main() -> None:
    """Measure `status`, `audit` and `sql` on temporary registries of `--jobs` jobs and of a tenth as many."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000, help="the larger size")
    parser.add_argument("--postgres", metavar="URL", help="a server on which to create scratch databases")
    options = parser.parse_args()
    print(f"{describe_cpu()}; {'Postgres' if options.postgres else 'SQLite'}")
    for job_count in (options.jobs // 10, options.jobs):
        row_count = job_count * STEPS * workload.METRIC_COUNT
        with workload.create_scratch_registry(options.postgres) as scratch:
            start_time = time.perf_counter()
            scratch.run_study("large", job_count, STEPS)
            elapsed = time.perf_counter() - start_time
            print(f"{job_count:,} jobs and {row_count:,} metric rows, run in {elapsed:.0f} s")
            measure_command_time_and_memory(scratch.db, "status")
            measure_command_time_and_memory(scratch.db, "audit")
            line_count = measure_command_time_and_memory(
                scratch.db, "sql", "SELECT job_id, name, step, value FROM metrics", "--format", "csv"
            )
            check_agreement("rows missing from the query", abs(line_count - 1 - row_count), 0)


if __name__ == "__main__":
    main()
