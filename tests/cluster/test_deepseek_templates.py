"""The prompts of DeepSeek V3.2 and V4, whose checkpoints have no chat template."""

# ruff: noqa: RUF001
import json

import pytest

from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate.chat_template import ChatRenderer
from polystage.models.checkpoint.source import Source
from polystage.models.deepseek_templates import TEMPLATES
from polystage.models.text import Text
from tests.support.calls import exchange, marks_in, text_with

SYSTEM, ASK, AGAIN = ({"role": role, "content": said} for role, said in [("system", "s"), ("user", "a"), ("user", "b")])
ANSWER = {"role": "assistant", "content": "c", "reasoning_content": "r"}
CALLED = exchange([("f", {}), ("g", {"items": [1, "é"], "k": 'x"\n'})], content="t", reasoning_content="r")
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "é", "parameters": {"type": "object"}}} for n in "fg"
]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    def text(name):
        text_with(folder := tmp_path_factory.mktemp(name), marks_in(TEMPLATES[name]), special=False)
        (folder / "config.json").write_text(json.dumps({"model_type": name}))
        return Text(Source.open(str(folder)))

    return {name: text(name) for name in TEMPLATES}


def render(text, *messages, **fields):
    return ChatRenderer(text).render(ChatRequest(messages=list(messages), **fields))


@pytest.mark.parametrize(
    "messages",
    [[ASK], [SYSTEM, ASK, ANSWER, SYSTEM, AGAIN, ASK], [SYSTEM, ASK, *CALLED], [ASK, *CALLED, AGAIN, ANSWER, ASK]],
)
def test_v4_gets_what_deepseeks_own_encoder_gives(texts, messages):
    recipe = pytest.importorskip("deepseek_recipe", reason="DeepSeek's encoder is not installed")
    efforts = [{"reasoning_effort": each} for each in ("none", "minimal", "low", "medium", "high", "max")]
    for fields in ({}, *efforts, {"thinking": {"type": "disabled"}}):
        for body in (fields, fields | {"tools": TOOLS}):
            asked = recipe.ChatCompletionRequest({"model": "DeepSeek-V4-Pro", "messages": messages, **body})
            conversation = asked.convert(recipe.ConversionOptions()).conversation
            theirs = recipe.DeepseekV4Encoding().render_conversation(conversation).prompt
            assert render(texts["deepseek_v4"], *messages, **body) == theirs, body


def test_v32_keeps_its_reasoning_until_the_user_speaks_again(texts):
    text, start = texts["deepseek_v32"], "<｜begin▁of▁sentence｜>s<｜User｜>a<｜Assistant｜>"
    called = (
        't\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n'
        '<｜DSML｜parameter name="items" string="false">[1, "é"]</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="k" string="true">x"\n</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n<result>of f</result>\n"
        "<result>of g</result>\n</function_results>\n\n"
    )
    assert render(text, SYSTEM, ASK) == f"{start}</think>"
    assert render(text, SYSTEM, ASK, *CALLED, enable_thinking=True) == f"{start}<think>r</think>{called}<think>"
    assert render(text, SYSTEM, ASK, *CALLED, ANSWER, AGAIN, reasoning_effort="high") == (
        f"{start}</think>{called}</think>c<｜end▁of▁sentence｜><｜User｜>b<｜Assistant｜><think>"
    )
    assert render(text, SYSTEM, ASK, ANSWER, continue_final_message=True) == f"{start}</think>c"
    listed = "".join(json.dumps(each["function"], ensure_ascii=False) + "\n" for each in TOOLS)
    assert f"<functions>\n{listed}</functions>\n<｜User｜>" in render(text, ASK, tools=TOOLS)


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_user_or_a_tool_says_stays_text(texts, name):
    def tokens(said):
        call, result = exchange([("f", {said: said})])
        messages = [SYSTEM | {"content": said}, ASK | {"content": said}, call, result | {"content": said}]
        return text.encode_escaped(render(text, *messages, tools=TOOLS))

    text = texts[name]
    plain, typed = tokens("words"), tokens(said := "".join(text.added))
    assert "｜DSML｜" in said and text.decode(typed) == text.decode(plain).replace("words", said)
    assert [each for each in typed if each > 255] == [each for each in plain if each > 255]
