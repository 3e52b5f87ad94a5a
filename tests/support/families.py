"""The checks that every text family must pass. Each takes the folder of a tiny checkpoint.

``reference`` is the folder that transformers reads instead, where it cannot read that one.
"""

import functools

import torch

from polystage.engine.request import Request
from polystage.models.registry import open_model
from tests.support.engines import answers, load_once, make_engine, prompt
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.plans import plan_on, real_config
from tests.support.thread_ranks import PROMPTS as SHORT_PROMPTS
from tests.support.thread_ranks import assert_near, engine_on_ranks, load_ranks, logits_of

PROMPTS = [prompt(length, seed) for seed, length in enumerate((100, 37, 4))]
# Rows per sequence in each step: packed prefills, then prefill chunks beside decodes, then decodes alone.
STEPS = [(45, 33, 1), (52, 1, 1), (1, 2, 0), (1, 1, 1), (1, 0, 1)]
REQUESTS = [Request(str(n), prompt(length, n), 8) for n, length in enumerate((60, 28, 30))]
_ON_A_CARD = """
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig, Request
from polystage.engine.token_engine import TokenEngine
from tests.support.engines import answers

model, builder = open_model({folder!r}).stages["language"].build(ModelContext(device, float16, fast))
for parameter in builder.parameters:
    parameter.load()
limits = EngineConfig(256, 2, 96, card.block_size, 16)
node.fused_calls.clear()
answers(TokenEngine(ModelRunner(model, builder, limits), limits), Request("a", {prompt}, 3)), node.fused_calls
"""


@functools.cache
def _expected(folder):
    """For ``PROMPTS``, and for ``SHORT_PROMPTS``."""
    logits = expected_logits(folder, PROMPTS + SHORT_PROMPTS)
    return logits.tensor_split([sum(map(len, PROMPTS))])


def _assert_greedy(folder, prompts, tokens, tolerance):
    """That each token is transformers' best, but for rounding."""
    sequences = [given + made[:-1] for given, made in zip(prompts, tokens, strict=True)]
    for logits, made in zip(expected_logits(folder, sequences).split(list(map(len, sequences))), tokens, strict=True):
        last = logits[-len(made) :]
        assert (last.amax(1) - last[range(len(made)), made]).max() < tolerance


def check_logits(folder, back_end, reference=None):
    assert_near(logits_in_steps(load_once(folder, back_end), PROMPTS, STEPS), _expected(reference or folder)[0])


def check_ranks(folder, ranks, whole_experts=False, back_end="cpu", weights="expanded", reference=None):
    """Tensor parallel, and with ``whole_experts`` expert parallel."""
    loaded = load_ranks(folder, back_end, weights, ranks, whole_experts)
    assert_near(logits_of(loaded), _expected(reference or folder)[1])


def check_recovery(folder, reference=None):
    """A row's bits do not depend on its batch, and an answer goes on unchanged after a failure.

    The replica that takes it over is a pipeline of two parts, each on two ranks.
    """
    loaded = load_once(folder, "cpu")
    whole = logits_in_steps(loaded, PROMPTS, [tuple(map(len, PROMPTS))])
    assert torch.equal(logits_in_steps(loaded, PROMPTS, STEPS), whole)
    tokens = answers(make_engine(loaded, max_num_batched_tokens=25), *REQUESTS)
    _assert_greedy(reference or folder, [each.prompt for each in REQUESTS], tokens, 1e-3)

    resumed = [Request(each.id, each.prompt, 8, answer=made[:3]) for each, made in zip(REQUESTS, tokens, strict=True)]
    stage = open_model(str(folder)).stages["language"]
    with engine_on_ranks(stage, tensor=2, bounds=(0, 1, len(stage.spec.layers)), max_num_batched_tokens=25) as engine:
        assert answers(engine, *resumed) == [made[3:] for made in tokens]


def check_on_card(rank, folder, reference=None):
    """In float16 on a rank from ``fused.ranks``. Returns how often each of the vendor's operators was called."""
    tokens, calls = rank(_ON_A_CARD.format(folder=str(folder), prompt=PROMPTS[1]))
    _assert_greedy(reference or folder, [PROMPTS[1]], tokens, 0.02)
    return calls


def planned_weights(name, fleet, **options):
    """The bytes of weights on all ranks, in a plan from a publisher's config that fits the fleet."""
    plan = plan_on(real_config(name), fleet, enable_expert_parallel=False, **options)  # so one attention group
    assert plan.fits, plan.problems
    return sum(rank.weights for stage in plan.stages for rank in stage.ranks)
