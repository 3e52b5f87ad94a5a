"""Capturing decode steps as NPU graphs."""

import functools
from collections.abc import Callable
from typing import Any

from polystage.platforms.ascend import operators
from polystage.platforms.ascend.paged_attention import Index, observe_indices
from polystage.platforms.kernels import Replay


def capture(work: Callable[[], None]) -> Replay:
    npu = operators.extension().npu
    graph, finished = npu.NPUGraph(), npu.Event()
    # Attention takes its lengths from the host. They would be frozen into a graph that was recorded without this.
    with npu.graph(graph, pool=_pool(), auto_dispatch_capture=True), observe_indices() as attended:
        work()

    def replay(*indices: Index) -> None:
        if not all(each.replayable for each in indices):
            work()
            return
        finished.synchronize()  # an update rewrites tasks that the replay before may not have reached
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": each.lengths} for each in attended])
        graph.replay()
        finished.record()

    return replay


@functools.cache
def _pool() -> Any:
    return operators.extension().npu.graph_pool_handle()
