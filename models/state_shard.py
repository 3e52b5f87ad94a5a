"""Which part of the whole model's KV cache a rank's state is, so that it can move to ranks that split it otherwise."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

WHOLE = (range(1),)  # for a state that every rank has all of


class StateShard(NamedTuple):
    """A state leaves its rank as a few tensors of [entries, heads, ...], laid out in the same way on every platform."""

    module: str  # the checkpoint's name for the layer that keeps it
    heads: tuple[range, ...] = WHOLE  # this rank's in each of the tensors, or one range for them all
    # From rows of recurrent state to those tensors, and back. Pages have ``gather`` and ``scatter`` instead.
    split: Callable[[Tensor], list[Tensor]] = lambda rows: [rows[:, None]]
    join: Callable[[list[Tensor]], Tensor] = lambda parts: parts[0][:, 0]
