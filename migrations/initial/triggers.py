"""The rules of revision 0001, beyond those that every scientific table and every output table has."""

from collections.abc import Iterator

from registry.migrations import triggers
from registry.migrations.initial import tables
from registry.migrations.triggers import APPEND_ONLY, FROZEN_VERSION, SEALED_JOB, SEALED_SPLIT, UNOPENED, Rule

_FROZEN_JOB: Rule = (
    "EXISTS (SELECT 1 FROM member m JOIN manifest f ON f.version_id = m.version_id "
    "WHERE m.job_id = new.job_id)",
    "no policy can be added after the freeze",
)
_NO_FREEZE: Rule = (
    "NOT EXISTS (SELECT 1 FROM manifest f WHERE f.version_id = new.version_id)",
    "no opening without a freeze",
)
_NO_OPENING: Rule = (
    "NOT EXISTS (SELECT 1 FROM opening o WHERE o.version_id = new.opened_version_id)",
    UNOPENED,
)
_RULES: dict[str, list[Rule]] = {
    "mask_outcome": [SEALED_SPLIT],
    "class_outcome": [SEALED_SPLIT],
    "policy_outcome": [SEALED_SPLIT],
    "policy": [_FROZEN_JOB],
    "certificate": [_FROZEN_JOB],
    "attempt": [SEALED_JOB],
    "opening": [_NO_FREEZE],
    "clearance": [_NO_OPENING],
    "member": [(f"new.rehearsed = 0 AND {FROZEN_VERSION[0]}", FROZEN_VERSION[1])],
    "primary_name": [FROZEN_VERSION],
    "split": [FROZEN_VERSION],
}


def statements(dialect: str) -> Iterator[str]:
    if dialect == "postgresql":
        refuse = f"RAISE EXCEPTION 'sealbook: {APPEND_ONLY}';"
        yield triggers.postgres_function("sealbook_append_only", refuse)
    yield from triggers.append_only(tables.event, dialect, rules=[], keys=[["id"]])
    yield from triggers.for_tables(tables.new, dialect, _RULES)
