import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from polystage.cluster.tasks.generate.detokenizer import Detokenizer, StopMatcher
from polystage.models.checkpoint.source import Source
from polystage.models.text import Text
from tests.support.tiny import SMOL

TEXTS = st.lists(st.sampled_from([*"ab \n.é你好𓂀", "👩‍👩‍👧", " the", "  "]), max_size=20).map("".join)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def codec(request):
    """Encode, decode and one special token, for both ways that tokenizers spell bytes and spaces."""
    if request.param == "byte-level":
        text = Text(Source.open(SMOL))
        return lambda words: text.encode(words, False), text.decode, text.end_tokens[0]
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return lambda words: core.encode(words).ids, core.decode, 0


@given(TEXTS, st.integers(0, 50))
def test_pieces_are_whole_characters_and_add_up_to_the_text(codec, text, special_at):
    encode, decode, special = codec
    tokens = encode(text)
    tokens.insert(special_at, special)
    stream = Detokenizer(decode, {special})
    assert "".join(map(stream.add, tokens)) == text
    assert stream.flush() == ""


@given(TEXTS, TEXTS)
def test_a_completion_continues_its_prompt(codec, before, after):
    encode, decode, _ = codec
    prompt, tokens = encode(before), encode(after)
    stream = Detokenizer(decode, (), prompt)
    assert before + "".join(map(stream.add, tokens)) == decode(prompt + tokens)


def test_bytes_that_never_become_a_character_do_not_pile_up():
    text, longest = Text(Source.open(SMOL)), []
    tokens = [text.encode("𓂀", False)[-1]] * 101 + text.encode("𓂀a" * 30, False)
    stream = Detokenizer(lambda window: longest.append(len(window)) or text.decode(window), ())
    assert "".join(map(stream.add, tokens)) + stream.flush() == text.decode(tokens) and max(longest) < 40


def test_a_character_that_is_cut_off_is_marked_only_at_the_end(codec):
    encode, decode, _ = codec
    stream = Detokenizer(decode, ())
    assert "".join(map(stream.add, encode("a𓂀")[:-1])) == "a"
    assert set(stream.flush()) == {"\ufffd"}


@given(
    st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.booleans()
)
def test_text_ends_where_a_stop_string_is_first_completed(pieces, stops, include):
    text = expected = "".join(pieces)
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    if ends:
        longest = max(len(stop) for stop in stops if text[: ends[0]].endswith(stop))
        expected = text[: ends[0] if include else ends[0] - longest]

    matcher, sent, fed = StopMatcher(stops, include), "", ""
    for piece in pieces:
        sent, fed = sent + matcher.add(piece), fed + piece
        assert expected.startswith(sent)
        if matcher.matched:
            break
        held = fed[len(sent) :]
        assert not held or any(stop.startswith(held) for stop in stops)
    assert sent + matcher.flush() == expected
    assert bool(matcher.matched) == bool(ends)
