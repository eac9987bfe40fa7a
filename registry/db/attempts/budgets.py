"""Queries and ledger events for spending: budgets, the money reserved for attempts, and billed totals."""

from dataclasses import dataclass

from sqlalchemy import BigInteger, ColumnElement, Connection, Double, Table, bindparam, cast, func, select

from registry.db import ledger, views
from registry.db.queries import fetch_all, fetch_first, select_fields
from registry.db.schema import attempt, budget, lease, meter, reservation
from registry.db.study_filters import build_all_versions_filter, build_version_filter
from registry.model.money import MICROS_PER_DOLLAR, Budget
from registry.model.states import EventKind, Status
from registry.model.version import VersionName


@dataclass(frozen=True)
class Spend:
    """A row of the SQL view `spend`: a budget's limits and totals, in dollars.

    Attributes:
        cap: The overall spending limit, which `guard` may not exceed.
        guard: The threshold at which work stops. Reservations may not exceed it, and work also stops when
            `metered` reaches it.
        reserved: The total that has been reserved for attempts.
        metered: The latest total billed by the compute provider, or None if none was recorded.
    """

    budget: str
    cap: float | None
    guard: float | None
    reserved: float
    metered: float | None


@dataclass(frozen=True)
class Receipt(Spend):
    """A budget's spending limits and totals, with its pricing and usage counts. Money is in dollars.

    Attributes:
        meter_change: The compute provider's latest billed total minus the first one that was recorded.
        hourly: The price of one hour of running time.
        allowance: The seconds of start-up and shut-down that the provider bills in addition to an attempt.
        reservations: The number of times that money was reserved from the budget.
        live_attempts: The number of running attempts that are charged to the budget.
    """

    meter_change: float | None
    hourly: float
    allowance: float | None
    reservations: int
    live_attempts: int


@dataclass(frozen=True)
class StudyCost:
    """One study's use of one budget: its number of attempts, their duration and the dollars reserved.

    Attributes:
        metered: The dollars that the compute provider has billed to the whole budget, for all studies.
        cap: The spending limit of the whole budget, in dollars.
    """

    budget: str
    attempts: int
    seconds: float | None
    reserved: float
    metered: float | None
    cap: float | None


def _build_cumulative_amount_query(
    table: Table, budget_name: ColumnElement[str], *, newest: bool = True
) -> ColumnElement[int]:
    """Build a subquery for a budget's cumulative amount, which is the column `total` of `table`.

    Args:
        table: The table `reservation` for the amount reserved, or `meter` for the amount billed.
        newest: Read the budget's newest row if true, and its oldest row otherwise.
    """
    order = table.c.event.desc() if newest else table.c.event
    return (
        select(table.c.total).where(table.c.budget == budget_name).order_by(order).limit(1).scalar_subquery()
    )


_BUDGET_QUERY = (
    select_fields(
        Budget,
        budget,
        reserved=func.coalesce(_build_cumulative_amount_query(reservation, budget.c.name), 0),
        metered=_build_cumulative_amount_query(meter, budget.c.name),
    )
    .where(budget.c.name == bindparam("name"))
    .order_by(budget.c.event.desc())
    .limit(1)
)


def find_budget(connection: Connection, name: str) -> Budget | None:
    """Return the budget `name` with its current limits, price and totals, or None if it does not exist."""
    return fetch_first(Budget, connection, _BUDGET_QUERY, name=name)


def list_budget_names(connection: Connection) -> list[str]:
    """Return the names of all budgets, sorted."""
    return sorted(connection.scalars(select(budget.c.name).distinct()))


def record_budget_settings(connection: Connection, terms: Budget) -> None:
    """Append a BUDGET event to the ledger with the spending limits and pricing in `terms`."""
    row = {name: getattr(terms, name) for name in ("name", "cap", "guard", "hourly", "allowance")}
    ledger.append_event(connection, EventKind.BUDGET, terms.name, {budget: [row]})


def record_meter_reading(connection: Connection, name: str, total: int) -> None:
    """Append a METER event to the ledger with the amount billed so far to the budget `name`.

    Args:
        total: The cumulative amount that the compute provider reports, in millionths of a dollar.
    """
    ledger.append_event(connection, EventKind.METER, name, {meter: [{"budget": name, "total": total}]})


def list_budget_spend(connection: Connection, study: str | None, *, all_versions: bool) -> list[Spend]:
    """Return the limits and totals of each budget to which `study` has charged an attempt.

    Args:
        study: A study version, such as "wine" (the current one) or "wine@1". None selects all budgets.
        all_versions: Whether to include the attempts of the study's other versions.
    """
    query = select_fields(Spend, views.spend).order_by(views.spend.c.budget)
    if study:
        named_version = views.named_version
        used_budgets = (
            select(reservation.c.budget)
            .join(attempt, attempt.c.event == reservation.c.event)
            .join(named_version, named_version.c.version_id == attempt.c.version_id)
            .where(
                (build_all_versions_filter if all_versions else build_version_filter)(named_version, study)
            )
        )
        query = query.where(views.spend.c.budget.in_(used_budgets))
    return fetch_all(Spend, connection, query)


def list_budget_summaries(connection: Connection, name: str | None) -> list[Receipt]:
    """Return the limits, prices and totals of the budget `name`, or of every budget if it is None."""
    budget_name, attempts = views.spend.c.budget, views.attempts.c
    first_total = _build_cumulative_amount_query(meter, budget_name, newest=False)
    meter_change = _build_cumulative_amount_query(meter, budget_name) - first_total
    running_conditions = (
        attempts.attempt_id.in_(select(lease.c.attempt_id)),
        attempts.status == Status.RUNNING.value,
    )
    query = select_fields(
        Receipt,
        views.spend,
        meter_change=cast(meter_change, Double) / float(MICROS_PER_DOLLAR),
        reservations=select(func.count()).where(reservation.c.budget == budget_name).scalar_subquery(),
        live_attempts=select(func.count())
        .where(attempts.budget == budget_name, *running_conditions)
        .scalar_subquery(),
    )
    return fetch_all(
        Receipt, connection, (query.where(budget_name == name) if name else query).order_by(budget_name)
    )


def list_study_costs(connection: Connection, study: VersionName) -> list[StudyCost]:
    """Return the attempt count, seconds and reserved dollars of a study, separately for each budget.

    The totals cover the version `study` and all earlier versions of the same study.
    """
    attempts, spend = views.attempts.c, views.spend.c
    # Attempts that start together share one reservation and one duration, so each group is counted once.
    groups = (
        select(
            attempts.budget,
            func.count().label("attempts"),
            func.max(attempts.seconds).label("seconds"),
            func.max(attempts.reserved).label("reserved"),
        )
        .where(build_all_versions_filter(views.attempts, study.plain), attempts.version <= study.version)
        .group_by(attempts.budget, attempts.reservation_id)
        .subquery()
    )
    query = select_fields(
        StudyCost,
        groups,
        attempts=cast(func.sum(groups.c.attempts), BigInteger),
        seconds=func.sum(groups.c.seconds),
        reserved=func.sum(groups.c.reserved),
        metered=func.max(spend.metered),
        cap=func.max(spend.cap),
    ).join(views.spend, spend.budget == groups.c.budget)
    return fetch_all(StudyCost, connection, query.group_by(groups.c.budget).order_by(groups.c.budget))
