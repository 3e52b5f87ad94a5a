"""Calls of one kernel each, on the self-check's inputs, for a simulated card to compare with the reference."""

import numpy as np
import torch

from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec
from polystage.platforms.reference.rowwise import Rotation


def attention(kernels, random, size, block_size, window, shared, stored="auto", softcap=0.0, sinks=False):
    """Prompts, later chunks and a decode step. Sequences that have ``shared`` a block outnumber the cache's."""
    place, dtype = random.config.device, random.config.dtype
    tables = np.array([[3, 0], [3, 2], [3, 1]] if shared else [[5, 0], [4, 2], [3, 1]])
    pages = kernels.pages(KVCacheSpec(2, size, window, stored), int(tables.max()) + 1, block_size, dtype, place)
    sinks = random.wide(6) + 2 if sinks else None
    first = [block_size] if shared else [block_size, block_size - 2, 1]
    starts, counts = np.array(first * 3 if shared else first), np.array([1, 5, 3])
    layouts = [AttentionMetadata(np.zeros(len(first), int), np.array(first), tables[: len(first)])]
    layouts += [AttentionMetadata(starts, counts, tables), AttentionMetadata(starts + counts, np.ones(3, int), tables)]
    for layout in layouts:
        rows = random(int(layout.counts.sum()), 10, size).split([6, 2, 2], 1)
        yield pages.attend(*rows, kernels.pages.index(layout, block_size, place), 0.11, softcap, sinks)


def filled(kernels, random, spec):
    made = kernels.matrix(spec, random.config.dtype, random.config.device)
    for group in range(spec.groups):
        for row in range(0, spec.rows, spec.rows // 2):
            made.write(group, row, random.weights(spec.rows // 2, spec.columns, spec.stored))
    return made


def products(kernels, random, stored, columns):
    plain, gated = (filled(kernels, random, MatrixSpec(24, columns, stored, gated=each)) for each in (False, True))
    x, ids = random(5, columns), torch.tensor([23, 0, 7]).to(random.config.device)
    return plain(x, random(24)), plain.only(range(3, 14), x), plain.lookup(ids), gated(x)


def experts(kernels, random, stored, groups, ids):
    specs = MatrixSpec(64, 64, stored, groups, True, True), MatrixSpec(64, 32, stored, groups, False, True)
    up, down = (filled(kernels, random, spec) for spec in specs)
    return [up.experts(down, random(3, 64), torch.tensor(ids).to(random.config.device), random.wide(3, 2))]


def rotary(kernels, random, size, pairs, interleaved):
    x, angles = random(5, 7, size), random.wide(5, pairs)
    kernels.rotate(x[:, :4], x[:, 4:6], Rotation(1.4 * angles.cos(), 1.4 * angles.sin(), interleaved))
    return [x]


def norms(kernels, random, wide):
    residual, weight = random(3, 80), random.wide(80) if wide else random(80)
    normed = kernels.add_rms_norm(residual, random(3, 80), 0.6, weight, 0.1)
    return normed, residual, kernels.rms_norm(random(3, 4, 80)[:, 1:3], weight, 0.1)
