"""Logits at every position, from our runner under a chosen chunking and from transformers."""

import numpy as np
import torch

from polystage.engine.packing import PackedStep
from polystage.engine.request import Limits
from polystage.engine.runner import Runner
from tests.support.tiny import reference


@torch.inference_mode()
def logits_in_steps(loaded, prompts, steps):
    """``steps`` gives, for each step, how many rows each prompt has in it."""
    per_sequence = -(-max(map(len, prompts)) // 32)
    blocks = per_sequence * len(prompts)
    runner = Runner(*loaded, Limits(32 * per_sequence, len(prompts), 4096, 32, blocks))
    tables = np.random.default_rng(0).permutation(blocks).reshape(len(prompts), -1)
    starts, results = np.zeros(len(prompts), np.int64), [[] for _ in prompts]
    for counts in map(np.array, steps):
        active = np.flatnonzero(counts)
        places = [(i, at) for i in active for at in range(starts[i], starts[i] + counts[i])]
        tokens, positions = np.array([prompts[i][at] for i, at in places]), np.array([[at for _, at in places]])
        step = PackedStep(
            tokens, positions, starts[active], counts[active], active, tables[active], np.arange(len(places))
        )
        logits = runner.model.logits(runner.start(step)).cpu()
        for i, part in zip(active, logits.split(counts[active].tolist()), strict=True):
            results[i].append(part)
        starts += counts
    return torch.cat([part for parts in results for part in parts])


@torch.no_grad()
def expected_logits(folder, prompts):
    model = reference(folder)
    return torch.cat([model(torch.tensor([each])).logits[0] for each in prompts])
