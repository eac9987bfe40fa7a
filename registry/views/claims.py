"""Descriptions of a version's claims, shared by the terminal, the report and the tables for a paper."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.seal.claims import ClaimRow, get_claim_caveats, list_claim_rows
from registry.display import (
    choose_decimal_precision,
    format_count,
    format_decimal,
    format_estimate,
    format_interval,
    format_number,
)
from registry.model.caveats import Caveat
from registry.model.protocol import Claim
from registry.model.version import VersionName
from registry.stats.power import POWER
from registry.studies import versions

MIN_SEEDS_FOR_RELIABLE_POWER = 5

_STATISTIC_LABELS = {"mean": "mean", "rmse": "RMSE of", "auc": "AUC of", "macro_f1": "macro F1 of"}
_MIN_DISPLAYED_P = 0.001
# Doubling the seeds or examples counts as helpful if it reduces the detectable effect to this fraction.
_HELPFUL_EFFECT_RATIO = 0.9


@dataclass(frozen=True)
class ClaimView:
    """A claim together with its computed result, and properties that format both for display.

    Attributes:
        declaration: The claim as the study's protocol declares it.
        row: The claim's row in the SQL view `claims`, with its estimate and verdict.
        split: The name of the held-out split on which the claim is tested.
        alpha: The significance level.
        caveats: The warnings about the claim's result, some of which lower its standing.
    """

    declaration: Claim
    row: ClaimRow
    split: str
    alpha: float
    caveats: list[Caveat]

    @property
    def heading(self) -> str:
        """The claim's name, followed by its plain-language statement (the protocol key `says`), if any."""
        return (
            f"{self.declaration.name}: {self.declaration.says}"
            if self.declaration.says
            else self.declaration.name
        )

    @property
    def measure(self) -> str:
        """The names of the claim's statistic and per-example score, such as `mean "correct"`."""
        return f'{_STATISTIC_LABELS[self.declaration.statistic]} "{self.declaration.score}"'

    @property
    def quantity(self) -> str:
        """A phrase that names the claim's statistic, and the methods and checkpoint it applies to.

        For example, `mean "correct" (a minus b, endpoint "final")` is the difference between the methods a
        and b in the mean of the score "correct", at the checkpoint named "final".
        """
        arms = " minus ".join(filter(None, self.declaration.arms))
        qualifiers = ", ".join(
            filter(None, (arms, self.declaration.endpoint and f'endpoint "{self.declaration.endpoint}"'))
        )
        return f"{self.measure} ({qualifiers})" if qualifiers else self.measure

    @property
    def expectation(self) -> str:
        """The range in which the claim expects the true value to lie, such as "above 0" or "within ±0.01"."""
        margin = f"{self.declaration.margin:.12g}"
        phrases = {"higher": f"above {margin}", "lower": f"below {margin}", "equivalent": f"within ±{margin}"}
        return phrases[self.declaration.expect]

    @property
    def margins(self) -> list[float]:
        """The bounds that the estimate is tested against: two for an equivalence claim, otherwise one."""
        margin = self.declaration.margin
        return [-margin, margin] if self.declaration.expect == "equivalent" else [margin]

    @property
    def confidence_level(self) -> str:
        """The confidence level of the claim's interval as a percentage, such as "95%"."""
        return f"{100 * (1 - self.alpha):.12g}%"

    @property
    def sample_description(self) -> str:
        """The sample size of the claim's estimate as text, such as "3 seeds and 500 examples in 40 groups".

        A group is a set of examples that are not independent, such as those of one patient. Groups are
        mentioned only if the data has them.
        """
        row = self.row
        groups = f" in {row.n_groups:,} groups" if row.n_groups else ""
        return f"{format_count(row.seeds or 0, 'seed')} and {row.examples:,} examples{groups}"

    @property
    def sentence(self) -> str:
        """A sentence that states the claim, with its estimate, confidence interval, sample size and p-value.

        If there is no estimate, the sentence says why. It never includes the verdict or the standing.
        """
        row, statement = self.row, f"The {self.quantity} was claimed to be {self.expectation}"
        if row.verdict is None:
            return f'{statement}, and awaits the opening of "{self.split}".'
        if row.estimate is None or row.p_adjusted is None:
            return f"{statement}, but {row.note}{'.' * (not str(row.note).endswith(('?', '.')))}"
        interval = f"{self.confidence_level} interval {format_interval(row.low, row.high, row.estimate)}"
        p_value = _format_p_value_with_operator(row.p_adjusted)
        evidence = f"{interval} over {self.sample_description}, adjusted p {p_value}"
        note = f"; {row.note}" if row.note else ""
        estimate = format_estimate(row.estimate, row.low, row.high)
        return f"{statement}, and is {estimate} ({evidence}){note}."

    @property
    def power_forecast(self) -> str | None:
        """A power analysis for the claim as text, or None if there is none.

        The text gives the smallest effect that a test on the held-out split could detect, and says whether
        more seeds or more data would make a smaller effect detectable. The analysis is computed from a
        rehearsal.
        """
        row = self.row
        if row.detectable is None or row.with_more_examples is None:
            return None
        size, margin = format_number(row.detectable, 3), self.declaration.margin
        above, below = (
            _format_distinct_from_margin(margin, margin + sign * row.detectable) for sign in (1, -1)
        )
        detectable_effect = {
            "higher": f"an effect of {size}: a true value of {above} or more",
            "lower": f"an effect of {size}: a true value of {below} or less",
            "equivalent": f"equivalence within a margin of {size} or more, if the true value is 0",
        }[self.declaration.expect]
        is_rough = (row.seeds or 0) < MIN_SEEDS_FOR_RELIABLE_POWER
        warning = f" This is rough with under {MIN_SEEDS_FOR_RELIABLE_POWER} seeds." * is_rough
        sample_unit = "groups" if row.n_groups else "examples"
        advice = _advise_on_sample_size(
            row.detectable, row.with_more_seeds, row.with_more_examples, sample_unit
        )
        return f'With {POWER:.0%} power, "{self.split}" would find {detectable_effect}.{warning} {advice}'


def list_claim_views(connection: Connection, study: VersionName) -> list[ClaimView]:
    """Return the claims of the version `study` with their results and caveats, in the protocol's order."""
    if not (rows := list_claim_rows(connection, study.study)):
        return []
    protocol = versions.load_version_protocol(connection, study.version_id)
    by_name = {row.name: row for row in rows}
    caveats = get_claim_caveats(connection, [row.result_id for row in rows if row.result_id])
    return [
        ClaimView(
            claim, row, protocol.get_claim_split(claim), protocol.alpha, caveats.get(row.result_id or 0, [])
        )
        for claim in protocol.claim
        if (row := by_name.get(claim.name))
    ]


def group_claims_by_axis(claims: Iterable[ClaimView]) -> dict[str, list[ClaimView]]:
    """Group `claims` by the quantity that they measure, so that each group can share one forest plot.

    The keys are the plots' axis labels. Claims without an estimate are omitted.
    """
    groups = defaultdict(list)
    for claim in claims:
        if claim.row.estimate is not None:
            groups["difference in " * bool(claim.declaration.versus) + claim.measure].append(claim)
    return groups


def format_p_value(p: float) -> str:
    """Format the p-value `p` with three decimals, or as "< 0.001" if it is smaller."""
    return f"< {_MIN_DISPLAYED_P}" if p < _MIN_DISPLAYED_P else f"{p:.3f}"


def _format_distinct_from_margin(margin: float, value: float) -> str:
    """Format `value` with enough decimals to distinguish it from `margin`."""
    return format_decimal(value, choose_decimal_precision(None, min(margin, value), max(margin, value), 3), 3)


def _format_p_value_with_operator(p: float) -> str:
    return "= " * (p >= _MIN_DISPLAYED_P) + format_p_value(p)


def _advise_on_sample_size(
    detectable: float, with_seeds: float | None, with_examples: float, sample_unit: str
) -> str:
    """Return sentences that say whether more seeds or more data would let a test detect a smaller effect.

    Args:
        detectable: The smallest detectable effect with the current sample size.
        with_seeds: The smallest detectable effect with twice as many seeds, or None if there is only one
            seed.
        with_examples: The smallest detectable effect with twice as much data.
        sample_unit: The unit in which the data is counted: "examples", or "groups" for clusters of examples
            that are not independent.
    """
    before, after = format_number(detectable, 3), format_number(with_examples, 3)
    doubled = f"Twice the {sample_unit} would take it from {before} to {after}"
    if with_seeds is None:
        return f"{doubled}. One seed cannot show whether more seeds would help."
    effects = {"seeds": with_seeds, sample_unit: with_examples}
    helpful = [
        factor
        for factor in sorted(effects, key=effects.__getitem__)
        if effects[factor] <= _HELPFUL_EFFECT_RATIO * detectable
    ]
    best = " or more ".join(helpful or effects)
    return f"More {best} would help. {doubled}, and twice the seeds to {format_number(with_seeds, 3)}."
