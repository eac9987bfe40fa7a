"""A cache of an engine's captured CUDA graphs."""

from collections.abc import Callable, Hashable

import torch

Step = Callable[[], None]


class GraphCache:
    """A cache of CUDA graphs that share one stream and one memory pool, and are only destroyed together.

    Destroying a graph frees its stream's cuBLAS workspace, which the other graphs of that stream still use
    (pytorch/pytorch#193402). So each cache has its own stream; PyTorch hands out 32 streams before it reuses
    one. Sharing the pool is safe in any order of replay, because a captured function writes its results only
    to tensors that existed before the capture.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._replays: dict[Hashable, Step] = {}

    def get_or_capture_graph(self, key: Hashable, step: Step, reset: Step) -> Step:
        """Return a function that replays `step` from a CUDA graph, capturing the graph if `key` is new.

        On a CPU, `step` itself is returned. Before a capture, `step` is executed twice as a warm-up. So call
        this method before loading any state that `step` would overwrite.

        Args:
            key: The cache key of the graph.
            step: The computation to capture. It must read every value that varies from a tensor at a fixed
                address.
            reset: A function that is called before each warm-up execution of `step`.
        """
        if self._stream is None:
            return step
        if key not in self._replays:
            try:
                self._replays[key] = self._capture_graph(self._stream, step, reset)
            except BaseException:
                self._replays.clear()  # destroying the unfinished graph frees the shared workspace
                raise
        return self._replays[key]

    def _capture_graph(self, stream: torch.cuda.Stream, step: Step, reset: Step) -> Step:
        if not self._replays:  # a memory pool is freed with its last graph, so a new one is needed
            self._pool = torch.cuda.graph_pool_handle()
        graph, main_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(stream):
                reset()
                step()  # libraries compile and allocate on first use, which a capture does not allow
                reset()
                with torch.cuda.graph(graph, pool=self._pool, stream=stream):
                    step()  # recorded, not run
                graph.replay()  # only the first replay allocates memory, so any shortage shows here
        finally:
            main_stream.wait_stream(stream)
        return graph.replay
