"""Piecewise graphs: a decode step is captured between its attention calls, which run eagerly.

Kunlun's attention operators read their lengths on the host, which a capture would freeze.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polystage.platforms.kernels import Replay

_current: ContextVar["_Pieces | None"] = ContextVar("capture", default=None)


def uncaptured(launch: Callable[..., None], out: Tensor, *inputs: Tensor) -> Tensor:
    """The result of ``launch(out, *inputs)``, on contiguous inputs. A capture leaves it for each replay to call.

    In a graph, the result lasts until the next such call with an output of that shape and type.
    """
    if pieces := _current.get():
        return pieces.split(launch, out, inputs)
    launch(out, *(each.contiguous() for each in inputs))
    return out


class PiecewiseCapture:
    """Its graphs share one pool of memory."""

    piecewise = True  # attention stays outside them, so it need not be fused

    def __init__(self) -> None:
        self._stream: Any = None
        self._first: Any = None  # a graph that keeps the pool alive

    def __call__(self, work: Callable[[], None]) -> Replay:
        self._stream = self._stream or torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # libraries make their workspace for a stream on its first use
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            pieces = _Pieces(self._first.pool() if self._first else torch.cuda.graph_pool_handle())
            pieces.record(work)
        self._first = self._first or pieces.graphs[0]
        return pieces.replay


class _Pieces:
    """One batch size's graphs, and the calls between them."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._capturing = pool, False
        self.graphs: list[Any] = []
        self._calls: list[Callable[[], None]] = []
        # What passes between graphs must stay allocated, so like layers take turns with the same tensors.
        self._buffers: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}

    def record(self, work: Callable[[], None]) -> None:
        token = _current.set(self)
        try:
            self._begin()
            work()
            self._end()
        finally:
            _current.reset(token)
            if self._capturing:
                with contextlib.suppress(RuntimeError):  # the error that broke the capture says more
                    self._end()

    def split(self, launch: Callable[..., None], out: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        out = self._buffer(0, out)
        held = [self._buffer(place, each).copy_(each) for place, each in enumerate(inputs, 1)]
        self._end()
        self._calls.append(partial(launch, out, *held))
        self._begin()
        return out

    def replay(self, *indices: object) -> None:
        for call in self._calls:
            call()

    def _buffer(self, place: int, like: Tensor) -> Tensor:
        key = place, like.shape, like.dtype
        if key not in self._buffers:
            self._buffers[key] = like.new_empty(like.shape)
        return self._buffers[key]

    def _begin(self) -> None:
        # torch.cuda.graph would wait for the card and collect garbage, for every piece.
        self.graphs.append(torch.cuda.CUDAGraph())
        with self._pool_closed_on_error():
            self.graphs[-1].capture_begin(pool=self._pool)
        self._capturing = True

    def _end(self) -> None:
        self._capturing = False
        with self._pool_closed_on_error():
            self.graphs[-1].capture_end()
        self._calls.append(self.graphs[-1].replay)

    @contextlib.contextmanager
    def _pool_closed_on_error(self) -> Iterator[None]:
        """Torch's allocator would go on believing in the capture, and never again give back what it has cached."""
        try:
            yield
        except RuntimeError:
            calls = vars(torch._C)
            close = calls.get("_cuda_endAllocateToPool") or calls["_cuda_endAllocateCurrentStreamToPool"]  # torch 2.5's
            with contextlib.suppress(RuntimeError):  # it may know already
                close(torch.cuda.current_device(), self._pool)
            raise
