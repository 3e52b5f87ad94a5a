"""What a layer of experts must know about a forward pass, beyond its own input."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_ALL = torch.iinfo(torch.int32).max
_MOST_REPLAYED = 256  # rows of a graph


class ForwardRows:
    """The runner makes each forward pass, or replays its graph, inside ``agreed``.

    Outside it, every attention group has as many rows as this one, and all are real. That suits a profile run.
    """

    def __init__(self) -> None:
        self._counts: Sequence[int] = ()
        self._real = _ALL
        self._flags: dict[int, Tensor] = {}  # by top k. They stay in place, so each replay reads them anew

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
        """How many of this group's rows are real. A graph would freeze it."""
        return min(own, self._real)

    def flags(self, ids: Tensor) -> Tensor:
        """For ``ids`` of [rows, top k], flattened: a float32 1 for each choice of a real row, and otherwise 0."""
        rows, top_k = ids.shape
        if rows > _MOST_REPLAYED:
            flags = ids.new_ones(rows * top_k, dtype=torch.float32)
            if self._real < rows:
                flags[self._real * top_k :].zero_()
            return flags
        if top_k not in self._flags:
            with torch.inference_mode(False):
                self._flags[top_k] = ids.new_empty(_MOST_REPLAYED * top_k, dtype=torch.float32)
            self._fill_flags()
        return self._flags[top_k].narrow(0, 0, rows * top_k)

    def _set(self, counts: Sequence[int], real: int) -> None:
        changed, self._counts, self._real = real != self._real, counts, real
        if changed:
            self._fill_flags()

    def _fill_flags(self) -> None:
        for top_k, flags in self._flags.items():
            flags.fill_(1)
            if self._real < _MOST_REPLAYED:
                flags[self._real * top_k :].zero_()
