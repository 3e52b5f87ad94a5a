"""Drama 3's token layout. Each position is a main token and a code from every codebook; text has zero codes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from polystage.models.phases import Phase, Spans, spans_of

# Fish's reference sampler, as fields of a request's sampling.
SAMPLING = {"temperature": 1.0, "min_probability": 0.001, "repeat_window": 16}


@dataclass(frozen=True)
class TokenLayout:
    audio: range  # the main tokens of audio rows. The first code is a token's place among them
    end: int  # the token that ends speech
    sizes: tuple[int, ...]  # how many codes of each codebook are valid

    @property
    def answers(self) -> Spans:
        return spans_of(self.audio[: self.sizes[0]], self.end)

    @property
    def phases(self) -> list[Phase]:
        """For an answer that has at least one frame."""
        return [Phase.of(self.audio[: self.sizes[0]], count=1), Phase(self.answers)]

    def prompt(self, pieces: Iterable[int | Sequence[int]]) -> tuple[list[int], list[list[int]]]:
        """A request's tokens and codes, from text tokens and frames of codes."""
        tokens, codes = [], []
        for piece in pieces:
            tokens.append(piece if isinstance(piece, int) else self.audio[piece[0]])
            codes.append([0] * len(self.sizes) if isinstance(piece, int) else list(piece))
        return tokens, codes

    def frames(self, tokens: list[int], codes: list[list[int]]) -> list[list[int]]:
        """The audio among some rows of an answer."""
        return [frame for token, frame in zip(tokens, codes, strict=True) if token in self.audio]
