"""Budgets and amounts of money, as integer micro-dollars."""

import math
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fractions import Fraction

from registry import limits
from registry.errors import InputError

MICROS_PER_DOLLAR = 1_000_000


@dataclass(frozen=True)
class Budget:
    """Spending limits and an hourly price for attempts. Amounts of money are in millionths of a dollar.

    Attributes:
        cap: The overall spending limit, which `guard` may not exceed.
        guard: The threshold at which work stops. Reservations may not exceed it, and work also stops when
            `metered` reaches it.
        reserved: The total that has been set aside for attempts.
        metered: The latest total billed by the compute provider, if one was recorded.
    """

    name: str
    cap: int | None
    guard: int | None
    hourly: int
    allowance: float  # seconds of start-up and shut-down that the provider also bills
    reserved: int = 0  # `reserved` and `metered` are as of the time when the budget was read
    metered: int | None = None

    def compute_reservation(self, timeout: float | None) -> int:
        """Return the amount to set aside for one attempt, in millionths of a dollar, rounded up.

        The amount is the hourly price for `timeout` seconds plus the budget's `allowance`, which is the
        provider's start-up and shut-down time.
        """
        seconds = Fraction(str(timeout or 0)) + Fraction(str(self.allowance))
        return math.ceil(seconds * self.hourly / 3600)


LOCAL_BUDGET = Budget("local", None, None, 0, 0.0)


def parse_dollars(subject: str, amount: str) -> int:
    """Parse `amount`, such as "24.50" or "$24.50", and return it in millionths of a dollar, rounded up.

    Args:
        subject: The name of the value, for the error message.

    Raises:
        InputError: `amount` is not a number from 0 to `MAX_DOLLARS`.
    """
    try:
        value = Decimal(amount.strip().removeprefix("$"))
    except InvalidOperation:
        value = Decimal("NaN")
    if not value.is_finite() or not 0 <= value <= limits.MAX_DOLLARS:
        raise InputError(
            f"{subject} must be dollars from 0 to {limits.MAX_DOLLARS}, "
            f'written like 24.50, not "{amount:.40}".'
        )
    return math.ceil(value * MICROS_PER_DOLLAR)


def format_micro_dollars(amount: int) -> str:
    """Format `amount`, in micro-dollars, as dollars with two to six decimals, such as "$1,024.50"."""
    integer_part, _, fraction = f"{Decimal(amount) / MICROS_PER_DOLLAR:,.6f}".partition(".")
    return f"${integer_part}.{fraction.rstrip('0').ljust(2, '0')}"


def format_dollars(amount: float | None) -> str | None:
    """Format `amount`, in dollars, as text such as "-$24.50". Return None if `amount` is None."""
    return (
        None
        if amount is None
        else "-" * (amount < 0) + format_micro_dollars(round(abs(amount) * MICROS_PER_DOLLAR))
    )
