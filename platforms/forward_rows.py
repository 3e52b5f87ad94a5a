"""What a layer of experts must know about a forward pass, beyond its own input."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_ALL = torch.iinfo(torch.int32).max


class ForwardRows:
    """The runner makes each forward pass, or replays its graph, inside ``agreed``.

    Outside it, every attention group has as many rows as this one, and all are real. That suits a profile run.
    """

    def __init__(self) -> None:
        self._counts: Sequence[int] = ()
        self._real = _ALL
        self._real_on_device: Tensor | None = None  # a graph reads it anew in each replay

    @contextlib.contextmanager
    def agreed(self, counts: Sequence[int], real: int | None = None) -> Iterator[None]:
        """``counts`` are the rows of each attention group, with any padding. All ranks must have the same largest.

        This group's first ``real`` rows belong to requests. The others are computed alike, but are not load.
        """
        self._set(counts, _ALL if real is None else real)
        try:
            yield
        finally:
            self._set((), _ALL)

    def most(self, own: int) -> int:
        """The rows of the group that has most. Nothing else decides the shapes that a graph would record."""
        return max((own, *self._counts))

    def real(self, own: int) -> int:
        """How many of this group's rows are real. A graph would freeze it, and must use ``are_real``."""
        return min(own, self._real)

    def are_real(self, x: Tensor) -> Tensor:
        """A flag for each of this group's rows."""
        if self._real_on_device is None:
            with torch.inference_mode(False):
                self._real_on_device = torch.full((1,), self._real, dtype=torch.int32, device=x.device)
        return torch.arange(len(x), dtype=torch.int32, device=x.device) < self._real_on_device

    def _set(self, counts: Sequence[int], real: int) -> None:
        if self._real_on_device is not None and real != self._real:
            self._real_on_device.fill_(real)
        self._counts, self._real = counts, real
