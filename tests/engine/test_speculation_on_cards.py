"""Drafts on simulated cards, with their vendors' kernels and graphs."""

import pytest
import torch

from tests.models.test_drafters import OWN_LAYER, expected_of_eagle3, expected_of_mtp
from tests.support import fused
from tests.support.drafters import write_eagle3, write_target, write_with_mtp
from tests.support.fused import ASCEND, KUNLUN
from tests.support.thread_ranks import assert_near

pytestmark = fused.can_simulate
_LOGITS = """
from polystage.platforms.collectives import Mesh
from tests.support.draft_logits import Rank, logits_on, opened

results = logits_on(Rank(opened({folder!r}, {drafter!r}), Mesh(), device, float16, fast))
[each.cpu().nan_to_num(neginf=0).tolist() for each in results]
"""
_SERVE = """
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Request, SamplingParams
from polystage.engine.token_engine import TokenEngine
from tests.support.engines import answers, prompt, small_limits
from tests.support.speculation import FORCED, assert_same_penalties, build, open_drafted, recorded_penalties

sizes = dict(FORCED, max_draft_tokens=2, block_size=card.block_size, blocks=8, max_num_seqs=2, steps_in_flight=2)
runner = ModelRunner(*build(open_drafted({folder!r}, "mtp"), fast, device, float16), small_limits(**sizes))
notes = runner.record()
sampled = SamplingParams(0.3, seed=1, frequency_penalty=0.5)
requests = [Request("a", prompt(20), 10), Request("b", prompt(5, 1), 10, sampled)]
with recorded_penalties() as plain:
    wanted = answers(TokenEngine(runner, small_limits(**dict(sizes, max_draft_tokens=0))), *requests)

engine, tokens, waits = TokenEngine(runner, small_limits(**sizes)), dict(a=[], b=[]), set()
for request in requests:
    engine.add(request)
with recorded_penalties() as penalties:
    while engine.busy:
        before = node.host_reads + node.unpinned_copies
        for output in engine.step():
            tokens[output.id] += output.tokens
        waits.add(node.host_reads + node.unpinned_copies - before)
assert_same_penalties(penalties, plain)
counts = engine.scheduler.num_accepted_tokens, engine.scheduler.num_draft_tokens
notes, bool(runner.drafts._graphs), list(tokens.values()), wanted, sorted(waits), counts
"""


@pytest.fixture(scope="module")
def on():
    with fused.ranks() as rank:
        yield rank


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    """For each: the target's folder, the drafter, and the reference logits."""
    new = tmp_path_factory.mktemp
    target = write_target(new("target"), num_hidden_layers=7)
    head = write_eagle3(new("head"), target)
    # Every row goes to every expert, since in float16 a near tie would send one to another.
    every = {"deepseek-v3": {"n_group": 2, "num_experts_per_tok": 8}, "ernie-moe": {"moe_k": 6}}
    folders = {name: write_with_mtp(new(name), name, **each) for name, each in every.items()}
    cases = [(folder, OWN_LAYER, expected_of_mtp(folder, name)) for name, folder in folders.items()]
    return [*cases, (target, ("eagle3", str(head)), expected_of_eagle3(target, head))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    return write_with_mtp(tmp_path_factory.mktemp("mtp"), "deepseek-v3", **latent)


@pytest.mark.parametrize("name", [ASCEND, KUNLUN])
def test_drafters_run_on_the_vendors_kernels(on, drafters, name):
    for folder, drafter, expected in drafters:
        results = on(name)(_LOGITS.format(folder=str(folder), drafter=drafter))
        for actual, wanted in zip(results, expected, strict=True):
            assert_near(torch.tensor(actual), wanted.float().nan_to_num(neginf=0), tolerance=0.01)


@pytest.mark.parametrize(("name", "expected"), [(ASCEND, [1, 2]), (KUNLUN, [1])])
def test_the_host_reads_once_in_a_step_with_drafts(on, folder, name, expected):
    """An NPU graph must also have finished before it is given new lengths, which makes a second draft pass wait."""
    notes, graphs, tokens, wanted, waits, (accepted, drafted) = on(name)(_SERVE.format(folder=str(folder)))
    assert (notes, graphs, tokens, waits) == ([], True, wanted, expected)
    assert 0 < accepted < drafted
