"""Kimi's tokenizer, from its tiktoken ranks and tokenizer_config.json, without the code that it ships."""

import base64
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from polystage.models.byte_level import spelled
from polystage.models.checkpoint.source import Source

_RESERVED = 256  # ids after the ranks, of which the config names some
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# No file but the code has this, so it is known by the name of the code's class.
_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CLASS = "TikTokenTokenizer"


def load(source: Source) -> Any:
    config = source.json("tokenizer_config.json") or {}
    lines = map(bytes.split, filter(None, (source.folder / "tiktoken.model").read_bytes().splitlines()))
    ranks = {spelled(base64.b64decode(token, validate=True)): int(rank) for token, rank in lines}
    if sorted(ranks.values()) != list(range(len(ranks))) or not all(spelled(bytes([b])) in ranks for b in range(256)):
        raise ValueError("tiktoken.model lacks some of its tokens")
    core = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()

    named = {int(token): each for token, each in config.get("added_tokens_decoder", {}).items()}
    if named and min(named) != len(ranks):
        raise ValueError(f"tiktoken.model has {len(ranks)} tokens, but the added tokens begin at {min(named)}")
    ids = range(len(ranks), max([len(ranks) + _RESERVED - 1, *named]) + 1)
    added = (named.get(token, {"content": f"<|reserved_token_{token}|>", "special": True}) for token in ids)
    core.add_tokens([AddedToken(each["content"], special=each["special"], normalized=False) for each in added])

    roles = {role: config[role] for role in ("bos_token", "eos_token", "unk_token", "pad_token") if config.get(role)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, **roles)
    file = source.folder / "chat_template.jinja"
    tokenizer.chat_template = file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template")
    return tokenizer


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins whichever neighbours make the token of lowest rank, so each way to cut a token is a merge."""
    return [
        (token[:at], token[at:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    ]
