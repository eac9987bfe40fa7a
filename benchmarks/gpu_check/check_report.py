"""The results of the GPU checks, as a table and as a JSON file to attach to a bug report."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness import Ratio


class CheckStatus(StrEnum):
    """How a check ended. `STOPPED` means that the user interrupted it."""

    PASSED = "passed"
    FAILED = "failed"
    OUT_OF_TIME = "out of time"
    STOPPED = "stopped"


@dataclass(frozen=True)
class CheckRecord:
    """The status, duration and results of one check."""

    name: str
    status: CheckStatus
    seconds: float
    summary: str
    engines: dict[str, str] = field(default_factory=dict)  # engine name by task
    ratios: list[Ratio] = field(default_factory=list)
    output: str = ""  # the tail of the check's output


@dataclass
class GpuReport:
    """The GPU, the software versions and the results of all checks. The fields are the JSON report's keys."""

    card: str | None
    driver: str | None
    versions: dict[str, str | None]
    unusable: str | None = None  # why no check could run
    checks: list[CheckRecord] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """The process exit code: 2 if no GPU is usable, 1 if a check did not pass, and otherwise 0.

        A missed speed target is not a failure, because the targets are set for data-centre GPUs.
        """
        return (
            2 if self.unusable else int(any(check.status is not CheckStatus.PASSED for check in self.checks))
        )

    def write_json(self, path: Path) -> None:
        """Write the report to `path` as JSON.

        An extra top-level key, "engines", names the GPU implementation that was used for each task of any
        check.
        """
        engines = {task: name for check in self.checks for task, name in check.engines.items()}
        path.write_text(json.dumps({"engines": engines, **asdict(self)}, indent=2) + "\n")

    def print_table(self) -> None:
        """Print a table with one row for each check."""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items() if version)
        table = Table("check", "result", "seconds", "found", title=Text(f"{self.card}, driver {self.driver}"))
        table.caption = Text(versions)
        for check in self.checks:
            lines = [f"{r.ours}: {r.ratio:.2f}x {r.verdict}".rstrip() for r in check.ratios]
            lines += [f"{task}: {name}" for task, name in check.engines.items()]
            table.add_row(
                check.name,
                Text(check.status, "green" if check.status is CheckStatus.PASSED else "bold red"),
                f"{check.seconds:.0f}",
                Text("\n".join(filter(None, [*lines, check.summary]))),
            )
        Console().print(table)
