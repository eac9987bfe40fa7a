"""Simulate claims whose truth is known, and time a large one. Exits with 1 if a target is missed."""

import argparse

from benchmarks.claims import coverage, families, rehearsals, speed
from benchmarks.harness import describe_cpu

PARTS = {
    "coverage": coverage.report_coverage,
    "families": families.report_false_verdicts,
    "power": rehearsals.report_power,
    "speed": speed.report_speed,
}


def main(arguments: list[str] | None = None) -> None:
    """Run the simulations and benchmarks that `--only` selects in `arguments`, or by default all of them.

    Raises:
        SystemExit: A coverage, error rate, power or speed target was missed. The message lists the cases.
    """
    parser = argparse.ArgumentParser(prog="python -m benchmarks.claims", description=__doc__)
    parser.add_argument("--only", choices=list(PARTS), action="append", help="default: all")
    parts = parser.parse_args(arguments).only or PARTS
    print(
        f"{describe_cpu()}. Sizes are seeds x examples. The SDs are of seed shift, arm by example and noise."
    )
    if missed := [name for part in parts for name in PARTS[part]()]:
        raise SystemExit("\n".join(f"MISSED {name}" for name in missed))
    print("Every target was met.")


if __name__ == "__main__":
    main()
