"""Engines that draft with a model, and the plain loop that their drafts are compared with."""

import contextlib
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from polystage.engine.kv_cache import KVCache
from polystage.engine.sampler import Sampler
from polystage.models.batch import Batch
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.reference.paged_attention import AttentionMetadata
from tests.support.engines import CPU, kernels_of, small_limits

FORCED = {"max_draft_tokens": 3, "adaptive_drafts": False, "spare_rows": 64}


def open_drafted(folder, method, drafter=None):
    return open_model(str(folder), drafter=(method, drafter and str(drafter), None)).language


def build(stage, kernels=None, device=CPU, dtype=torch.float32):
    model, builder = stage.build(ModelContext(device, dtype, kernels or kernels_of("cpu")))
    builder.load()
    return model, builder


def spoil(cache):
    """So that a position which is read before it has been written shows."""
    for state in cache.states:
        for each in getattr(state, "tensors", ()):
            if each.is_floating_point():
                each.fill_(torch.nan)


@contextlib.contextmanager
def recorded_drafts():
    """For each draft token: its request, the tokens before its draft, the earlier ones in that, and its logits."""
    found, original, drawn = [], Sampler.draft, {}

    def draft(sampler, logits, places):
        kept, tokens = logits.clone(), original(sampler, logits, places)
        for owner, row, token in zip(sampler._rows.owners[places], kept, tokens.tolist(), strict=True):
            sequence, earlier = sampler._step[owner].sequence, drawn.setdefault((sampler, owner), [])
            found.append((sequence.request, list(sequence.tokens), list(earlier), row))
            earlier.append(token)
        return tokens

    with mock.patch.object(Sampler, "draft", draft):
        yield found


@contextlib.contextmanager
def recorded_penalties():
    """By request and position, what penalties last took from the logits. A wrong count seldom changes a token."""
    found, original = {}, Sampler._penalize

    def penalize(sampler, logits, rows, spans):
        before = logits.clone()
        original(sampler, logits, rows, spans)
        for owner, position, taken in zip(rows.owners, rows.positions.tolist(), before - logits, strict=True):
            found[sampler._step[owner].sequence.request.id, position] = taken

    with mock.patch.object(Sampler, "_penalize", penalize):
        yield found


def assert_same_penalties(found, wanted, tolerance=1e-3):
    assert any(each.any() for each in wanted.values())
    for key, each in wanted.items():
        torch.testing.assert_close(found[key].cpu(), each.cpu(), rtol=0, atol=tolerance)


class PlainDrafter:
    """It keeps nothing: each pass runs a whole sequence from its start."""

    def __init__(self, model, builder):
        self._model, self._cache = model, KVCache(builder.states, builder.ctx, small_limits(max_num_seqs=1))

    @torch.inference_mode()
    def logits(self, request, tokens, drafts):
        model, drafter = self._model, self._model.drafter
        if not model.feeds_drafter:
            return drafter.logits(self._run(drafter, tokens + drafts, replace(request, positions=None))[-1:])[0]
        states = drafter.condition(self._run(model, tokens[:-1], request))
        for count in range(len(drafts) + 1):
            last = self._run(drafter, tokens[1:] + drafts[:count], request, states.clone())[-1:]
            states = torch.cat([states, last])
        return drafter.logits(last)[0]

    def _run(self, model, tokens, request, previous=None):
        given = request.positions or []
        after = max(map(max, given), default=-1) + 1
        positions = [*given, *([after + n] * model.axes for n in range(len(tokens)))][: len(tokens)]
        layout = AttentionMetadata(np.array([0]), np.array([len(tokens)]), np.arange(4)[None])
        indices, slots = self._cache.by_state(self._cache.indices([layout])), torch.tensor([0])
        inputs = torch.tensor(tokens), torch.tensor(positions).T.contiguous()
        batch = Batch(*inputs, layout, indices, slots, self._cache.states, previous=previous)
        if request.embeddings and model is self._model:
            (each,) = request.embeddings
            batch.embedded = each.start + torch.arange(len(each.values)), each.values
        return model.forward(batch, model.embed(batch)).clone()


def assert_plain(drafts, loaded, tolerance=1e-4, most=24):
    """Of the recorded ``drafts``, ``most`` are checked."""
    plain = PlainDrafter(*loaded)
    assert drafts and all(not logits.isnan().any() for *_, logits in drafts)
    for *context, logits in random.Random(0).sample(drafts, min(most, len(drafts))):
        torch.testing.assert_close(logits, plain.logits(*context), rtol=0, atol=tolerance)
