"""The result types of integrity checks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from registry.log import get_logger
from registry.store.volume import StoreError

logger = get_logger(__name__)


@dataclass(frozen=True)
class Problem:
    """One integrity violation, with the IDs of the ledger events, jobs and study versions it affects."""

    message: str
    events: frozenset[int] = frozenset()
    jobs: frozenset[int] = frozenset()
    versions: frozenset[int] = frozenset()


@dataclass
class Check:
    """The result of one audit check: how many items it examined, and the problems that it found."""

    name: str
    unit: str  # the plural noun for what `count` counts
    count: int = 0
    problems: list[Problem] = field(default_factory=list)
    skipped: str | None = None  # what could not be checked, and why; this does not fail the check

    @property
    def amount(self) -> str:
        """The number of checked items, formatted with its unit, such as "1 file" or "1,200 rows"."""
        unit = re.sub(r"s\b", "", self.unit, count=1) if self.count == 1 else self.unit
        return f"{self.count:,} {unit}"


def passes_check(predicate: Callable[[], bool]) -> bool:
    """Call `predicate` and return its result, or return False if it raises an exception.

    An exception counts as a failed check, because database rows that were tampered with can hold any value.

    Raises:
        StoreError: The file store is unavailable, which is no evidence of damage.
    """
    try:
        return predicate()
    except StoreError:
        # A store outage is no evidence of damage. A database outage is raised again by the next query.
        raise
    except Exception as error:
        logger.debug("A check failed by raising %s", type(error).__name__)
        return False
