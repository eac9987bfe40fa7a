"""Check rehearsals' power estimates by simulating openings at the reported minimum detectable effect."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from benchmarks.claims.populations import SIX_SETTINGS, Setting, sample_classifiers
from registry.stats.power import estimate_power
from registry.stats.significance import compute_p_value, decide_verdict

MIN_POWER, MAX_POWER = 0.7, 0.9
DRAWS = 1000
ALPHA = 0.05
LARGEST_EFFECT = 0.99  # with two seeds, the detectable effect can exceed any difference of accuracies
SETTINGS = list(dict.fromkeys(replace(setting, seeds=10) for setting in SIX_SETTINGS))
COLUMNS = ((10, "higher"), (5, "higher"), (3, "higher"), (2, "higher"), (10, "equivalent"))


def simulate_power(setting: Setting, expect: str, draw_count: int, rng: Generator) -> float:
    """Return the fraction of `draw_count` simulated openings in which a claim's verdict is "supported".

    Each draw simulates a rehearsal of two equally accurate classifiers on half of `setting.examples`, and
    estimates the minimum detectable effect from that rehearsal. It then simulates an opening, with new seeds,
    in which the classifiers' true accuracies differ by the minimum detectable effect.

    Args:
        expect: The outcome that the claim predicts, such as "higher". If it is "equivalent", the classifiers
            stay equally accurate, and the minimum detectable effect is used as the equivalence margin.
    """
    is_equivalence, supported_count = expect == "equivalent", 0
    for _ in range(draw_count):
        rehearsal_estimate = sample_classifiers(
            replace(setting, examples=setting.examples // 2), rng
        ).compute_estimate()
        detectable = estimate_power(
            rehearsal_estimate, setting.examples, ALPHA, in_blocks=False, is_equivalence=is_equivalence
        )
        effect, margin = (0, detectable.effect) if is_equivalence else (detectable.effect, 0)
        opened_estimate = sample_classifiers(setting, rng, min(effect, LARGEST_EFFECT)).compute_estimate()
        p = compute_p_value(opened_estimate, expect, margin)
        supported_count += decide_verdict(opened_estimate.value, expect, margin, p, ALPHA) == "supported"
    return supported_count / draw_count


def report_power() -> list[str]:
    """Simulate and print the power of claims at the minimum detectable effect that a rehearsal reports.

    Each scenario in `SETTINGS` is simulated. A scenario fails if, with 10 seeds, the power of a claim that
    one classifier is more accurate is outside `MIN_POWER` to `MAX_POWER`.

    Returns:
        A description of each scenario that failed.
    """
    print(
        f"Supported in {DRAWS:,} openings. The target is {MIN_POWER:.0%} to {MAX_POWER:.0%} for 10, higher."
    )
    print(f"  {'seeds, and expect':<36}" + "".join(f"{f'{seeds}, {e}':>15}" for seeds, e in COLUMNS))
    missed = []
    for row, setting in enumerate(SETTINGS):
        shares = [
            simulate_power(
                replace(setting, seeds=seeds), expect, DRAWS, np.random.default_rng([3, row, column])
            )
            for column, (seeds, expect) in enumerate(COLUMNS)
        ]
        name = f"{setting.examples:,} examples, SD {setting.sd_label}"
        print(f"  {name:<36}" + "".join(f"{share:>15.1%}" for share in shares))
        if not MIN_POWER <= shares[0] <= MAX_POWER:
            missed.append(f"power: {name}")
    return missed
