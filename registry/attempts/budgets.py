"""Creates spending budgets and enforces their limits.

An attempt's worst-case cost is reserved before it starts, and is never refunded. No attempt starts if the
reservations would exceed the budget's guard, a threshold at or below its spending cap.
"""

from sqlalchemy import Connection

from registry import limits
from registry.db.attempts.budgets import find_budget, list_budget_names, record_meter_reading
from registry.errors import InputError, RefusedError, suggest_name
from registry.model.money import LOCAL_BUDGET, Budget, format_micro_dollars


def get_budget(connection: Connection | None, name: str) -> Budget:
    """Return the budget called `name`. `connection` is None if the registry does not exist yet.

    Raises:
        InputError: There is no such budget.
    """
    if name == LOCAL_BUDGET.name:
        return LOCAL_BUDGET
    if connection and (budget := find_budget(connection, name)):
        return budget
    known_names = list_budget_names(connection) if connection else []
    raise InputError(
        f'There is no budget "{name}". {suggest_name(name, [*known_names, LOCAL_BUDGET.name])}\n'
        f"Make one with: sealbook budget set {name} --cap DOLLARS --hourly DOLLARS"
    )


def build_updated_budget(
    connection: Connection | None,
    name: str,
    cap: int | None,
    guard: int | None,
    hourly: int | None,
    allowance: float | None,
) -> Budget:
    """Return the budget `name` with the given settings applied, without storing it.

    A setting that is None keeps its current value. Amounts are in millionths of a dollar.

    Args:
        cap: The spending limit.
        guard: The amount, at most `cap`, beyond which no work starts. If it is None, and the budget is new or
            its guard equalled its cap, it becomes `cap`.
        hourly: The price of one hour.
        allowance: The seconds that are reserved for each attempt in addition to its timeout.

    Raises:
        InputError: `name` is reserved, a new budget lacks `cap` or `hourly`, or a setting is out of range.
    """
    if limits.validate_name("The budget's name", name) == LOCAL_BUDGET.name:
        raise InputError('"local" is the built-in budget, priced at zero. Choose another name.')
    if (old := find_budget(connection, name) if connection else None) is None:
        if cap is None or hourly is None:
            raise InputError(f'The new budget "{name}" needs --cap and --hourly.')
        old = Budget(name, cap, cap, hourly, 0.0)
    cap = (old.cap or 0) if cap is None else cap
    if guard is None:
        guard = cap if old.guard == old.cap else old.guard or 0
    if guard > cap:
        raise InputError(
            f"The guard ({format_micro_dollars(guard)}) must be at most "
            f"the cap ({format_micro_dollars(cap)})."
        )
    if allowance is not None and not 0 <= allowance <= limits.MAX_SECONDS:
        raise InputError(f"--allowance must be from 0 to {limits.MAX_SECONDS} seconds, not {allowance}.")
    hourly = old.hourly if hourly is None else hourly
    return Budget(name, cap, guard, hourly, old.allowance if allowance is None else allowance)


def record_metered_total(connection: Connection, name: str, total: int) -> None:
    """Record `total`, the spending so far that the compute provider reports, for the budget `name`.

    `total` is in millionths of a dollar.

    Raises:
        InputError: The budget does not exist, or is the built-in local one.
    """
    if get_budget(connection, name) is LOCAL_BUDGET:
        raise InputError('The "local" budget is priced at zero and has no meter.')
    record_meter_reading(connection, name, total)


def get_meter_stop_reason(budget: Budget) -> str | None:
    """Return a message that explains why work on `budget` must stop, or None if it may continue.

    Work must stop once the spending that the compute provider reports has reached the budget's spending
    threshold, `budget.guard`.
    """
    total = budget.metered
    if budget.guard is None or total is None or total < budget.guard:
        return None
    return (
        f'the meter of budget "{budget.name}" reads {format_micro_dollars(total)}; '
        f"its guard is {format_micro_dollars(budget.guard)}"
    )


def require_available_budget(budget: Budget, amount: int, purpose: str) -> None:
    """Raise `RefusedError` if `budget` cannot cover a further reservation of `amount` micro-dollars.

    That is so if the reservations would exceed the spending threshold `budget.guard`, or if the spending that
    the provider reports has already reached it.

    Args:
        budget: The budget, as read under the database write lock that the caller still holds.
        purpose: Names the jobs in the error message.
    """
    if budget.guard is None:
        return
    suggestion = (
        f"Raise the guard with `sealbook budget set {budget.name} --cap ... --guard ...`, and run again."
    )
    if stop_reason := get_meter_stop_reason(budget):
        raise RefusedError(f"{stop_reason}.\n{suggestion}")
    if budget.reserved + amount > budget.guard:
        raise RefusedError(
            f'{purpose} would reserve {format_micro_dollars(amount)} of budget "{budget.name}", which has '
            f"{format_micro_dollars(budget.reserved)} reserved of its "
            f"{format_micro_dollars(budget.guard)} guard.\n{suggestion}"
        )
