"""Latent, windowed and recurrent caches, and DeepStack's features, through real Ray and HTTP and a killed rank."""

import pytest
import yaml

from tests.support.engines import prompt
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import Served
from tests.support.streams import Stream
from tests.support.tiny import greedy, reference
from tests.support.tiny_vision import chat, picture, reference_answer, reference_inputs

pytestmark = pytest.mark.drill
TEXT = ["deepseek-v3.2", "gpt-oss"]
SEEING = "qwen3-vl"
HYBRID = "qwen3-next"


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def served(tiny, faults):
    models = [{"model": str(tiny(name)), "served_model_name": name} for name in (*TEXT, SEEING, HYBRID)]
    (faults / "models.yaml").write_text(yaml.safe_dump({"version": 1, "models": models}))
    flags = "--no-warm-spares", "--threads-per-rank", 1, "--hang-timeout", 300, "--max-model-len", 256
    with Served(faults / "models.yaml", *flags, env=with_faults(faults)) as server:
        yield server.ready()


@pytest.mark.parametrize("name", [*TEXT, HYBRID])
def test_an_answer_outlives_its_rank_and_its_prompt_is_then_cached(served, tiny, faults, name):
    expected = greedy(reference(tiny(name)), prompt(70), 20)
    gate = order(faults, gate=80)
    stream = Stream(served, model=name, prompt=prompt(70), max_tokens=20, temperature=0)
    held_at_gate(faults, gate).kill()
    assert stream.result()[0] == expected
    again = served.client.completions.create(model=name, prompt=prompt(70), max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens == 64


def test_deepstacks_features_cross_from_the_encoder(served, tiny):
    parts = "Is", picture(150, 90), "red?"
    _, expected = reference_answer(tiny(SEEING), reference_inputs(tiny(SEEING), *parts), 10)
    assert Stream(served, model=SEEING, messages=chat(*parts), max_tokens=10, temperature=0).result()[0] == expected
