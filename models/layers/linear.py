"""A linear layer by itself, split among ranks by its inputs."""

from torch import Tensor

from polystage.models.weight_builder import WeightBuilder

_UNIT = 32  # as a feed-forward layer's width is cut


class RowParallelLinear:
    """Its input and its output are whole, and the same on every rank."""

    def __init__(self, builder: WeightBuilder, outputs: int, inputs: int) -> None:
        self._group = builder.ctx.mesh.tensor
        self._mine = self._group.share(inputs, _UNIT)
        # Quantisers mostly pass over such a layer, so a plan from the configs alone counts it at full size.
        stored = builder.prefix.removesuffix(".") in builder.checkpoint
        whole = builder.linear("", outputs, inputs) if stored else builder.weight("weight", outputs, inputs)
        self.weight = builder.matrix(whole.narrow(columns=self._mine))

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self.weight(x[:, self._mine.start : self._mine.stop].contiguous()))
