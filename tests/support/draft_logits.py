"""A drafter's logits at every position of one sequence, on any layout of ranks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from polystage.engine.kv_cache import KVCache
from polystage.models.batch import Batch
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Mesh
from polystage.platforms.reference.paged_attention import AttentionMetadata
from tests.support.engines import CPU, kernels_of, prompt, small_limits
from tests.support.thread_ranks import assert_near, thread_meshes

ROWS = 24
TOKENS = torch.tensor(prompt(ROWS + 2))
STEPS = (range(ROWS - 4), *(range(row, row + 1) for row in range(ROWS - 4, ROWS)))  # the last two are replayed


def opened(folder, drafter):
    stage = open_model(str(folder), drafter=(drafter[0], drafter[1] and str(drafter[1]), None)).language
    stage.check()
    stage.fetch()
    return stage


class Rank:
    """One sequence on one rank's part of a model."""

    def __init__(self, stage, mesh, device=CPU, dtype=torch.float32, kernels=None):
        self.model, self.builder = stage.build(ModelContext(device, dtype, kernels or kernels_of("cpu"), mesh))
        self.builder.load()
        limits = small_limits(blocks=1, block_size=32 if device == CPU else 128)
        self._cache, self._device = KVCache(self.builder.states, self.builder.ctx, limits), device

    def batch(self, rows, ahead=0, previous=None):
        layout = AttentionMetadata(np.array([rows.start]), np.array([len(rows)]), np.zeros((1, 1), np.int64))
        places, cache = torch.tensor(rows), self._cache
        given = TOKENS[places + ahead], places.repeat(self.model.axes, 1), torch.tensor([0])
        tokens, positions, slots = (each.to(self._device) for each in given)
        indices = cache.by_state(cache.indices([layout]))
        return Batch(tokens, positions, layout, indices, slots, cache.states, previous=previous)


@torch.inference_mode()
def logits_on(first, *later):
    """The target's, the drafter's after a ``fill`` of the first step, and those of two whole passes."""
    model, drafter, outputs = first.model, first.model.drafter, []
    for rows in STEPS:
        hidden = model.embed(first.batch(rows))
        for rank in (first, *later):
            hidden = rank.model.forward(rank.batch(rows), hidden)
        outputs.append(hidden)

    def passes(ahead, steps, previous):
        batches = (first.batch(rows, ahead, each) for rows, each in zip(steps, previous, strict=True))
        return [drafter.forward(batch, drafter.embed(batch)) for batch in batches]

    if not model.feeds_drafter:
        return model.logits(torch.cat(outputs)), drafter.logits(torch.cat(passes(0, STEPS, [None] * len(STEPS))))
    states = [drafter.condition(each) for each in outputs]
    drafter.fill(first.batch(STEPS[0], 1, states[0]))
    filled, once = passes(1, STEPS[1:], states[1:]), passes(1, STEPS, states)
    assert torch.equal(torch.cat(filled).cpu(), torch.cat(once[1:]).cpu())
    drafts = once, passes(2, STEPS, once)
    return model.logits(torch.cat(outputs)), *(drafter.logits(torch.cat(each)) for each in drafts)


def check(stage, expected, ranks=1, whole_experts=False, cuts=(), data=1):
    """On a pipeline that is cut before these layers. Returns the first rank."""
    bounds = (0, *cuts, len(stage.layer_kinds))
    meshes = thread_meshes(data, ranks, whole_experts) if data * ranks > 1 else [Mesh()]

    def part(mesh, number):
        place = {"layers": range(*bounds[number : number + 2]), "first": number == 0, "last": number == len(cuts)}
        return Rank(stage, replace(mesh, **place))

    pipelines = [[part(mesh, number) for number in range(len(cuts) + 1)] for mesh in meshes]
    assert all(not rank.model.drafter for each in pipelines for rank in each[1:])
    with ThreadPoolExecutor(len(meshes)) as pool:
        for results in pool.map(lambda each: logits_on(*each), pipelines):
            for actual, wanted in zip(results, expected, strict=True):
                assert torch.equal(actual.isinf(), wanted.isinf())
                assert_near(actual.nan_to_num(neginf=0), wanted.float().nan_to_num(neginf=0))
    return pipelines[0][0]


def assert_often_right(target_logits, draft_logits):
    assert 0.2 < (target_logits[1:].argmax(1) == draft_logits[:-1].argmax(1)).float().mean() < 0.95


def rms_norm(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
