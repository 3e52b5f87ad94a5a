"""Holding an answer to a grammar, through llguidance. It needs no torch, so a grammar can be tried anywhere."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polystage.engine.request import Grammar, Lexicon


class Guide:
    """Where one answer stands in its grammar. That follows from the answer alone, so a replay needs nothing else."""

    def __init__(self, grammar: Grammar) -> None:
        """This can take seconds, during which other threads run."""
        from llguidance import LLMatcher, LLParserLimits

        lexicon: Lexicon = grammar.lexicon
        self._size, self._taken = lexicon.size, 0
        tokenizer = _tokenizer(lexicon.tokenizer, lexicon.size, lexicon.ends)
        self._matcher = LLMatcher(tokenizer, grammar.rules, log_level=0, limits=LLParserLimits(verbose_errors=False))

    @property
    def error(self) -> str | None:
        """Why the grammar is no good, or has become too costly to follow."""
        return " ".join(self._matcher.get_error().split())[:300] or None

    def forbidden(self, answer: list[int]) -> NDArray[np.bool_]:
        """The tokens that may not follow ``answer``, which begins with that of the call before."""
        self._matcher.consume_tokens(answer[self._taken :])
        self._taken = len(answer)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(~bits, count=self._size, bitorder="little").view(np.bool_)


@functools.lru_cache(maxsize=1)
def _tokenizer(description: bytes, size: int, ends: tuple[int, ...]) -> Any:
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(description.decode(), size, list(ends))
    except ValueError:  # it has more tokens than the model
        return LLTokenizer(description.decode(), None, list(ends))
