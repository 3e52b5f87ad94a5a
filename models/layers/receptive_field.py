"""Running 1-D convolutional layers on only the receptive field of the wanted output. A signal is [time, channels]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

# The values in one block. On a CPU a layer's temporaries stay in cache; on a card they are merely bounded.
_CPU_BLOCK, _CARD_BLOCK = 1 << 17, 1 << 23
_GRAIN = 216  # a block's rows are a multiple of this, which is whole tiles at dilations 1, 3 and 9


class ReceptiveField(NamedTuple):
    """Output t reads ``span`` inputs from ``t * stride - left`` on. If transposed, input t adds to those outputs."""

    span: int = 1
    left: int = 0  # zeros before the signal. If transposed, outputs that are dropped
    right: int = 0
    stride: int = 1
    transposed: bool = False

    def length(self, inputs: int) -> int:
        if self.transposed:
            return (inputs - 1) * self.stride + self.span - self.left - self.right
        return (inputs + self.left + self.right - self.span) // self.stride + 1

    def source(self, outputs: range) -> range:
        """The inputs that these depend on, which may lie beyond the ends of the signal."""
        first, last = outputs[0], outputs[-1]
        if self.transposed:
            return range((first + self.left - self.span) // self.stride + 1, (last + self.left) // self.stride + 1)
        return range(first * self.stride - self.left, last * self.stride - self.left + self.span)


class TemporalLayer(Protocol):
    @property
    def reach(self) -> ReceptiveField: ...

    @property
    def width(self) -> int:
        """About how many values it holds at once for each row of output."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """``x`` is already padded and must not be changed. A transposed layer drops nothing."""


@dataclass(frozen=True)
class FunctionLayer:
    """A function as a layer. By default it treats each row by itself."""

    apply: Callable[[Tensor], Tensor]
    reach: ReceptiveField = ReceptiveField()  # noqa: RUF009
    width: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        return self.apply(x)


def preceded(function: Callable[[Tensor], Tensor], layer: TemporalLayer) -> FunctionLayer:
    """``function`` treats each row by itself, and must keep a row of zeros as it is, since it meets the padding."""
    return FunctionLayer(lambda x: layer(function(x)), layer.reach, layer.width)


def followed(layer: TemporalLayer, function: Callable[[Tensor], Tensor]) -> FunctionLayer:
    """``function`` treats each row by itself."""
    return FunctionLayer(lambda x: function(layer(x)), layer.reach, layer.width)


def source(layers: Sequence[TemporalLayer], outputs: range) -> range:
    """The receptive field of these outputs, in a signal without ends."""
    for layer in reversed(layers):
        outputs = layer.reach.source(outputs)
    return outputs


def run(layers: Sequence[TemporalLayer], x: Tensor, wanted: range | None = None, start: int = 0) -> Tensor:
    """The ``wanted`` rows of the output, or all of them. ``x`` is the input from row ``start`` to its end."""
    lengths = [start + len(x)]
    for layer in layers:
        lengths.append(layer.reach.length(lengths[-1]))
    needed = [range(lengths[-1]) if wanted is None else wanted]
    for layer, length in zip(layers[:0:-1], lengths[-2:0:-1], strict=True):
        rows = layer.reach.source(needed[-1])
        needed.append(range(max(rows.start, 0), min(rows.stop, length)))
    for layer, rows in zip(layers, reversed(needed), strict=True):
        x, start = _in_blocks(layer, x, start, rows), rows.start
    return x


def _in_blocks(layer: TemporalLayer, x: Tensor, start: int, rows: range) -> Tensor:
    values = _CPU_BLOCK if x.device.type == "cpu" else _CARD_BLOCK
    # Every block reads all the weights again, so a wide layer's are not made as short as the cache would like.
    height = max(3, values // layer.width // _GRAIN) * _GRAIN * (layer.reach.stride if layer.reach.transposed else 1)
    if 2 * len(rows) <= 3 * height:
        return _block(layer, x, start, rows)
    first = _block(layer, x, start, rows[:height])
    out = first.new_empty(len(rows), *first.shape[1:])
    out[:height] = first
    for top in range(height, len(rows), height):
        out[top : top + height] = _block(layer, x, start, rows[top : top + height])
    return out


def _block(layer: TemporalLayer, x: Tensor, start: int, rows: range) -> Tensor:
    reach = layer.reach
    inputs = reach.source(rows)
    before, after = max(0, start - inputs.start), max(0, inputs.stop - start - len(x))
    x = x[inputs.start + before - start : inputs.stop - after - start]
    y = layer(F.pad(x, (0, 0, before, after)) if before or after else x)
    return y.narrow(0, rows.start + reach.left - inputs.start * reach.stride, len(rows)) if reach.transposed else y
