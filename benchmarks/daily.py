"""Time `sealbook runs` and the web app on 2,000 jobs and a million metric rows.

This benchmark needs Chromium and the `dev` extra.
"""

import argparse
import csv
import io
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page

from benchmarks import browser, workload
from benchmarks.harness import check_agreement, describe_cpu
from benchmarks.workload import ScratchRegistry

STEPS, LONG_RUNS, LONG_STEPS, ROUNDS = 25, 100, 10_000, 3
SLOWDOWN_ROUNDS = 5  # more than ROUNDS, since the slowdown is a small difference of two noisy times
_STAGES = f"""
import math, random, time

def long(job):
    noise = random.Random(job.params["seed"])
    for step in range({LONG_STEPS}):
        job.log({{"loss": 1 / math.sqrt(step + 1) + job.params["seed"] / 500 + noise.random() / 50}}, step)

def clock(job):
    for step in range(15):
        time.sleep(1.37)
        job.log({{"time": time.time() - job.params["began"]}}, step)
    time.sleep(4)

def busy(job):
    for step in range(100):
        loss = sum(math.sin(i) for i in range(300_000)) + 1 / (step + 1)
        job.log({{f"m{{i}}": loss + i * job.params["seed"] for i in range({workload.METRIC_COUNT})}}, step)
"""
# Records the time after the first frame that shows the table, and the first that shows the curves.
_PAINT_TIMER_SCRIPT = """
window.painted = {};
for (const [name, selector] of [["table", ".runs tbody tr"], ["curves", '#workspace[aria-busy="false"]']]) {
  painted[name] = new Promise((resolve) => {
    const stop = () => resolve(performance.now() / 1000);
    const poll = () => (document.querySelector(selector) ? setTimeout(stop) : requestAnimationFrame(poll));
    requestAnimationFrame(poll);
  });
}
"""
_PLOT_DATA_EXPRESSION = (
    "Bokeh.index.roots.flatMap((view) => view.model.renderers?.[0].data_source.data ?? [])"
)


@dataclass(frozen=True)
class WebServer:
    """A running `sealbook ui` process, with its URL and access token."""

    url: str
    token: str
    process: psutil.Process

    @property
    def cpu_seconds(self) -> float:
        """The user and system CPU seconds that the server has used."""
        return sum(self.process.cpu_times()[:2])

    @property
    def peak_megabytes(self) -> float:
        """The server's peak resident memory in megabytes, read from `/proc`."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def build_command(scratch: ScratchRegistry, *arguments: str) -> list[str]:
    """Return the command line that runs Sealbook with `arguments` on the database of `scratch`."""
    return [sys.executable, "-m", "registry", "--db", scratch.db, *arguments]


def write_protocol(scratch: ScratchRegistry, name: str, function_name: str, stage_toml: str) -> str:
    """Write the TOML file of a one-stage study `name` in the directory of `scratch`, and return its path.

    Args:
        function_name: The function of `_STAGES` that the stage runs.
        stage_toml: Further lines for the stage's TOML table.
    """
    (scratch.directory / "stages.py").write_text(_STAGES)
    path = scratch.directory / f"{name}.toml"
    path.write_text(
        f'name = "{name}"\n[[stage]]\nname = "work"\nrun = "stages.py:{function_name}"\n{stage_toml}\n'
    )
    return str(path)


@contextmanager
def serve_web_app(scratch: ScratchRegistry) -> Iterator[WebServer]:
    """Start `sealbook ui` on a free port, yield the server, and interrupt it on exit."""
    with subprocess.Popen(
        build_command(scratch, "ui", "--port", "0"), stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(line.strip() for line in server.stdout or () if line.startswith("http://"))
            url, _, token = address.partition("?token=")
            yield WebServer(url, token, psutil.Process(server.pid))
        finally:
            server.send_signal(signal.SIGINT)


@contextmanager
def start_study(scratch: ScratchRegistry, protocol_path: str) -> Iterator[subprocess.Popen[bytes]]:
    """Start `sealbook run` on `protocol_path` and yield the process, which must exit with code 0."""
    with subprocess.Popen(
        build_command(scratch, "run", protocol_path), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        yield process
    check_agreement("the study's exit code", process.returncode, 0)


@contextmanager
def open_runs_page(chromium: Browser, server: WebServer, study: str) -> Iterator[Page]:
    """Wait until the runs page of `study` exists, and yield it in a browser context with an empty cache."""
    with chromium.new_context(viewport={"width": 1440, "height": 900}) as context:
        page, address = context.new_page(), f"{server.url}studies/{study}/runs"
        # The first request sets the context's cookie, so the timed navigation has no redirect.
        while not context.request.get(address, params={"token": server.token}).ok:
            time.sleep(0.3)
        page.add_init_script(_PAINT_TIMER_SCRIPT)
        page.goto(address, wait_until="commit")
        yield page


def _format_verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def print_timing(label: str, seconds: list[float], target: float) -> None:
    """Print the median and range of `seconds`, and whether every value is below `target` seconds."""
    verdict = _format_verdict(max(seconds) < target)
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(
        f"{label}: {statistics.median(seconds):.2f} s ({spread}); target {target:g} s {verdict}", flush=True
    )


def time_runs_command(scratch: ScratchRegistry, job_count: int) -> None:
    """Time `sealbook runs --sort`, and check that its first row has the lowest metric value."""
    seconds = []
    for _ in range(ROUNDS):
        start_time = time.perf_counter()
        subprocess.run(
            build_command(scratch, "runs", "large", "--sort", "m0"), check=True, capture_output=True
        )
        seconds.append(time.perf_counter() - start_time)
    print_timing("runs --sort", seconds, 2)
    csv_text = subprocess.check_output(
        build_command(scratch, "runs", "large", "--sort", "m0", "--format", "csv"), text=True
    )
    expected_minimum = min(workload.compute_metric_value(seed, 0, STEPS - 1) for seed in range(job_count))
    check_agreement(
        "error of the best value",
        abs(float(next(csv.DictReader(io.StringIO(csv_text)))["m0"]) - expected_minimum),
        0,
    )


def time_runs_page(chromium: Browser, server: WebServer, study: str, chart_count: int, label: str) -> None:
    """Print how long the web app's runs page for `study` takes to paint its table, and to paint its curves.

    Args:
        chart_count: The number of charts expected on the page, each with 100 curves.
        label: The prefix of the printed lines.
    """
    table_seconds, curve_seconds = [], []
    for _ in range(ROUNDS):
        with open_runs_page(chromium, server, study) as page:
            table_seconds.append(page.evaluate("painted.table"))
            curve_seconds.append(page.evaluate("painted.curves"))
            curve_count = page.evaluate(
                f"{_PLOT_DATA_EXPRESSION}.reduce((sum, lines) => sum + lines.x.length, 0)"
            )
    check_agreement("curves missing", abs(curve_count - 100 * chart_count), 0)
    print_timing(f"{label}, the table", table_seconds, 2)
    print_timing(f"{label}, {chart_count} x 100 curves", curve_seconds, 3)


def time_live_updates(scratch: ScratchRegistry, chromium: Browser, server: WebServer) -> None:
    """Print how long a metric value takes to appear in the web app's chart after a job logs it.

    The job logs timestamps as its metric values. The delay is the time at which a value is first seen in the
    chart, minus that value.
    """
    start_time, delays = time.time(), dict[float, float]()
    path = write_protocol(scratch, "clock", "clock", f"params.began = {start_time}")
    with start_study(scratch, path) as process, open_runs_page(chromium, server, "clock") as page:
        page.wait_for_selector('#workspace[aria-busy="false"]')
        while process.poll() is None:
            for logged_time in page.evaluate(
                f"{_PLOT_DATA_EXPRESSION}.flatMap((lines) => [...(lines.y[0] ?? [])])"
            ):
                delays.setdefault(logged_time, time.time() - start_time - logged_time)
            page.wait_for_timeout(50)
    check_agreement("points missing", 15 - len(delays), 0)
    print_timing("a new point", list(delays.values())[1:], 3)  # the first point alone draws no curve


def measure_browser_slowdown(scratch: ScratchRegistry, chromium: Browser, server: WebServer) -> None:
    """Print how much longer a study takes to run while a browser shows its runs page in the web app.

    The study uses every core, so any CPU time that the server and the browser use slows it down.
    """

    def time_study(name: str, *, with_browser: bool) -> float:
        path = write_protocol(scratch, name, "busy", f'grid.seed = {list(range(24))}\nparams.name = "{name}"')
        start_time = time.perf_counter()
        with start_study(scratch, path) as process:
            if with_browser:
                with open_runs_page(chromium, server, name) as page:
                    while process.poll() is None:
                        page.wait_for_timeout(100)
                    return time.perf_counter() - start_time
        return time.perf_counter() - start_time

    slowdowns, cpu_shares = [], []
    for round_ in range(SLOWDOWN_ROUNDS):
        baseline_seconds, cpu_before = time_study(f"alone{round_}", with_browser=False), server.cpu_seconds
        watched_seconds = time_study(f"watched{round_}", with_browser=True)
        slowdowns.append(watched_seconds / baseline_seconds - 1)
        cpu_shares.append((server.cpu_seconds - cpu_before) / watched_seconds / (psutil.cpu_count() or 1))
    slowdown = statistics.median(slowdowns)
    spread = f"{min(slowdowns):+.1%} to {max(slowdowns):+.1%}"
    verdict = f"target 10% {_format_verdict(slowdown < 0.1)}"
    print(f"a watched study, with the browser on the same cores: {slowdown:+.1%} ({spread}); {verdict}")
    print(f"  the server's own share of the machine: {statistics.median(cpu_shares):.1%}")


def main() -> None:
    """Fill a temporary registry, time `sealbook runs` and the web app, and print the server's peak memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--postgres", metavar="URL", help="a server on which to create a scratch database")
    options = parser.parse_args()
    print(f"{describe_cpu()}; {'Postgres' if options.postgres else 'SQLite'}")
    with workload.create_scratch_registry(options.postgres) as scratch:
        scratch.run_study("large", options.jobs, STEPS)
        scratch.run_command(
            "run", write_protocol(scratch, "long", "long", f"grid.seed = {list(range(LONG_RUNS))}")
        )
        time_runs_command(scratch, options.jobs)
        with serve_web_app(scratch) as server, browser.launch_chromium() as chromium:
            time_runs_page(chromium, server, "large", 6, f"{options.jobs:,} jobs")
            time_runs_page(chromium, server, "long", 1, f"{LONG_RUNS} jobs of {LONG_STEPS:,} steps")
            time_live_updates(scratch, chromium, server)
            measure_browser_slowdown(scratch, chromium, server)
            with open_runs_page(chromium, server, "large") as page:
                for path in (
                    "",
                    "studies/large",
                    "jobs/1",
                    "budget",
                    "sql?q=SELECT+*+FROM+metrics",
                    "audit",
                ):
                    page.goto(server.url + path)
                page.wait_for_selector("#head", timeout=300_000)
            peak = server.peak_megabytes
        print(f"the server's peak, with an audit: {peak:.0f} MB; target 300 MB {_format_verdict(peak < 300)}")


if __name__ == "__main__":
    main()
