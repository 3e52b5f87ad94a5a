"""Capturing work as CUDA graphs."""

from collections.abc import Callable

import torch

from polystage.platforms.kernels import Replay


class GraphCapture:
    """Its graphs share one pool of memory."""

    def __init__(self) -> None:
        self._first: torch.cuda.CUDAGraph | None = None  # a pool cannot be used again once its graphs are all gone

    def __call__(self, work: Callable[[], None]) -> Replay:
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        # A capture that fails leaves its own stream current, so the outer context puts ours back. NCCL's watchdog
        # polls from another thread, which must not count as breaking the capture.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"),
        ):
            work()
        self._first = self._first or graph
        return lambda *indices: graph.replay()
