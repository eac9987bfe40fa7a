"""Load checkpoints ahead of their use, in a thread pool.

Loading a checkpoint includes hashing it, which for the widest networks takes longer than evaluating it on a
GPU.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from runners.depth.model import Network
from sealbook import Arrays, Input

THREADS = 8


def read_networks(checkpoints: Iterable[tuple[Input, str]], device: str) -> Iterator[Network]:
    """Yield the network stored in each of `checkpoints`, in order, on `device`.

    Background threads read at most `THREADS` checkpoints ahead.

    Args:
        checkpoints: Pairs of a finished training job and the name of one of its checkpoints, such as "final".
    """
    with ThreadPoolExecutor(THREADS) as executor:
        pending: deque[Future[Arrays]] = deque()
        for run, endpoint in checkpoints:
            pending.append(executor.submit(run.weights, endpoint))
            if len(pending) > THREADS:
                yield Network.from_arrays(pending.popleft().result(), device)
        while pending:
            yield Network.from_arrays(pending.popleft().result(), device)
