"""Rows have the same hash whether they are hashed at once or in batches."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from registry.formats.events import RowHasher, hash_rows

TYPES = {"seq": int, "name": str, "step": int, "value": float}
TYPICAL_VALUES = {int: 7, str: "é", float: 0.1}
EDGE_VALUES = st.sampled_from([None, "", "a\0b", "\ud800", '"]', 3, 2**70, 1e300, float("inf"), b"blob"])


def try_hash(compute_hash):
    try:
        return compute_hash()
    except (TypeError, ValueError):
        return "none"


@given(st.integers(1, 45), st.sets(st.sampled_from(list(TYPES))), st.data())
def test_any_batches_give_the_released_hash(count, empty, data):
    indices = st.integers(0, count - 1)
    columns = {
        n: [None if n in empty else TYPICAL_VALUES[k] * i for i in range(count)] for n, k in TYPES.items()
    }
    for name, index, cell in data.draw(
        st.lists(st.tuples(st.sampled_from(list(TYPES)), indices, EDGE_VALUES), max_size=2)
    ):
        columns[name][index] = cell
    batch_bounds = list(pairwise(sorted({0, count} | data.draw(st.sets(indices)))))
    batched = RowHasher(TYPES)
    for start, end in batch_bounds:
        batched.add_batch([cells[start:end] for cells in columns.values()])
    actual = try_hash(
        lambda: batched.compute_hash(lambda name: (columns[name][start:end] for start, end in batch_bounds))
    )
    assert (batched.count, actual) == (count, try_hash(lambda: hash_rows(TYPES, list(columns.values()))))
