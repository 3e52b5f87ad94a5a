"""Half an emoji is replaced wherever it is, and a field that would change the answer is used or refused."""

import json

import pytest
from pydantic import ValidationError

from polystage.cluster.core.errors import RequestError
from polystage.cluster.protocols.openai.generate_schema import ChatRequest, CompletionRequest, TokenizeRequest
from polystage.cluster.protocols.openai.speech import SpeechRequest
from polystage.cluster.protocols.openai.video import VideoRequest

ASK = {"messages": [{"role": "user", "content": "q"}]}


def bodies(text):
    data = {text: [text]}
    calls = [{"id": text, "function": {"name": text, "arguments": each}} for each in (data, json.dumps(data), text)]
    calls.append({"function": {"name": "f", "arguments": json.dumps(data, ensure_ascii=False)}})
    messages = [
        {"role": "user", "content": [text, {"text": text}], "name": text, text: data},
        {"role": "assistant", "reasoning": text, "tool_calls": calls},
        {"role": "tool", "tool_call_id": text, "content": text},
    ]
    tools = [{"function": {"name": "f", "description": text, "parameters": data}}]
    chat = {"messages": messages, "tools": tools, "documents": [data], "chat_template_kwargs": data, "stop": text}
    return [
        ChatRequest.model_validate(chat | {"guided_json": json.dumps(data, ensure_ascii=False), "cache_salt": text}),
        CompletionRequest.model_validate({"prompt": [text], "guided_choice": [text]}),
        TokenizeRequest.model_validate({"prompt": text}),
        SpeechRequest.model_validate({"input": text, "ref_text": text}),
        VideoRequest.model_validate({"prompt": text, "negative_prompt": text}),
    ]


def test_half_an_emoji_is_replaced_in_every_text():
    for half, whole in zip(bodies("\ude00😀 sunny \ud83d"), bodies("\ufffd😀 sunny \ufffd"), strict=True):
        for name in type(half).model_fields:
            assert getattr(half, name) == getattr(whole, name)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"verbosity": "low"}, "verbosity"),
        ({"repetition_detection": {"max_pattern_size": 3}}, "repetition_detection"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking"),
        ({"thinking": True, "enable_thinking": False}, "thinking"),
        ({"reasoning": {"max_tokens": 9}}, "reasoning"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    ],
)
def test_fields_that_would_change_the_answer_are_refused_by_name(fields, param):
    with pytest.raises(RequestError, match="would change the result") as refusal:
        ChatRequest.model_validate(ASK | fields).refuse_unimplemented()
    assert refusal.value.param == param


def test_other_spellings_are_used_and_neutral_values_pass():
    fields = {"thinking": {"type": "disabled"}, "reasoning": {"effort": "low"}, "verbosity": "medium", "user": "a"}
    (body := ChatRequest.model_validate(ASK | fields)).refuse_unimplemented()
    assert (body.enable_thinking, body.reasoning_effort) == (False, "low")
    assert SpeechRequest(input="a", top_k=None, extra_params={"top_k": 3}).sampling == {"top_k": 3}


def test_a_guided_field_is_not_lost_beside_structured_outputs():
    with pytest.raises(ValidationError, match="exactly one"):
        ChatRequest.model_validate(ASK | {"guided_regex": "a", "structured_outputs": {"choice": ["b"]}})
