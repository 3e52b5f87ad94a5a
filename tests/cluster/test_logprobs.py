"""``text_offset`` points into the text that is sent."""

from types import SimpleNamespace

import pytest

from polystage.cluster.protocols.openai.generate_schema import CompletionRequest
from polystage.cluster.protocols.openai.logprobs import Logprobs
from polystage.cluster.protocols.openai.replies import Reply
from polystage.cluster.tasks.generate.output_processor import Delta
from tests.support.vocabularies import read_text, write_tokenizer


@pytest.fixture(scope="module", params=["bytes", "metaspace", "prepend"])
def text(request, tmp_path_factory):
    return read_text(write_tokenizer(tmp_path_factory.mktemp("tokenizer") / "a", request.param))


@pytest.mark.parametrize("prompt", ["the quick fox", "<s>the fox", "<s><s>a<|im_end|>", "aa  b\n", "<b"])
def test_a_prompts_offsets_are_the_tokenizers_own(text, prompt):
    theirs = text.tokenizer(prompt, return_offsets_mapping=True)
    offsets = Logprobs(text.spell, False).echo_offsets(theirs["input_ids"], prompt)
    assert offsets == [start for start, _ in theirs["offset_mapping"]]


def test_they_recover_after_a_character_that_was_normalised(tmp_path):
    text, prompt = read_text(write_tokenizer(tmp_path / "a", "bytes")), "cafe\u0301 is 1"
    assert Logprobs(text.spell, False).echo_offsets(text.encode(prompt), prompt)[-1] == len(prompt) - 1


@pytest.mark.parametrize("as_ids", [False, True])
def test_the_answer_begins_where_the_echo_ends(text, as_ids):
    prompt, answer = text.encode("the fox"), [text.tokenizer.convert_tokens_to_ids(each) for each in "!?"]
    echo = text.decode(prompt) if as_ids else "the fox"
    choice = SimpleNamespace(echo=echo, request=SimpleNamespace(prompt=prompt), detokenizer=SimpleNamespace(skipped=()))
    generation = SimpleNamespace(spell=text.spell, id="a", created=0, choices=[choice])
    reply = Reply(CompletionRequest(prompt="a", echo=True, logprobs=0), generation, "tiny")
    logprobs = [[0.0, 1]] * (len(prompt) - 1)
    first = reply._choice(Delta("!", tokens=answer[:1], logprobs=logprobs[:1], prompt_logprobs=logprobs))
    second = reply._choice(Delta("?", tokens=answer[1:], logprobs=logprobs[:1]))
    offsets = first["logprobs"]["text_offset"] + second["logprobs"]["text_offset"]
    assert offsets[:2] == [0, 3 * as_ids] and offsets[-2:] == [len(echo), len(echo) + 1]


def test_a_special_token_that_is_left_out_of_the_text_takes_no_room(text):
    tokens = text.tokenizer.convert_tokens_to_ids(["!", "<|im_end|>", "?"])
    offsets = Logprobs(text.spell, False).answer_offsets
    assert offsets(tokens, 0, text.special_tokens) == [0, 1, 1, 2] and offsets(tokens, 0, ()) == [0, 1, 11, 12]
