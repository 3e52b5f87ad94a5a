"""The gated delta rule's kernels against the recurrence itself, in float64."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.gated_delta import DeltaRule, DeltaShape, DeltaWeights
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.selfcheck import CheckConfig, verified_kernels
from tests.support.engines import BACK_ENDS, CPU, kernels_of
from tests.support.thread_ranks import assert_near, profile_ranks

SHAPE = DeltaShape(key_heads=2, value_heads=6, key_size=20, value_size=40, taps=4)
WIDTH = SHAPE.channels + 240


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# The heads range from one that forgets nothing to one that forgets everything.
WEIGHTS = DeltaWeights(noise(4, SHAPE.channels), torch.tensor([-12.0, -5, -2, 0, 2, 6]), noise(6), noise(40), 1e-6)


def recurrence(rows):
    filters, log_rates, step_biases, norm = (each.double() for each in WEIGHTS[:4])
    x, z, strengths, steps = rows.double().split([SHAPE.channels, 240, 6, 6], 1)
    mixed = F.silu(F.conv1d(F.pad(x.T, (3, 0)), filters.T[:, None], groups=SHAPE.channels).T)
    q, k, v = (
        part.reshape(len(x), -1, size) for part, size in zip(mixed.split([40, 40, 240], 1), (20, 20, 40), strict=True)
    )
    q, k = ((each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(3, 1) for each in (q, k))
    decays = torch.exp(-log_rates.exp() * F.softplus(steps + step_biases))
    memory, out = torch.zeros(6, 20, 40, dtype=torch.float64), []
    for t in range(len(x)):
        memory = memory * decays[t, :, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], memory)
        memory = memory + torch.einsum("h,hk,hv->hkv", strengths[t].sigmoid(), k[t], error)
        out.append(torch.einsum("hk,hkv->hv", q[t], memory) / 20**0.5)
    return (F.rms_norm(torch.stack(out), (40,), norm, 1e-6).flatten(1) * F.silu(z)).float()


def in_steps(back_end, sequences, steps):
    """``steps`` gives, for each step, how many rows each sequence has in it. Every slot starts as NaN."""
    rule, count = kernels_of(back_end).delta(SHAPE, WEIGHTS), len(sequences)
    tails, memories = (torch.full((count, *shape), torch.nan) for shape in (rule.tail_shape, rule.memory_shape))
    starts, results = np.zeros(count, np.int64), [[] for _ in sequences]
    for counts in map(np.array, steps):
        active = np.flatnonzero(counts)
        rows = torch.cat([sequences[i][starts[i] : starts[i] + counts[i]] for i in active])
        index = rule.index(
            AttentionMetadata(starts[active], counts[active], None), torch.from_numpy(count - 1 - active)
        )
        out = rule(rows[:, :WIDTH].contiguous(), rows[:, WIDTH:].contiguous(), tails, memories, index)
        for i, part in zip(active, out.split(counts[active].tolist()), strict=True):
            results[i].append(part)
        starts += counts
    return [torch.cat(parts) for parts in results]


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(
    "steps",
    [
        [(130, 1, 2, 64, 9), (1, 1, 0, 65, 3), (2, 70, 1, 1, 0)],
        [(1100, 70)],  # more tiles than are computed at once
        [(1,) * 33 + (2,) * 33, (1,) * 66],  # and more sequences
    ],
    ids=["mixed", "long", "many"],
)
def test_packed_and_chunked_rows_follow_the_recurrence(back_end, steps):
    sequences = [noise(length, WIDTH + 12, seed=n) for n, length in enumerate(np.sum(steps, 0).tolist())]
    assert_near(torch.cat(in_steps(back_end, sequences, steps)), torch.cat(list(map(recurrence, sequences))))


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_run_of_one_token_written_at_full_strength(back_end):
    rows = noise(1, WIDTH + 12).repeat(128, 1)
    rows[:, WIDTH : WIDTH + 6] = 8
    assert_near(in_steps(back_end, [rows], [(128,)])[0], recurrence(rows))


def test_on_the_cpu_a_row_has_the_same_bits_in_any_batch_and_chunking():
    mine, other, before = noise(75, WIDTH + 12), noise(9, WIDTH + 12, seed=1), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        (alone,) = in_steps("cpu", [mine], [(75,)])
        torch.set_num_threads(2)
        assert torch.equal(in_steps("cpu", [other, mine], [(3, 1), (0, 2), (5, 71), (1, 1)])[1], alone)
    finally:
        torch.set_num_threads(before)


def test_only_a_model_that_uses_it_has_it_checked(tiny):
    class Forgetful(DeltaRule):
        def __call__(self, x, controls, tails, memories, index):
            return super().__call__(x, controls, tails, memories.zero_(), index)

    def check(name):
        bench = CheckConfig(CPU, torch.float32, torch.bfloat16, 32, profile_ranks(tiny(name), "expanded")[1].forms)
        return verified_kernels(broken, bench)

    broken = dataclasses.replace(Kernels(), delta=Forgetful)
    assert check("llama") == (broken, [])
    kernels, (note,) = check("qwen3.5")
    assert kernels == Kernels() and "delta kernel differs" in note
