"""Which requests are kept off the threads of short ones."""

import pytest

from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate.input_processor import _LONG, _size

ASKED = {"role": "user", "content": "Hello"}


def holding(text):
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": {"description": text}}}}}
    call = {"function": {"name": "f", "arguments": {"a": text}}}
    return {
        "content": {"messages": [{"role": "user", "content": text}]},
        "reasoning": {"messages": [{"role": "assistant", "reasoning": text}, ASKED]},
        "arguments": {"messages": [{"role": "assistant", "tool_calls": [call]}, ASKED]},
        "tools": {"tools": [tool]},
        "documents": {"documents": [{"text": text}]},
        "choices": {"structured_outputs": {"choice": list(text)}},
    }


@pytest.mark.parametrize("where", holding(""))
def test_a_request_is_long_wherever_its_text_is(where):
    short, long = (ChatRequest.model_validate({"messages": [ASKED]} | holding(x)[where]) for x in ("x", "x" * _LONG))
    assert _size(short.to_input()) < 1000 and _size(long.to_input()) >= _LONG
