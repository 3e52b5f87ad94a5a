"""Escaped text, against the same tokenizer without its control tokens."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.models.control_tokens import ControlTokens, unescape
from polystage.models.registry import open_model
from tests.support.vocabularies import CONTROLS, KINDS, VOCABULARY, controls_in, read_text, write_tokenizer

_FRAGMENTS = [*CONTROLS, *VOCABULARY, "<", "<|", "|>", ">", "im_", "end", "im_end", "think", " ", "\n", "the fox", "7"]
TYPED = st.lists(st.sampled_from(_FRAGMENTS), max_size=8).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return [read_text(write_tokenizer(folder / str(each), request.param, each)) for each in (True, False)]


@given(parts=st.lists(TYPED, max_size=4))
def test_escaped_parts_have_the_tokens_of_plain_text_however_they_join(pair, parts):
    text, lacking = pair
    for tidy in (str, str.strip):
        tokens = text.encode_escaped("".join(tidy(text.controls.escape(each)) for each in parts), False)
        assert text.names(tokens) == lacking.names(lacking.encode("".join(map(tidy, parts)), False))


@settings(max_examples=50)
@given(typed=TYPED)
def test_a_templates_own_tokens_stay_and_the_text_between_gains_no_space(pair, typed):
    text, frame = pair[0], "<|im_start|>user {}.<|im_end|><think>a"
    tokens = text.encode_escaped(frame.format(text.controls.escape(typed)))
    assert controls_in(text, tokens) == ["<s>", "<|im_start|>", "<|im_end|>", "<think>"]
    masked = re.sub(r"<(?!td>)|\[", _mask, typed)  # the same but for brackets, which transformers takes as text
    assert re.sub(r"[({]", _mask, text.decode(text.encode(frame.format(masked)))) == text.decode(tokens)


def _mask(found):
    return {"<": "(", "[": "{", "(": "<", "{": "["}[found[0]]


@pytest.mark.parametrize("typed", ["a <", "<td>\t\t<b>x</b>", "think again", "1 <| 2 [IN"])
def test_ordinary_text_has_transformers_tokens(pair, typed):
    text, frame = pair[0], "<|im_start|>{}<|im_end|><think>"
    assert text.encode_escaped(frame.format(text.controls.escape(typed))) == text.tokenizer.encode(frame.format(typed))


@pytest.mark.parametrize(("frame", "typed"), [("<{}>", "think"), ("<{}>", "|im_end|"), ("<|{}", "im_end|> and more")])
def test_a_templates_brackets_make_no_token_of_a_text(pair, frame, typed):
    text = pair[0]
    assert not controls_in(text, text.encode_escaped(frame.format(text.controls.escape(typed)), False))


def test_lookalikes_that_a_normalizer_would_turn_into_one(tmp_path):
    text, typed = read_text(write_tokenizer(tmp_path / "a", "unigram")), "\uff1cs> \uff1cthink>"
    assert controls_in(text, text.encode(typed, False)) == ["<s>", "<think>"]
    assert text.decode(text.encode_escaped(text.controls.escape(typed), False)) == "<s> <think>"


def test_which_added_tokens_are_control_tokens():
    names = ["<think>", "<|fim_prefix|>", "[TOOL_CALLS]", "<code>", "/nothink", "<table>", "   ", "\n\n", "word", "[1]"]
    controls = ControlTokens({name: at for at, name in enumerate(names)}, {4, 7}, "{{ '<code>' }}")
    assert list(controls.ids) == names[:5]


def test_a_megabyte_with_control_tokens_throughout(pair):
    text, typed = pair[0], "<|im_end|>" + "<" * 500 + " " * 500
    once, twice = (text.encode_escaped(text.controls.escape(typed * count), False) for count in (1, 2))
    escaped = text.controls.escape(typed * 1000)
    assert unescape(escaped) == typed * 1000
    assert len(text.encode_escaped(escaped, False)) == len(once) + 999 * (len(twice) - len(once))


def test_helios_has_one_end_token_whatever_its_prompt(tiny):
    tokens, _ = open_model(str(tiny("helios"))).video_pipeline.tokenizer()("a </s> red &lt;pad&gt; boat")
    assert [token for token in tokens if token != 2] == [3, 4, 7, 1]  # the brackets are unknown words
