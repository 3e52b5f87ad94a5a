"""Logprobs in the three shapes that clients read them in."""

import re
from collections.abc import Callable, Container, Iterator
from itertools import accumulate, takewhile
from typing import Any

from polystage.engine.request import MAX_LOGPROBS, Logprob

_SPACES = re.compile(rb"\s{0,256}")
_MOST_UNMATCHED = 256  # bytes


def _top_logprobs(entry: Logprob, most: int = MAX_LOGPROBS) -> list[tuple[int, float]]:
    return list(zip(map(int, entry[2::2]), entry[3::2], strict=True))[:most]


def _characters(data: bytes) -> int:
    """Those that begin in it."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _starts(pieces: list[bytes], text: bytes) -> Iterator[int]:
    """Where each token is in the text that they came from. A tokenizer may add spaces, drop them, or normalise."""
    at = unmatched = 0
    for piece in pieces:
        start = at
        if not text.startswith(piece, at):
            piece = piece.strip()
            spaces = len(_SPACES.match(text, at)[0])  # type: ignore[index]
            start = text.find(piece, at, at + spaces + unmatched + len(piece))
        if start < 0:
            yield at
            unmatched = min(unmatched + spaces + 4 * len(piece), _MOST_UNMATCHED)
        else:
            yield start
            at, unmatched = start + len(piece), 0 if piece else unmatched


class Logprobs:
    def __init__(self, spell: Callable[[int], bytes], as_ids: bool) -> None:
        self._spell, self._as_ids = spell, as_ids

    def of_chat(self, tokens: list[int], logprobs: list[Logprob]) -> dict[str, Any]:
        def item(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._spell(token))}

        content = [
            item(token, entry[0]) | {"top_logprobs": [item(*each) for each in _top_logprobs(entry)]}
            for token, entry in zip(tokens, logprobs, strict=True)
        ]
        return {"content": content}

    def echo_offsets(self, prompt: list[int], echo: str) -> list[int]:
        """Where each of a prompt's tokens begins in its text. A BOS that the tokenizer added takes no room."""
        pieces, text = list(map(self._spell, prompt)), echo.encode()
        repeats = len(list(takewhile(prompt[0].__eq__, prompt)))
        if repeats > 1 and not text.lstrip().startswith(pieces[0].strip() * repeats) and b" " not in pieces[0]:
            pieces[0] = b""  # the text begins with a BOS of its own
        starts = list(_starts(pieces, text))
        return list(accumulate(_characters(text[slice(*span)]) for span in zip([0, *starts], starts, strict=False)))

    def answer_offsets(self, tokens: list[int], offset: int, skipped: Container[int]) -> list[int]:
        """Where each begins if the first does at ``offset``, and then where whatever comes next does."""
        lengths = (0 if token in skipped else _characters(self._spell(token)) for token in tokens)
        return list(accumulate(lengths, initial=offset))

    def of_completion(
        self, tokens: list[int], logprobs: list[Logprob], most: int, offsets: list[int]
    ) -> dict[str, Any]:
        """A prompt's first token has an empty entry."""
        tops = list[dict[str, float] | None]()
        for token, entry in zip(tokens, logprobs, strict=True):
            tops.append({} if entry else None)
            for each, logprob in [*_top_logprobs(entry, most), (token, entry[0])] if entry else ():
                tops[-1].setdefault(self._name(each), logprob)  # type: ignore[union-attr]
        own = [entry[0] if entry else None for entry in logprobs]
        names = list(map(self._name, tokens))
        return {"tokens": names, "token_logprobs": own, "top_logprobs": tops, "text_offset": offsets}

    def of_prompt(self, tokens: list[int], logprobs: list[Logprob], most: int) -> list[dict[int, Any] | None]:
        def item(token: int, logprob: float, rank: float) -> tuple[int, dict[str, Any]]:
            return token, {"logprob": logprob, "rank": int(rank), "decoded_token": self._name(token)}

        def at(token: int, entry: Logprob) -> dict[int, Any]:
            others = (item(*each, rank) for rank, each in enumerate(_top_logprobs(entry, most), 1) if each[0] != token)
            return dict([item(token, *entry[:2]), *others])

        return [None, *map(at, tokens[1:], logprobs)]

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self._spell(token).decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spell(token))
