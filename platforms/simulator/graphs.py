"""Graphs. A replay repeats the recorded operators on the recorded tensors, and runs none of the caller's Python."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from polystage.platforms.simulator.node import SimulatedNode


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Host tensors need none of the simulator's rules, and are far quicker without them."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@dataclass
class _Task:
    name: str  # a fused operator's, or the namespace of one of torch's
    run: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: dict[int, Tensor]  # those that it allocated, by their place among all its results


class Graph:
    """It holds every tensor that its operators made, where a card's pool would reuse their memory."""

    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._tasks: list[_Task] = []
        self._own: set[int] = set()  # the storages that the capture made
        self._complete = False

    def capture_begin(self, pool: object = None) -> None:
        if self._node.recorder or self._complete:
            raise RuntimeError("A graph is captured once, and one at a time.")
        self._node.recorder = self.record

    def capture_end(self) -> None:
        self._node.recorder, self._complete = None, True
        # A card computes nothing while it captures.
        with on_the_host(), torch.inference_mode():
            for each in (each for task in self._tasks for each in task.results.values()):
                each.fill_(math.nan if each.is_floating_point() else 0)

    def record(self, name: str, run: Callable[..., Any], args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """Note an operator on host tensors, and give results of the right shapes. Older tensors are left unwritten."""
        args, kwargs = tree_map(lambda each: each, (args, kwargs))  # lists are frozen as they are now
        if all(_storage(each) in self._own for each in written) or name == "c10d":
            result = run(*args, **kwargs)
        else:
            result = written[0] if name == "aten" else None
            # Later operators are run for their shapes, and may take these for indices.
            with on_the_host(), torch.inference_mode():
                for each in written:
                    if _storage(each) in self._own and not each.is_floating_point():
                        each.zero_()
        given = {_storage(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        made = {
            place: each
            for place, each in enumerate(tree_leaves(result))
            if isinstance(each, Tensor) and _storage(each) not in given
        }
        self._own.update(map(_storage, made.values()))
        if made or written:
            self._tasks.append(_Task(name, run, args, kwargs, made))
        return result

    def replay(self) -> None:
        if not self._complete:
            raise RuntimeError("Called replay without a preceding successful capture.")
        with on_the_host(), torch.inference_mode():
            for task in self._tasks:
                results = tree_leaves(task.run(*task.args, **task.kwargs))
                for place, kept in task.results.items():
                    kept.copy_(results[place])
                if task.name == "c10d":
                    torch.distributed.Work.unbox(results[-1]).wait()


class Event:
    def __init__(self, node: SimulatedNode) -> None:
        self._node = node
        self._mark = 0

    def record(self) -> None:
        self._mark = self._node.mark()

    def synchronize(self) -> None:
        if self._mark > self._node.reached:
            self._node.wait(self._mark)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
