"""Scores in the three shapes that clients read them in."""

from collections.abc import Callable
from typing import Any

from polystage.engine.request import MOST_ALTERNATIVES, Score


def _alternatives(score: Score, most: int = MOST_ALTERNATIVES) -> list[tuple[int, float]]:
    return list(zip(map(int, score[2::2]), score[3::2], strict=True))[:most]


class Logprobs:
    def __init__(self, spell: Callable[[int], bytes], as_ids: bool) -> None:
        self._spell, self._as_ids = spell, as_ids

    def of_chat(self, tokens: list[int], scores: list[Score]) -> dict[str, Any]:
        def item(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._spell(token))}

        content = [
            item(token, score[0]) | {"top_logprobs": [item(*each) for each in _alternatives(score)]}
            for token, score in zip(tokens, scores, strict=True)
        ]
        return {"content": content}

    def of_completion(
        self, tokens: list[int], scores: list[Score], most: int, offset: int
    ) -> tuple[dict[str, Any], int]:
        """A prompt's first token has an empty score. Also returns the offset of whatever comes next."""
        offsets, tops = [], list[dict[str, float] | None]()
        for token, score in zip(tokens, scores, strict=True):
            offsets.append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in self._spell(token))  # the characters that begin in it
            tops.append({} if score else None)
            for each, logprob in [*_alternatives(score, most), (token, score[0])] if score else ():
                tops[-1].setdefault(self._name(each), logprob)  # type: ignore[union-attr]
        own = [score[0] if score else None for score in scores]
        names = list(map(self._name, tokens))
        return {"tokens": names, "token_logprobs": own, "top_logprobs": tops, "text_offset": offsets}, offset

    def of_prompt(self, tokens: list[int], scores: list[Score], most: int) -> list[dict[int, Any] | None]:
        def item(token: int, logprob: float, rank: float) -> tuple[int, dict[str, Any]]:
            return token, {"logprob": logprob, "rank": int(rank), "decoded_token": self._name(token)}

        def at(token: int, score: Score) -> dict[int, Any]:
            others = (item(*each, rank) for rank, each in enumerate(_alternatives(score, most), 1) if each[0] != token)
            return dict([item(token, *score[:2]), *others])

        return [None, *map(at, tokens[1:], scores)]

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self._spell(token).decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spell(token))
