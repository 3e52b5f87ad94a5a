"""The check at load: two sequences, packed together and cut into steps, against each alone with eager attention."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from polystage.models.batch import Batch
from polystage.models.families.transformers_backend.experts import Experts, Routing
from polystage.models.families.transformers_backend.model import TransformersModel
from polystage.models.weight_builder import ModelContext
from polystage.platforms.reference.paged_attention import AttentionMetadata

TOLERANCE = {torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}
_STEPS = np.array([(9, 14), (1, 7), (1, 1)])  # the rows of each sequence in each step
_BLOCK = 128


@torch.inference_mode()
def batching_error(model: TransformersModel, ctx: ModelContext, context: int) -> float:
    """In the worst row, as a share of its spread. Each part of a pipeline checks its own layers, the later on noise."""
    steps, rng = _STEPS[_STEPS.cumsum(0).max(1) <= context], np.random.default_rng(0)
    if not len(steps):
        return 0.0
    lengths = steps.sum(0)
    if ctx.mesh.first:
        inputs = torch.from_numpy(rng.integers(model.vocab_size, size=lengths.sum())).to(ctx.device)
    else:
        inputs = torch.from_numpy(rng.normal(size=(lengths.sum(), model.hidden_size))).to(ctx.dtype).to(ctx.device)
    # In sixteen bits, rounding alone would send some rows to other experts.
    pinned = [] if ctx.dtype == torch.float32 else model.experts
    with _recording(pinned) as routings:
        wanted = torch.cat([model.eager(each) for each in inputs.split(lengths.tolist())])
    states, got = [ctx.kernels.pages(spec, 2, _BLOCK, ctx.dtype, ctx.device) for spec in model.pages], wanted.clone()
    for starts, counts in zip(steps.cumsum(0) - steps, steps, strict=True):
        runs = [torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
        rows, positions = torch.cat([runs[0], runs[1] + int(lengths[0])]).to(ctx.device), torch.cat(runs)[None]
        layout = AttentionMetadata(starts, counts, np.array([[0], [1]]))
        indices = [ctx.kernels.pages.index(layout, _BLOCK, ctx.device)] * len(states)
        batch = Batch(inputs[rows], positions.to(ctx.device), layout, indices, rows[:0], states)
        with _replaying(routings, rows):
            output = model.forward(batch, model.embed(batch))
        got[rows] = model.logits(output) if ctx.mesh.first and ctx.mesh.last else output
    got, wanted = got.float().cpu(), wanted.float().cpu()
    return float(((got - wanted).std(-1) / wanted.std(-1)).max())


@contextmanager
def _recording(layers: list[Experts]) -> Iterator[dict[Experts, list[Routing]]]:
    routings: dict[Experts, list[Routing]] = {each: [] for each in layers}
    for each in layers:
        each.recorded = routings[each]
    yield routings
    for each in layers:
        each.recorded = None


@contextmanager
def _replaying(routings: dict[Experts, list[Routing]], rows: Tensor) -> Iterator[None]:
    for layer, recorded in routings.items():
        ids, weights = (torch.cat(each)[rows] for each in zip(*recorded, strict=True))
        layer.forced = ids, weights
    yield
    for layer in routings:
        layer.forced = None
