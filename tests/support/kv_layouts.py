"""Checks that a platform's KV cache and the reference's can each go on from what the other has computed."""

import numpy as np
import torch

from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.gated_delta import DeltaShape, DeltaWeights
from polystage.platforms.reference.latent_attention import LatentCacheSpec
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec

CPU, SENT = torch.device("cpu"), 5  # positions. One more is computed after them


def layout(start, count, block):
    return AttentionMetadata(np.array([start]), np.array([count]), np.array([[block]]))


def check_both_ways(kernels, device, inputs, side):
    """``side(kernels, device, block)`` makes a cache, and gives functions to run a step, to export and to restore."""

    def last_row(sender, receiver):
        (run, export, _), (go_on, _, restore) = side(*sender, 1), side(*receiver, 0)
        run(layout(0, SENT, 1), *(each[:SENT].to(sender[1]) for each in inputs))
        restore([each.cpu().contiguous().to(receiver[1]) for each in export()])
        return go_on(layout(SENT, 1, 0), *(each[SENT:].to(receiver[1]) for each in inputs)).cpu().float()

    ours, reference = (kernels, device), (Kernels(), CPU)
    expected = last_row(reference, reference)
    for pair in ((ours, reference), (reference, ours)):
        torch.testing.assert_close(last_row(*pair), expected, rtol=0, atol=0.03 * float(expected.abs().max()))


def rows(dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(SENT + 1, *shape).to(dtype) for shape in shapes]


def paged(spec, dtype, block_size):
    def side(kernels, device, block):
        cache = getattr(kernels, spec.kernel)(spec, 2, block_size, dtype, device)
        slots = (torch.arange(SENT) + block * block_size).to(device)

        def run(layout, *inputs):
            return cache.attend(*inputs, cache.index(layout, block_size, device), 0.1)

        return run, lambda: cache.gather(slots), lambda parts: cache.scatter(slots, parts)

    return side


def check_pages(kernels, device, dtype, stored, size=32, block_size=16):
    side = paged(KVCacheSpec(2, size, dtype=stored), dtype, block_size)
    check_both_ways(kernels, device, rows(dtype, (4, size), (2, size), (2, size)), side)


def check_latents(kernels, device, dtype):
    side = paged(LatentCacheSpec(2, 32, 16, 0), dtype, 16)
    check_both_ways(kernels, device, rows(dtype, (2, 32), (2, 16), (32,), (16,)), side)


def check_memories(kernels, device, dtype, key_size, value_size):
    shape = DeltaShape(1, 2, key_size, value_size, 4, dtype == torch.bfloat16)
    inputs = rows(dtype, (shape.channels + 2 * value_size,), (4,))
    # The memory decays slowly, so that the last row depends on it.
    weights = torch.randn(4, shape.channels), torch.full((2,), -4.0), torch.randn(2), torch.ones(value_size)

    def side(kernels, device, row):
        rule = kernels.delta(shape, DeltaWeights(*(each.to(device) for each in weights), 1e-6))
        tails = torch.zeros(2, *rule.tail_shape, dtype=dtype, device=device)
        memories = torch.zeros(2, *rule.memory_shape, dtype=rule.memory_dtype, device=device)
        own = slice(row, row + 1)

        def run(layout, x, controls):
            return rule(x, controls, tails, memories, rule.index(layout, torch.tensor([row]).to(device)))

        def restore(parts):
            tails[own].copy_(rule.join_tails(parts[:3]))
            memories[own].copy_(rule.join_memories(parts[3:]))

        return run, lambda: rule.split_tails(tails[own]) + rule.split_memories(memories[own]), restore

    check_both_ways(kernels, device, inputs, side)
