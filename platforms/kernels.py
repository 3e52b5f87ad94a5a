"""The set of operations a model is written in. A platform replaces any of them with a faster one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from polystage.platforms import expert_counts
from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.reference import convolution, rowwise, sampling
from polystage.platforms.reference.compressed_attention import EntryCache
from polystage.platforms.reference.gated_delta import DeltaRule
from polystage.platforms.reference.latent_attention import LatentCache, per_head
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.reference.paged_attention import PagedKVCache

# Kernels that few models use. Each is compiled and checked only for a model that declares it.
# The last is ``route`` with sigmoid scores, for which vendors have another operator.
OPTIONAL = frozenset(
    {"convolve", "count", "delta", "dispatch", "entries", "gate", "indexer", "latents", "per_head", "sigmoid_route"}
)
# Likewise the ways of scoring that ``pages`` has beyond the plain one.
SCORING = frozenset({"sinks", "softcap", "window"})

# Gives ``run()``, perhaps by repeating the calls that it made before. Those may depend only on a state that stays in
# place, and on the inputs, of which the first has a row for each of the step's. The result lasts until the next call.
Replayer = Callable[[Callable[[], Tensor], object, Sequence[Any]], Tensor]

# Does the recorded work again, on the same tensors. Its arguments are the fixed indices that the work attends with,
# one for each group of layers and newly refilled, for a device whose operators take their lengths from the host.
Replay = Callable[..., None]

_ALL_GATHER = DispatchConfig()


def read_late(results: Tensor) -> Callable[[], Tensor]:
    """A function that gives them on the host. This one also waits for any work that is queued in the meantime."""
    return results.cpu


@dataclass(frozen=True)
class Kernels:
    """Each default is the reference, and documents the contract.

    Some are classes, because they own a memory layout that operations must agree on.
    """

    matrix: type[Matrix] = Matrix
    pages: type[PagedKVCache] = PagedKVCache
    latents: type[LatentCache] = LatentCache  # its ``select`` is the optional "indexer"
    entries: type[EntryCache] = EntryCache
    per_head: Callable[[Tensor, Tensor], Tensor] = per_head
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = rowwise.rms_norm
    add_rms_norm: Callable[[Tensor, Tensor, float, Tensor, float], Tensor] = rowwise.add_rms_norm
    rotate: Callable[[Tensor, Tensor, rowwise.Rotation], None] = rowwise.rotate
    route: Callable[[Tensor, int, bool, Tensor | None, rowwise.Scoring], tuple[Tensor, Tensor]] = rowwise.route
    sample: Callable[[Tensor, sampling.SamplingMetadata], Tensor] = sampling.sample
    delta: type[DeltaRule] = DeltaRule
    gate: Callable[[Tensor, Tensor], Tensor] = rowwise.gate
    convolve: Callable[[Tensor, Tensor, Tensor | None, Sequence[int]], Tensor] = convolution.convolve
    count: Callable[[Tensor, Tensor, Tensor], None] = expert_counts.count
    dispatch: DispatchConfig = _ALL_GATHER
    # Records what a function does on the device, or raises and leaves the device usable. The function has been run
    # before, and keeps nothing that it allocates. Replays never overlap, so they should all share one pool of memory.
    capture: Callable[[Callable[[], None]], Replay] | None = None
    replayer: Callable[[], Replayer] | None = None
    read: Callable[[Tensor], Callable[[], Tensor]] = read_late
