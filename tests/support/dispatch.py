"""A layer of experts with random weights, on any rank and device, and its result in float64."""

import datetime
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.simulator.npu_dispatch import COMMUNICATORS, Communicator
from polystage.platforms.token_dispatcher import TokenDispatcher

_WIDTH = 32


class Layer:
    def __init__(self, experts=7, top_k=3, hidden=64, dtype=torch.float32):
        self.experts, self.top_k, self.hidden, self.dtype = experts, top_k, hidden, dtype
        generator = torch.Generator().manual_seed(0)
        self._up = (torch.randn(experts, 2 * _WIDTH, hidden, generator=generator) / hidden**0.5).to(dtype)
        self._down = (torch.randn(experts, hidden, _WIDTH, generator=generator) / _WIDTH**0.5).to(dtype)

    def rows(self, count, seed):
        """With their experts and weights."""
        generator = torch.Generator().manual_seed(seed)
        weights, ids = torch.rand(count, self.experts, generator=generator).topk(self.top_k)
        return torch.randn(count, self.hidden, generator=generator).to(self.dtype), ids, weights

    def expected(self, x, ids, weights):
        gate, up = torch.einsum("nh,nkoh->nko", x.double(), self._up.double()[ids]).chunk(2, -1)
        return torch.einsum("nk,nkw,nkhw->nh", weights.double(), F.silu(gate) * up, self._down.double()[ids])

    def dispatcher(self, kernels, mesh, device="cpu", placement=None):
        """``placement`` gives the expert in each slot."""
        held = torch.tensor(placement or range(self.experts))
        matrices, mine = [], held[list(mesh.experts.share(len(held)))].tolist()
        for stack in (self._up, self._down):
            spec = MatrixSpec(*stack.shape[1:], self.dtype, len(mine), gated=stack is self._up, routed=True)
            matrices.append(kernels.matrix(spec, self.dtype, torch.device(device)))
            for slot, expert in enumerate(mine):
                for half, block in enumerate(stack[expert].chunk(1 + spec.gated)):
                    matrices[-1].write(slot, half * len(block), block)
        return TokenDispatcher(kernels.dispatch, mesh, len(held), *matrices, movable=placement is not None)

    def miss(self, got, *routed):
        """As a share of the largest value."""
        wanted = self.expected(*routed)
        assert got.shape == wanted.shape
        return float((got.cpu().double() - wanted).abs().max() / wanted.abs().max()) if len(got) else 0.0


def join(platform, store, rank, size):
    """The mesh of a process that is a whole attention group."""
    if not dist.is_initialized():
        timeout = datetime.timedelta(seconds=60)
        store = dist.FileStore(store, size)
        dist.init_process_group(platform.backend, store=store, rank=rank, world_size=size, timeout=timeout)
    group = platform.group(dist.group.WORLD, False)
    return Mesh(data=group, experts=group)


@torch.inference_mode()
def on_a_card(layer, kernels, mesh, node, device, counts):
    """The error of a step with so many rows in each group, and how often the host waited for the card."""
    dispatcher, routed = layer.dispatcher(kernels, mesh, device), layer.rows(counts[mesh.data.rank], mesh.data.rank)
    given = [each.to(device) for each in routed]
    node.host_reads = 0
    with mesh.rows.agreed(counts):
        got = dispatcher(*given)
    reads = node.host_reads
    return layer.miss(got, *routed), reads


@torch.inference_mode()
def among_sixteen(kernels, device):
    """The error of MC2 on the first of sixteen 910Bs, whose peers do just as it does. Its rows stay with it."""
    COMMUNICATORS["sixteen"] = Communicator(Group(0, 16), a3=False)
    fused = replace(kernels.dispatch.fused, communicator="sixteen")
    kernels = replace(kernels, dispatch=replace(kernels.dispatch, fused=fused))
    layer, mesh = Layer(3, 2, dtype=torch.float16), Mesh(data=Group(0, 16), experts=Group(0, 16))
    routed = layer.rows(3, 0)
    with mesh.rows.agreed([5]):
        got = layer.dispatcher(kernels, mesh, device, [0, 1, 2] * 16)(*(each.to(device) for each in routed))
    return layer.miss(got, *routed)
