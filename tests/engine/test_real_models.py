"""Published weights in float32, against transformers."""

import pytest
import torch
from transformers import AutoTokenizer

from polystage.engine.request import Request
from tests.support.engines import answers, load, make_engine, prompt
from tests.support.logits import logits_in_steps
from tests.support.real import QUESTIONS, TOKENS, Widened, as_stored, expected_answers
from tests.support.tiny import GRANITE, SMOL, reference


@pytest.fixture(scope="module", params=[SMOL, GRANITE])
def real(request):
    expected_answers(request.param)  # first, so that transformers' copy of the weights has gone before ours comes
    return request.param, load(request.param)


def test_greedy_output_equals_transformers_alone_and_in_a_batch(real):
    name, loaded = real
    prompts, expected = expected_answers(name)
    requests = [Request(str(number), each, TOKENS) for number, each in enumerate(prompts)]
    assert [answers(make_engine(loaded), request)[0] for request in requests] == expected
    assert answers(make_engine(loaded, max_num_batched_tokens=50), *requests) == expected
    assert "France" in QUESTIONS[0] and "Paris" in AutoTokenizer.from_pretrained(name).decode(expected[0])


def test_logits_have_the_same_bits_in_any_batch_and_under_any_chunking(real):
    name, loaded = real
    first, second = (each[:30] for each in expected_answers(name)[0][:2])
    whole = logits_in_steps(loaded, [first], [(30,)])
    pieces = logits_in_steps(loaded, [first, second[::-1]], [(1, 9), (11, 1), (1, 0), (16, 19), (1, 1)])
    assert torch.equal(pieces[:30], whole)


@pytest.mark.parametrize("name", ["llama", "granite"])
@torch.no_grad()
def test_the_reference_that_saves_memory_equals_a_float32_copy(tiny, name):
    tokens, model = torch.tensor([prompt(20)]), as_stored(tiny(name))
    with Widened():
        logits = model(tokens).logits
    assert model.dtype == torch.bfloat16
    torch.testing.assert_close(logits, reference(tiny(name))(tokens).logits, atol=2e-5, rtol=0)
