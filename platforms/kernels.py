"""The set of operations a model is written in. A platform replaces any of them with a faster one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from polystage.platforms.reference import convolution, rowwise, sampling
from polystage.platforms.reference.delta import DeltaRule
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.reference.pages import Pages

# Kernels that few models use. Each is compiled and checked only for a model that declares it.
OPTIONAL = frozenset({"convolve", "delta", "gate"})


@dataclass(frozen=True)
class Kernels:
    """Each default is the reference, and documents the contract.

    ``matrix``, ``pages`` and ``delta`` are classes because they own a memory layout that operations must agree on.
    """

    matrix: type[Matrix] = Matrix
    pages: type[Pages] = Pages
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = rowwise.rms_norm
    add_rms_norm: Callable[[Tensor, Tensor, float, Tensor, float], Tensor] = rowwise.add_rms_norm
    rotate: Callable[[Tensor, Tensor, rowwise.Rotation], None] = rowwise.rotate
    route: Callable[[Tensor, int, bool, Tensor | None], tuple[Tensor, Tensor]] = rowwise.route
    sample: Callable[[Tensor, sampling.Draws], Tensor] = sampling.sample
    delta: type[DeltaRule] = DeltaRule
    gate: Callable[[Tensor, Tensor], Tensor] = rowwise.gate
    convolve: Callable[[Tensor, Tensor, Tensor | None, Sequence[int]], Tensor] = convolution.convolve
