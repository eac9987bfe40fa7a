"""Bit masks, called subsets, of the residual branches that may be dropped in training.

Branch j is bit j - 1. An order is a permutation of the four branches.
"""

from itertools import accumulate, permutations

BranchOrder = tuple[int, ...]

BRANCHES = (1, 2, 3, 4)
SUBSETS = range(2 ** len(BRANCHES))
BASELINE, EVERY_BRANCH = SUBSETS[0], SUBSETS[-1]
ORDERS: tuple[BranchOrder, ...] = tuple(permutations(BRANCHES))
ENDPOINTS = ("selected", "final")


def format_arm_name(subset: int) -> str:
    """Return the name, such as "subset5", of the training configuration with the branch mask `subset`."""
    return f"subset{subset}"


def format_order_name(order: BranchOrder) -> str:
    """Return the branch numbers of `order` as one string, such as "4312"."""
    return "".join(map(str, order))


def add_branch(subset: int, branch: int) -> int:
    """Return the bit mask `subset` with the bit of `branch` (1 to 4) set."""
    return subset | 1 << (branch - 1)


def list_subsets_without_branch(branch: int) -> list[int]:
    """Return the eight 4-bit masks in which the bit of `branch` (1 to 4) is not set."""
    return [subset for subset in SUBSETS if add_branch(subset, branch) != subset]


def list_prefix_subsets(order: BranchOrder) -> list[int]:
    """Return the bit masks of the first 0, 1, 2, 3 and 4 branches of `order`."""
    return list(accumulate(order, add_branch, initial=BASELINE))
