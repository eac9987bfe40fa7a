"""Buffering a running job's progress, metrics and output until the next heartbeat (lease renewal).

Each heartbeat writes the buffered data to the database.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sqlalchemy import Connection

from registry.db.attempts.leases import append_live_output, delete_live_points, update_live_progress
from registry.execution.worker.attempt_directory import AttemptDirectory
from registry.execution.worker.output import LogTailer
from registry.model.metrics import LIVE_POINTS, MetricColumns
from registry.model.output import MAX_LOG_BYTES, LogChunk


@dataclass(frozen=True)
class LiveUpdate:
    """The progress and the newest metrics of one running attempt."""

    attempt_id: int
    progress: float | None
    points: MetricColumns
    is_reset: bool  # a snapshot was restored, so the earlier points are obsolete

    def merge_earlier_update(self, earlier: "LiveUpdate | None") -> "LiveUpdate":
        """Return a copy of this update with the metric points of the update `earlier` prepended.

        Only the last `LIVE_POINTS` points are kept. This update is returned unchanged if `earlier` is None.
        The same holds if `is_reset` is set, which means that the job restored a saved state and the earlier
        points are obsolete.
        """
        if earlier is None or self.is_reset:
            return self
        merged = {name: [*earlier.points[name], *new][-LIVE_POINTS:] for name, new in self.points.items()}
        return LiveUpdate(self.attempt_id, self.progress, merged, earlier.is_reset)


class HeartbeatBuffer:
    """A buffer of the progress, metrics and printed output of one job process.

    It holds them until the next heartbeat (lease renewal) writes them to the database.
    """

    def __init__(self, directory: AttemptDirectory) -> None:
        self._metadata, self._log_tailer = directory.metadata, LogTailer(directory.path)
        self._secrets = directory.load_secrets()
        self._updates: dict[int, LiveUpdate] = {}
        self._chunks: list[LogChunk] = []
        self._heartbeat_count, self._may_be_retry = 0, False

    def add_updates(self, updates: Iterable[LiveUpdate]) -> None:
        """Add the progress and metric points in `updates` to those already buffered for the same attempts."""
        for update in updates:
            self._updates[update.attempt_id] = update.merge_earlier_update(
                self._updates.get(update.attempt_id)
            )

    def read_output(self) -> None:
        """Add what the job has printed since the last call to the buffer, with secrets redacted.

        This reads a file, so call it before taking the database's write lock.
        """
        if new_chunks := self._log_tailer.read_new_chunks(self._secrets.get_scanner):
            oldest_position = new_chunks[0].position - MAX_LOG_BYTES
            self._chunks = [chunk for chunk in self._chunks if chunk.position >= oldest_position] + new_chunks

    def write_buffered_data(self, connection: Connection, leased_attempt_ids: Collection[int]) -> None:
        """Write the buffered progress, metrics and printed output to the database.

        If it is unknown whether the transaction committed, the call can safely be repeated, because a
        repeated call replaces the rows that the earlier call wrote.

        Args:
            leased_attempt_ids: The IDs of the attempts that still hold their leases. The data of other
                attempts is not written.
        """
        position = self._heartbeat_count * LIVE_POINTS
        for update in self._updates.values():
            if update.attempt_id in leased_attempt_ids:
                if update.is_reset or self._may_be_retry:
                    delete_live_points(connection, update.attempt_id, 0 if update.is_reset else position)
                update_live_progress(connection, update.attempt_id, update.progress, update.points, position)
        self._may_be_retry = True
        if self._chunks and (first_attempt_id := min(self._metadata.attempts.values())) in leased_attempt_ids:
            append_live_output(connection, first_attempt_id, self._chunks)

    def clear_committed_data(self) -> None:
        """Empty the buffer. Call this once the transaction that ran `write_buffered_data` has committed."""
        self._updates, self._chunks, self._may_be_retry = {}, [], False
        self._heartbeat_count += 1
