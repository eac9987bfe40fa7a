"""Finding the files that garbage collection must keep because running or resumable jobs need them.

These are pinned files, files that are being written, and the snapshots from which jobs can resume.

The order of reads matters. The pins of each holder (the process or attempt that owns them) are listed, and
its liveness is checked, before the database is read. That read then includes whatever a dead holder committed
before it exited.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from sqlalchemy import Connection

from registry.attempts import lifecycle, resumption
from registry.attempts.liveness import Liveness, get_liveness
from registry.db.attempts.events import get_next_attempt_id
from registry.db.attempts.leases import list_leases
from registry.db.storage.gc import get_leased_work_order_ids, list_resumable_attempts
from registry.errors import CheckError
from registry.handle import Registry
from registry.store import holders, marker_files, pins, resume_snapshots

GRACE_SECONDS = 24 * 3600  # for a holder whose liveness cannot be checked from this host


@dataclass(frozen=True)
class LiveSet:
    """The files in the store that running or resumable jobs need, which garbage collection must keep."""

    pinned_keys: set[str]
    dead_pins: dict[str, list[str]]  # by holder
    snapshot_digests: set[str]  # the files that resume snapshots refer to
    snapshot_names: set[str]
    active_orders: set[int]  # the first attempt ID of each work order that can still commit
    next_attempt_id: int

    @property
    def is_idle(self) -> bool:
        """Whether no file is pinned and no running job can still commit results."""
        return not (self.pinned_keys or self.active_orders)

    def contains_digest(self, digest: str) -> bool:
        """Return whether the file with hash `digest` is pinned, or is needed to resume an unfinished job."""
        return (
            pins.WILDCARD_KEY in self.pinned_keys
            or pins.get_pin_key(digest) in self.pinned_keys
            or digest in self.snapshot_digests
        )


def find_dead_attempts(connection: Connection) -> dict[int, str]:
    """Return the attempts that garbage collection should record as lost, as a reason for each attempt ID.

    An attempt qualifies if its process on this machine is dead, or its lease expired over `GRACE_SECONDS`
    ago. A lease that expired more recently is spared, since its machine may only be suspended.
    """
    return {
        lease.attempt_id: reason
        for lease in list_leases(connection)
        if lease.seconds_left < -GRACE_SECONDS
        or (lease.machine == holders.get_machine_id() and _is_process_dead(lease.pid))
        if (reason := lifecycle.get_loss_reason(lease))
    }


class LivenessScanner:
    """A scanner that determines which of the store's files are still in use by running or resumable jobs.

    Args:
        lost_attempts: The IDs of attempts to treat as ended although they still have leases. A dry run needs
            this, because it does not record dead attempts as lost.
    """

    def __init__(self, registry: Registry, *, dry_run: bool, lost_attempts: Collection[int]) -> None:
        self._registry, self._store = registry, registry.store
        self._dry_run, self.lost_attempts = dry_run, lost_attempts
        self._digests_by_snapshot: dict[str, set[str]] = {}

    def scan_live_set(self) -> LiveSet:
        """Read the store's pins and the database's leases, and return the files that unfinished jobs need."""
        store = self._store
        pin_holders = store.pins.list_holders()
        pins_by_holder = dict(
            zip(
                pin_holders,
                marker_files.map_requests_concurrently(store.volume, store.pins.list_pins, pin_holders),
                strict=True,
            )
        )

        def is_pin_holder_dead(holder: str) -> bool:
            holder_pins = pins_by_holder[holder]
            return self._is_holder_dead(
                holder, lambda: store.pins.get_creation_time(holder, holder_pins[-1]) if holder_pins else 0
            )

        dead_holders = {
            holder
            for holder in pins_by_holder
            if holders.parse_attempt_id(holder) is None and is_pin_holder_dead(holder)
        }
        with self._registry.db.read() as connection:
            leased = {
                attempt_id: first
                for attempt_id, first in get_leased_work_order_ids(connection).items()
                if attempt_id not in self.lost_attempts
            }
            resumable_rows = list_resumable_attempts(connection)
            next_attempt = get_next_attempt_id(connection)
        orders = set(leased.values())
        first_attempts = {
            holder: first for holder in pins_by_holder if (first := holders.parse_attempt_id(holder))
        }
        dead_holders |= {
            holder for holder, first in first_attempts.items() if first < next_attempt and first not in orders
        }
        # An attempt ID that this database lacks belongs to a copy of it, so its pins expire by age.
        dead_holders |= {
            holder
            for holder, first in first_attempts.items()
            if first >= next_attempt and is_pin_holder_dead(holder)
        }
        dead_pins = {holder: pins_by_holder[holder] for holder in dead_holders}
        pinned = {
            pins.parse_pin_key(pin)
            for holder, holder_pins in pins_by_holder.items()
            if holder not in dead_pins
            for pin in holder_pins
        }

        names = {
            row.attempt_id: resume_snapshots.build_snapshot_name(
                self._registry.id, row.attempt_id, row.start_sha256
            )
            for row in resumable_rows
        }
        stored_names = {
            f"{self._registry.id}/{name}"
            for name in store.volume.list_names(f"snapshots/{self._registry.id}")
        }
        # Running attempts are skipped, since they have pinned every file that their snapshots refer to.
        idle = {name for attempt_id, name in names.items() if attempt_id not in leased} & stored_names
        snapshot_digests = {digest for name in idle for digest in self._get_snapshot_digests(name)}
        return LiveSet(pinned, dead_pins, snapshot_digests, set(names.values()), orders, next_attempt)

    def is_file_abandoned(self, name: str, holder: str | None, live_set: LiveSet) -> bool:
        """Return whether the process or attempt that owns the store's temporary file `name` has ended.

        Args:
            name: The name of a partly written file or of a lock file for deletion.
            holder: The ID of the file's owner, or None if it is unknown. A file with an unknown owner counts
                as abandoned if nothing is running, or if it is older than `GRACE_SECONDS`.
            live_set: A scan of the running attempts and the files in use. It must have been made after `name`
                was found in the store.
        """
        get_modified_time = partial(self._store.volume.get_modification_time, name)
        if holder is None:
            return live_set.is_idle or self._is_past_grace_period(get_modified_time())
        if (first := holders.parse_attempt_id(holder)) and first < live_set.next_attempt_id:
            return first not in live_set.active_orders
        return self._is_holder_dead(holder, get_modified_time)

    def _is_holder_dead(self, holder: str, get_modified_time: Callable[[], float | None]) -> bool:
        """Return whether `holder`, the ID of the owner of a pin or temporary file, should be treated as dead.

        A process on this machine is checked directly. Any other owner counts as dead once the time that
        `get_modified_time` returns is more than `GRACE_SECONDS` ago.
        """
        pid = holders.parse_local_pid(holder)
        return self._is_past_grace_period(get_modified_time()) if pid is None else _is_process_dead(pid)

    def _is_past_grace_period(self, modified_at: float | None) -> bool:
        return modified_at is not None and self._store_clock_time - modified_at > GRACE_SECONDS

    @cached_property
    def _store_clock_time(self) -> float:
        """The current Unix time by the file store's clock, which may differ from this host's.

        It is measured by writing a file. A dry run writes nothing, so it uses this host's clock.
        """
        if self._dry_run:
            return time.time()
        volume, name = self._store.volume, holders.generate_partial_file_name()
        marker_files.create_marker(volume, name)
        try:
            return volume.get_modification_time(name) or 0
        finally:
            volume.remove(name)

    def _get_snapshot_digests(self, name: str) -> set[str]:
        if name not in self._digests_by_snapshot:
            # No attempt resumes from a snapshot that is gone or damaged.
            with suppress(CheckError), resume_snapshots.open_snapshot(self._store, name) as reader:
                self._digests_by_snapshot[name] = resumption.list_referenced_files(reader)
        return self._digests_by_snapshot.get(name, set())


def _is_process_dead(pid: int) -> bool:
    return get_liveness(pid) is Liveness.DEAD
