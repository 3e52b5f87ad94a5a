"""SmolLM2-135M drafts for SmolLM2-360M."""

from transformers import AutoTokenizer

from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Request, SamplingParams
from polystage.engine.token_engine import TokenEngine
from tests.support.engines import answers, small_limits
from tests.support.speculation import FORCED, build, open_drafted
from tests.support.tiny import SMOL

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_most_drafts_are_accepted_and_no_answer_changes():
    stage, tokenizer = open_drafted(TARGET, "auto", SMOL), AutoTokenizer.from_pretrained(TARGET)
    stage.check()
    stage.fetch()
    runner = ModelRunner(*build(stage), small_limits(**FORCED))
    text = tokenizer.encode("def add(a, b):\n    return a + b\n\n\ndef subtract(")
    requests = [Request(str(n), text, 14, SamplingParams(temperature=0.5 * n)) for n in range(2)]
    drafting, plain = (TokenEngine(runner, small_limits(**each)) for each in (FORCED, {}))
    found = answers(drafting, *requests)
    assert found == answers(plain, *requests) and "return a - b" in tokenizer.decode(found[0])
    assert plain.scheduler.num_draft_tokens == 0 < drafting.scheduler.num_draft_tokens
    assert 2 * drafting.scheduler.num_accepted_tokens > drafting.scheduler.num_draft_tokens
