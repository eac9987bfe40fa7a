"""Nothing slow happens under the write lock, and a busy registry cannot keep a study from opening."""

from collections import Counter
from contextlib import contextmanager
from itertools import count

import pytest

from registry.db.engine.database import Database
from registry.seal import opening
from registry.seal.caveats import at_opening
from registry.splits.overlap import comparison
from registry.store.volume import Volume
from tests.registry import projects, toy
from tests.registry.seal.test_other_study_damage import set_up_edit_after_other_opening

pytestmark = pytest.mark.usefixtures("inline_jobs")

SLOW_METHODS = [
    *(
        (Volume, name)
        for name in (
            "read",
            "open",
            "get_size",
            "list_names",
            "list_files_recursively",
            "write",
            "open_for_writing",
        )
    ),
    (comparison.SplitComparer, "match_examples"),
    (comparison.SplitComparer, "match_examples_in_splits"),
    (comparison.SplitComparer, "match_near_duplicates"),
]


@pytest.fixture
def slow_calls(monkeypatch):
    """Counters of store accesses and split comparisons, keyed by whether the write lock was held."""
    calls, write_connections = {True: Counter(), False: Counter()}, []

    @contextmanager
    def track_write_lock(self, original=Database.write, **options):
        with original(self, **options) as connection:
            write_connections.append(connection)
            try:
                yield connection
            finally:
                write_connections.pop()

    def wrap_with_counter(name, original):
        def count_call(*args, **options):
            calls[bool(write_connections)][name] += 1
            return original(*args, **options)

        return count_call

    monkeypatch.setattr(Database, "write", track_write_lock)
    for owner, name in SLOW_METHODS:
        monkeypatch.setattr(owner, name, wrap_with_counter(name, getattr(owner, name)))
    return calls


def test_an_opening_and_a_commit_neither_read_the_store_nor_compare_under_the_lock(any_lab, slow_calls):
    lab = set_up_edit_after_other_opening(any_lab)
    lab.ok("run", "p.toml", "--as", "twin")
    slow_calls[True].clear()  # a new registry marks its store in the transaction that creates it
    lab.ok("run", "p", "--open")  # its job's commit needs the snapshot of the earlier opening
    lab.ok("run", "twin", "--open")  # its job has finished, so the opening itself needs the snapshots
    assert slow_calls[True] == {}
    assert {"match_examples", "match_examples_in_splits", "write"} <= slow_calls[False].keys()
    assert "cut.txt changed or appeared after" in projects.get_audited_standing(lab)[1]


def test_an_opening_proceeds_despite_concurrent_registrations_and_compares_no_pair_twice(
    active_tasks, lab, monkeypatch
):
    projects.write_project(lab).ok("run", "p.toml")
    other = toy.write_one_stage(lab, "pass", data=True)
    lab.edit(other, 'held_out = ["test"]', "")
    rounds, comparisons, tasks = count(1), [], set()

    def build_context_then_register(*args):
        context = build_context(*args)
        if len(args) == 4:  # the audit passes an extra argument, the last event to consider
            # The last study that is registered has the held-out examples in a development split.
            draw = opening._MAX_ROUNDS - next(rounds)
            monkeypatch.setattr(at_opening, "build_opening_context", build_context)
            lab.ok("run", other, "--as", f"other{draw}", "--set", f"data.draw={draw}")
            monkeypatch.setattr(
                at_opening, "build_opening_context", build_context_then_register if draw else build_context
            )
        return context

    def record_comparison(split, other, *, opened, original=comparison.find_shared_examples):
        comparisons.append((other.columns["x"].get_digests().tobytes(), opened))
        tasks.update(task.description for task in active_tasks)
        return original(split, other, opened=opened)

    build_context = at_opening.build_opening_context
    monkeypatch.setattr(comparison, "find_shared_examples", record_comparison)
    monkeypatch.setattr(
        "registry.terminal.progress.RunProgressDisplay.count_down",
        lambda _: monkeypatch.setattr(at_opening, "build_opening_context", build_context_then_register),
    )
    lab.ok("run", "p", "--open")
    assert len(comparisons) == len(set(comparisons)) == 3 + 4 * (opening._MAX_ROUNDS - 1)
    assert 'Comparing split "test" with others' in tasks
    actual_standing, reasons, remarks = projects.get_audited_standing(lab)
    assert (actual_standing, "examples also in a development split" in reasons) == ("exploratory", True)
    assert "compared only after the opening" in remarks
