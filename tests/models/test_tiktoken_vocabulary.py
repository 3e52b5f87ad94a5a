"""Kimi's vocabulary, against the tiktoken package."""

import base64
import collections
import itertools
import json
import random

import pytest
import tiktoken

from polystage.models.checkpoint.source import Source
from polystage.models.text import Text
from polystage.platforms.errors import PolystageError
from tests.support.calls import allows, grammar_for

_CAPITAL, _SMALL = (rf"[{each}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for each in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        *(rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}{a}{_SMALL}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")),
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)
PIECES = [*"aabeAB  \n\r\t.,'/1234é中文あ\u0301😀\u3000", "'s", "'LL", "the", "ab", "  "]
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_call_begin|>", 255: "[PAD]"}


def sample(rng, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.randint(1, 40)))


@pytest.fixture(scope="module")
def ranks():
    """Tokens that cross the pattern's cuts are among them, so that a wrong cut would show."""
    rng, tokens = random.Random(0), [bytes([each]) for each in range(256)]
    words = [[bytes([each]) for each in sample(rng).encode()] for _ in range(60)]
    for _ in range(300):
        ((pair, _),) = collections.Counter(p for word in words for p in itertools.pairwise(word)).most_common(1)
        tokens.append(b"".join(pair))
        for word in words:
            for at in range(len(word) - 2, -1, -1):
                if tuple(word[at : at + 2]) == pair:
                    word[at : at + 2] = [tokens[-1]]
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


def write(folder, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + at: {"content": name, "special": "tool" not in name} for at, name in NAMED.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["absent.TikTokenTokenizer", None]}}
    config |= {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    return Source.open(str(folder))


def test_texts_get_tiktokens_tokens_and_typed_control_tokens_stay_text(tmp_path, ranks):
    text, rng = Text(write(tmp_path, ranks)), random.Random(1)
    special = {NAMED.get(at, f"<|reserved_token_{len(ranks) + at}|>"): len(ranks) + at for at in range(256)}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    for _ in range(500):
        said = sample(rng, [*PIECES, *NAMED.values(), f"<|reserved_token_{len(ranks) + 3}|>"])
        assert (tokens := text.encode(said)) == theirs.encode(said, allowed_special="all"), said
        assert text.decode(tokens) == said and b"".join(map(text.spell, tokens)) == said.encode()
        assert text.encode_escaped(text.controls.escape(said)) == theirs.encode_ordinary(said)
    assert text.end_tokens == [special["[EOS]"]] and special["<|tool_call_begin|>"] not in text.special_tokens
    assert text.render([{"role": "user", "content": "a"}], {}) == "a<|im_end|>"


def test_a_format_can_be_enforced_on_it(tmp_path, ranks):
    text = Text(write(tmp_path, ranks))
    grammar = grammar_for(text, guided_choice=["the 中文 1234", "AB's"])
    assert allows(text, grammar, "the 中文 1234") and not allows(text, grammar, "the ab")


def test_a_vocabulary_that_was_cut_short_is_refused(tmp_path, ranks):
    source, file = write(tmp_path, ranks), tmp_path / "tiktoken.model"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:300]))
    with pytest.raises(PolystageError, match=r"has 300 tokens, but the added .* Download it again"):
        Text(source)
