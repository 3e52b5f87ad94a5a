"""Sending rows to experts and back by each method, before any weight is loaded."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.platforms.collectives import Mesh
from polystage.platforms.dispatch import DispatchConfig, ExpertsShape, Method
from polystage.platforms.errors import PolystageError
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.selfcheck.calls import Call
from polystage.platforms.selfcheck.inputs import CheckConfig, Inputs
from polystage.platforms.token_dispatcher import TokenDispatcher

_WIDTH = 32
_TOLERANCE = 5e-2  # of the largest value. A row that went astray is wrong by all of it
_INSTEAD = f"so {Method.ALL_GATHER.value} take its place"


def probe(kernels: Kernels, random: Inputs) -> list[Tensor]:
    """On a lone rank, which tries all but the collectives."""
    config, method = random.config, Method.ALL_TO_ALL if kernels.dispatch.all_to_all else Method.ALL_GATHER
    shape = ExpertsShape(1, 3, 2, 64, config.dtype)
    return [_round_trip(Kernels(dispatch=kernels.dispatch), Mesh(), shape, method, config.device, 5)[0]]


def experts_shape(calls: Iterable[Call], ranks: int) -> ExpertsShape | None:
    """That of the first layer with experts, going by one rank's calls."""
    for call in calls:
        if call.method == "experts":
            up, _, x, ids, _ = call.arguments
            return ExpertsShape(ranks, up.spec.groups, ids.shape[1], x.shape[1], x.dtype)
    return None


@torch.inference_mode()
def verified_dispatch(
    kernels: Kernels, mesh: Mesh, config: CheckConfig, new_group: Callable[[], Any]
) -> tuple[Kernels, list[str]]:
    """``kernels`` with just the methods that work on all of ``mesh.experts``, and a note for each other one.

    Every rank of a replica calls it, and it calls ``new_group`` for another process group of the same ranks.
    """
    if mesh.data.size == 1:
        return kernels, []
    group, device, notes = mesh.experts, config.device, []
    handle = None if device.type == "cpu" else new_group()

    def every(*values: int) -> list[list[int]]:
        gathered = group.all_gather(torch.tensor(values, dtype=torch.float32).to(device))
        return gathered.cpu().long().T.tolist()

    def fault(method: Method, shape: ExpertsShape, prepare: Callable[[], Kernels] = lambda: kernels) -> str | None:
        try:
            # The first group's one row leaves its other ranks with nothing to send.
            got, wanted = _round_trip(prepare(), mesh, shape, method, device, mesh.tensor.size if mesh.data.rank else 1)
            miss = float((got.cpu().float() - wanted).abs().max() / wanted.abs().max())
            own = None if miss <= _TOLERANCE else "gave a wrong result"
        except Exception as error:
            own = f"failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
        failed = any(every(bool(own))[0])
        return own or ("failed on another rank" if failed else None)

    own = experts_shape(config.calls, group.size)
    fell_back, per_rank = every(kernels.dispatch == DispatchConfig(), own.per_rank if own else 0)
    kernels = replace(kernels, dispatch=DispatchConfig()) if any(fell_back) else kernels
    small = ExpertsShape(group.size, 2, 2, 64, config.dtype)
    if found := fault(Method.ALL_GATHER, small):
        raise PolystageError(f"A test of {Method.ALL_GATHER.value} among the ranks {found}. Run polystage doctor.")
    if kernels.dispatch.all_to_all and (found := fault(Method.ALL_TO_ALL, small)):
        if device.type == "cpu":  # its plan has no room for the other method
            raise PolystageError(f"A test of all-to-all among the ranks {found}. Run polystage doctor.")
        kernels = replace(kernels, dispatch=replace(kernels.dispatch, all_to_all=False))
        notes.append(f"A test of all-to-all {found}, {_INSTEAD}.")

    fused, unfused = kernels.dispatch.fused, replace(kernels, dispatch=replace(kernels.dispatch, fused=None))
    if not fused or not own:
        return unfused, notes
    shape = own._replace(per_rank=max(per_rank))
    limits = set(every(fused.most_rows(shape))[0])
    if len(limits) > 1:
        return unfused, [*notes, f"The nodes' settings for {fused.title} differ, {_INSTEAD}."]
    if limits == {0}:
        return unfused, notes

    def connect() -> Kernels:
        nonlocal kernels
        kernels = replace(kernels, dispatch=replace(kernels.dispatch, fused=fused.connected(handle, shape)))
        return kernels

    if found := fault(Method.FUSED, shape, connect):
        return unfused, [*notes, f"A test of {fused.title} {found}, {_INSTEAD}."]
    return kernels, notes


def _round_trip(
    kernels: Kernels, mesh: Mesh, shape: ExpertsShape, method: Method, device: torch.device, rows: int
) -> tuple[Tensor, Tensor]:
    """The result on the device, and the right one. Experts differ by a factor, so any rank can work out another's."""
    ranks, per_rank, top_k, hidden, dtype = shape
    slots, generator = ranks * per_rank, torch.Generator().manual_seed(0)
    inward = (torch.randn(2 * _WIDTH, hidden, generator=generator) / hidden**0.5).to(dtype)
    outward = (torch.randn(hidden, _WIDTH, generator=generator) / _WIDTH**0.5).to(dtype)
    factors = 1 + torch.arange(slots) % 7
    up, down = (
        kernels.matrix(
            MatrixSpec(len(each), each.shape[1], dtype, per_rank, each is inward, routed=True), dtype, device
        )
        for each in (inward, outward)
    )
    for local, slot in enumerate(mesh.experts.share(slots)):
        for row in (0, _WIDTH):
            up.write(local, row, inward[row : row + _WIDTH])
        down.write(local, 0, outward * int(factors[slot]))

    generator.manual_seed(1 + mesh.data.rank)
    x = torch.randn(rows, hidden, generator=generator).to(dtype)
    weights, ids = torch.rand(rows, slots, generator=generator).topk(top_k)
    dispatcher = TokenDispatcher(kernels.dispatch, mesh, slots, up, down, movable=True)
    with mesh.rows.agreed([mesh.tensor.size]):
        got = dispatcher.run(method, x.to(device), ids.to(device), (weights / top_k).to(device))
    gate, linear = F.linear(x.float(), inward.float()).chunk(2, 1)
    return got, F.linear(F.silu(gate) * linear, outward.float()) * (weights * factors[ids]).mean(1, keepdim=True)
