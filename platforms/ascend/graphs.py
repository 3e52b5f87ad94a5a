"""Capturing decode steps as NPU graphs."""

import functools
from collections.abc import Callable
from typing import Any

from polystage.platforms.ascend import operators
from polystage.platforms.ascend.paged_attention import Index
from polystage.platforms.kernels import Replay


def capture(work: Callable[[], None]) -> Replay:
    npu = operators.extension().npu
    graph, finished = npu.NPUGraph(), npu.Event()
    # Attention takes its lengths from the host. They would be frozen into a graph that was recorded without this.
    with npu.graph(graph, pool=_pool(), auto_dispatch_capture=True):
        work()

    def replay(index: Index, *others: Index) -> None:
        # One list of lengths updates every layer, so a sliding window that has left a block behind rules a replay out.
        if not all(each.replayable and each.lengths == index.lengths for each in (index, *others)):
            work()
            return
        finished.synchronize()  # an update rewrites tasks that the replay before may not have reached
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": index.lengths}])
        graph.replay()
        finished.record()

    return replay


@functools.cache
def _pool() -> Any:
    return operators.extension().npu.graph_pool_handle()
