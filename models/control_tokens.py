"""Escaping user text, so that the tokenizer does not read special tokens in it.

``ControlTokens.escape`` puts a guard, a number that nobody can guess, inside whatever could become one. Being digits, a
guard comes through any template unchanged. The encoders here find no token across it, and then drop it before they cut
the text into words. So the text gets the tokens that it would have from a tokenizer without those control tokens.
"""

import copy
import itertools
import re
import secrets
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

Encoder = Callable[[str, bool], list[int]]  # from escaped text, and whether to add special tokens

_GUARD = str(10**19 + secrets.randbelow(9 * 10**19))
_BRACKETED = re.compile(r"<\S*[A-Za-z]\S*>|\[\S*[A-Za-z]\S*\]|\uff5c[A-Za-z]+\uff5c")  # the last is DeepSeek's
# Gemma has these among its added tokens, as words of the web pages that it has read.
_HTML = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|head|hr|html|i|iframe|img|li|ol|p|pre|s|span|strong"
    r"|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_FIRST_WORD = re.compile(r"\s*[^\w\s]*(\w+)")


def unescape(text: str) -> str:
    return text.replace(_GUARD, "")


class ControlTokens:
    """A tokenizer's special tokens, and its other added tokens that are markup, such as ``<think>``."""

    def __init__(self, added: dict[str, int], special: Collection[int], template: str = "") -> None:
        def controls(name: str) -> bool:
            markup = _BRACKETED.fullmatch(name) and (name in template or not _HTML.fullmatch(name))
            return len(name.strip()) > 1 and bool(added[name] in special or markup)

        self.ids = {name: token for name, token in added.items() if controls(name)}
        self.names = {token: name for name, token in self.ids.items()}
        self._first_words = {word[1] for name in self.ids if (word := _FIRST_WORD.match(name)) and word.start(1)}
        # A template compares with these, or looks them up, so they must reach it as they are.
        self._keywords = set(re.findall(r"""['".](\w+)""", template))

    def escape(self, text: str, kept: re.Pattern[str] | None = None) -> str:
        """``kept``, whose only group is all of it, matches the control tokens that this text may have."""
        pieces = kept.split(text) if kept else [text]
        pieces[::2] = map(self._escape, pieces[::2])
        return "".join(pieces)

    def find(self, text: str) -> list[str]:
        return self._whole.findall(text)

    def _escape(self, text: str) -> str:
        """A template may trim a text, and then put it before the rest of a token, or between a token's brackets."""
        trimmed = text.rstrip()
        escaped = self._beginning.sub(lambda found: found[0] + _GUARD, trimmed) + text[len(trimmed) :]
        if (word := _FIRST_WORD.match(escaped)) and word[1] in self._first_words and text not in self._keywords:
            return word[0] + _GUARD + escaped[word.end() :]
        return escaped

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.ids))

    @cached_property
    def _beginning(self) -> re.Pattern[str]:
        """The first character of a token, or of as much of one as the text has room for."""
        branches = (
            f"{re.escape(first)}(?={_any_of(rests, unfinished=not first.isalnum())})"
            for first, rests in _by_first_character(self.ids).items()
        )
        return re.compile("|".join(branches) or "(?!)")


def _by_first_character(names: Iterable[str]) -> dict[str, list[str]]:
    groups = itertools.groupby(sorted(names, reverse=True), lambda name: name[:1])  # a name follows its extensions
    return {first: [name[1:] for name in group] for first, group in groups}


def _any_of(names: Iterable[str], unfinished: bool = False) -> str:
    """A pattern in the form of a trie, so that matching takes no longer for thousands of names than for one."""
    groups = _by_first_character(names).items()
    branches = [first and re.escape(first) + _any_of(rests, unfinished) for first, rests in groups]
    if unfinished and "" not in branches:
        branches.append(r"\Z")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else branches[0] if branches else "(?!)"


def fast_encoder(original: Any, controls: ControlTokens) -> Encoder:
    """For a ``tokenizers.Tokenizer``, whose vocabulary it shares."""
    from tokenizers import AddedToken, Tokenizer, normalizers

    core, model = Tokenizer(original.model), original.model
    steps = [normalizers.Replace(_GUARD, ""), original.normalizer]
    core.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    core.pre_tokenizer, core.post_processor = original.pre_tokenizer, original.post_processor
    # Tokens that are not ``normalized`` are looked for first, while the guards are still there.
    core.add_tokens(
        [
            AddedToken(
                each.content,
                single_word=each.single_word,
                lstrip=each.lstrip,
                rstrip=each.rstrip,
                normalized=each.normalized and token not in controls.names,
            )
            for token, each in sorted(original.get_added_tokens_decoder().items())
        ]
    )
    unknown = getattr(model, "unk_token", None)

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        (found,) = core.encode_batch([text], add_special_tokens=add_special_tokens)  # which lets other threads run
        tokens: list[int] = []
        for at, (token, piece) in enumerate(zip(found.ids, found.tokens, strict=True)):
            # A Unigram's own vocabulary has its control tokens too, and it finds them in any text.
            span = controls.names.get(token) == piece != unknown and found.token_to_chars(at)
            if span and piece not in text[slice(*span)]:
                tokens += [each.id for character in piece for each in model.tokenize(character)]
            else:
                tokens.append(token)
        return tokens

    return encode


def python_encoder(original: Any, controls: ControlTokens) -> Encoder:
    """For a tokenizer of transformers that is not fast. It gives ``_tokenize`` the text between added tokens."""
    tokenizer, vocabulary = copy.copy(original), original.get_vocab()
    hidden = controls.ids.keys() - {original.unk_token}

    def spell(character: str) -> list[str]:
        fallback = [f"<0x{byte:02X}>" for byte in character.encode()]
        return fallback if character not in vocabulary and fallback[0] in vocabulary else [character]

    def tokenize(text: str, **settings: Any) -> list[str]:
        pieces: list[str] = []
        for piece in original._tokenize(unescape(text), **settings):  # SentencePiece finds its user-defined symbols
            pieces += itertools.chain(*map(spell, piece)) if piece in hidden else [piece]
        return pieces

    tokenizer._tokenize = tokenize
    return lambda text, special: tokenizer.encode(text, add_special_tokens=special, verbose=False)
