"""Helpers for all benchmarks: time implementations in turn, check that they agree, and print the speedup."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from registry.execution.devices import discovery


@dataclass(frozen=True)
class Timing:
    """The seconds that one implementation took in each round.

    `cpu` is the CPU time of this process only, which other programs affect less than `wall`.
    """

    name: str
    wall: tuple[float, ...]
    cpu: tuple[float, ...]

    @property
    def median(self) -> float:
        """The median wall time in seconds."""
        return statistics.median(self.wall)


@dataclass(frozen=True)
class Ratio:
    """A speedup over a baseline: the median, over the rounds, of the ratio of their wall times.

    `ours` and `baseline` name the two implementations. The fields are keys in the JSON report of `gpu_check`.
    """

    ours: str
    baseline: str
    ratio: float
    target: float | None

    @property
    def verdict(self) -> str:
        """The text that says whether `target` was met, or "" if there is no target."""
        if self.target is None:
            return ""
        return f"target {self.target:g}x {'met' if self.ratio >= self.target else 'MISSED'}"


def time_interleaved(
    implementations: Mapping[str, Callable[[], object]],
    rounds: int,
    synchronize: Callable[[], object] = lambda: None,
) -> list[Timing]:
    """Time each of `implementations` once in each of `rounds` rounds, and return their timings.

    The order of the calls rotates between rounds, so that a change in machine load affects all
    implementations. The caller must warm them up first.

    Args:
        synchronize: A function that blocks until the GPU is idle. It is called before and after each timed
            call.
    """
    names = list(implementations)
    wall: dict[str, list[float]] = {name: [] for name in names}
    cpu: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(rounds):
        offset = round_ % len(names)
        for name in names[offset:] + names[:offset]:
            synchronize()
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            implementations[name]()
            synchronize()
            wall[name].append(time.perf_counter() - wall_start)
            cpu[name].append(time.process_time() - cpu_start)
    return [Timing(name, tuple(wall[name]), tuple(cpu[name])) for name in names]


def check_agreement(description: str, difference: float, tolerance: float) -> None:
    """Print `difference`, the discrepancy between two results, and check it against `tolerance`.

    Raises:
        SystemExit: `difference` exceeds `tolerance` or is NaN, so the timings would be meaningless.
    """
    if not difference <= tolerance:
        raise SystemExit(
            f"The results disagree: {description} is {difference:.2g}, over the limit of {tolerance:g}."
        )
    print(f"  {description}: {difference:.2g} (limit {tolerance:g})")


def report_speedup(
    candidate: Timing, baseline: Timing, target: float | None, *, item_count: int = 1, item_name: str = "pass"
) -> Ratio:
    """Print both median times, and print and return the speedup of `candidate` over `baseline`.

    Args:
        target: The speedup to report as met or missed, if any.
        item_count: The number of items that one timed call processes. Times are printed per item.
        item_name: The word for an item in the output.
    """
    for timing in (candidate, baseline):
        print(f"  {timing.name:<44}{1000 * timing.median / item_count:>12.3f} ms a {item_name}")
    ratios = [
        baseline_seconds / candidate_seconds
        for candidate_seconds, baseline_seconds in zip(candidate.wall, baseline.wall, strict=True)
    ]
    speedup = Ratio(candidate.name, baseline.name, statistics.median(ratios), target)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds"
    print(f"  ratio {speedup.ratio:.2f}x ({spread}); {speedup.verdict}".removesuffix("; "))
    if sum(candidate.cpu):
        print(f"  ratio by this process's CPU time {sum(baseline.cpu) / sum(candidate.cpu):.2f}x")
    return speedup


def describe_cpu() -> str:
    """Return the CPU's model name and core count as one line of text."""
    return f"{discovery.get_cpu_model()}, {os.cpu_count()} cores"
