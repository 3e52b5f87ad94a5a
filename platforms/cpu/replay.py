"""The CPU's counterpart of CUDA graphs: replaying a step's kernel calls without the Python around them.

With few rows, that Python takes a third as long as the kernels do. The calls depend only on the number of rows and on a
few inputs, so they are recorded once, with their intermediate tensors in memory that is kept, and later get new inputs.
The kernels are the same, and so are the bits.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polystage.platforms.cpu import jit

_MOST_ROWS = 32  # beyond this, the kernels take nearly all of the time
_QUESTIONS = frozenset({"__get__", "__len__", "data_ptr", "numel", "stride"})
_VIEWS = frozenset({"contiguous", "flatten", "float", "long", "narrow", "split_with_sizes", "view"})
_WRITES = frozenset({"add_", "scatter_add_"})
_ALLOCATIONS = frozenset({"empty_like", "new_empty"})


class _Recording(TorchFunctionMode):
    """The kernel launches of one run. Any torch call that is not known to be harmless makes it unreplayable."""

    result: Tensor

    def __init__(self, inputs: Sequence[Any], blocks: list[Tensor]) -> None:
        super().__init__()
        self.replayable = True
        self._inputs = {id(each): number for number, each in enumerate(inputs)}
        self._calls: list[tuple[Callable[..., Any], list[Any]]] = []
        self._gaps: list[tuple[list[Any], int, int]] = []  # a call's arguments, a place in them, and its input
        self._blocks = blocks
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        for block in blocks:
            self._free[len(block)].append(block)

    def replay(self, inputs: Sequence[Any]) -> Tensor:
        values = [each.data_ptr() if type(each) is Tensor else each for each in inputs]
        for arguments, place, number in self._gaps:
            arguments[place] = values[number]
        for call, arguments in self._calls:
            call(*arguments)
        return self.result

    def launched(self, kernel: Callable[..., Any], given: Sequence[Any], arguments: list[Any]) -> None:
        self._calls.append((jit.resolved(kernel, arguments), arguments))
        self._gaps += [
            (arguments, at, self._inputs[id(each)]) for at, each in enumerate(given) if id(each) in self._inputs
        ]

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = call(*args, **kwargs or {}), getattr(call, "__name__", "")
        if name in _ALLOCATIONS:
            return self._kept(result)
        if name in _QUESTIONS and not isinstance(result, Tensor):
            return result
        if any(id(each) in self._inputs for each in args):
            self.replayable = False
        elif name in _WRITES and not kwargs:
            self._calls.append((call, list(args)))
        elif name == "gather" and "out" in (kwargs or ()):
            self._calls.append((functools.partial(call, **kwargs), list(args)))
        else:
            first = result[0] if isinstance(result, tuple | list) and result else result
            self.replayable &= name in _VIEWS and first.data_ptr() == args[0].data_ptr()
        return result

    def _kept(self, like: Tensor) -> Tensor:
        """A buffer that is reused once the run has let go of it. Replays never overlap, so recordings share buffers."""
        free = self._free[size := 1 << max(6, (like.nbytes - 1).bit_length())]
        if not free:
            self._blocks.append(torch.empty(size, dtype=torch.uint8))
            free.append(self._blocks[-1])
        memory = np.asarray((block := free.pop())[: like.nbytes])
        weakref.finalize(memory, free.append, block)
        return torch.from_numpy(memory).view(like.dtype).view(like.shape)


class KernelReplayer:
    """A ``Replayer``."""

    def __init__(self) -> None:
        self._state: object = None
        self._recordings: dict[tuple[int, int], _Recording | None] = {}  # None for a size that has come only once
        self._blocks: list[Tensor] = []
        self._replayable = True

    def __call__(self, run: Callable[[], Tensor], state: object, inputs: Sequence[Any]) -> Tensor:
        key = len(inputs[0]), torch.get_num_threads()
        if state is not self._state:
            self._state, self._recordings = state, {}
        if recording := self._recordings.get(key):
            return recording.replay(inputs)
        if not self._replayable or key[0] > _MOST_ROWS or not inputs[0].is_cpu:
            return run()
        if key not in self._recordings:
            self._recordings[key] = None
            return run()
        with _Recording(inputs, self._blocks) as recording, jit.observe_launches(recording.launched):
            recording.result = run()
        self._replayable, self._recordings[key] = recording.replayable, recording if recording.replayable else None
        return recording.result
