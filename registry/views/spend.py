"""Loading of what each budget has spent, and of the attempts that are running on it."""

from dataclasses import dataclass

from registry.attempts import budgets
from registry.db.attempts.budgets import Receipt, list_budget_summaries
from registry.db.reporting.activity import StudyAttempt, list_leased_attempts
from registry.handle import Registry
from registry.model.states import Status


@dataclass(frozen=True)
class BudgetStatement:
    """The spending report for one or more budgets.

    Attributes:
        receipts: The limits of each budget, and the amounts spent from it.
        running_attempts: The running attempts that are charged to these budgets.
    """

    receipts: list[Receipt]
    running_attempts: list[StudyAttempt]


def load_budget_usage_report(registry: Registry, name: str | None) -> BudgetStatement:
    """Return the limits, spending and running attempts of the budget `name`, or of all budgets if it is None.

    A named budget must exist.
    """
    with registry.db.read() as connection:
        if name:
            budgets.get_budget(connection, name)
        running = [
            attempt for attempt in list_leased_attempts(connection) if attempt.status is Status.RUNNING
        ]
        return BudgetStatement(
            list_budget_summaries(connection, name), [a for a in running if not name or a.budget == name]
        )
