"""An accepted request, and its answer as it arrives: tokens in, text out, until something stops it."""

import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from polystage.cluster.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.pipeline import Pipeline
from polystage.engine.request import Request

_KEEP_ALIVE = 2.0  # seconds


@dataclass
class Piece:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None  # on the last piece: "stop" or "length"
    stop_reason: str | int | None = None  # the user's stop string or token, if one ended it


@dataclass
class Answer:
    pipeline: Pipeline
    request: Request
    detokenizer: Detokenizer
    stops: StopMatcher
    end_tokens: list[int]  # the model's own
    created: int = field(default_factory=lambda: int(time.time()))
    completion_tokens: int = 0
    cached_tokens: int = 0

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        """Work starts with the first read, and stops when the generator is closed. A wait gives empty pieces."""
        with self.pipeline.submit(self.request) as entry:
            while True:
                tokens = await entry.after(self.completion_tokens, _KEEP_ALIVE)
                if entry.error and not tokens:
                    raise entry.error
                piece = self._piece(tokens, None if entry.error else entry.finish)
                self.completion_tokens += len(piece.tokens)
                self.cached_tokens = entry.cached
                yield piece
                if piece.finish:
                    return

    async def whole(self) -> Piece:
        pieces = [piece async for piece in self.pieces()]
        tokens = [token for piece in pieces for token in piece.tokens]
        return Piece("".join(piece.text for piece in pieces), tokens, pieces[-1].finish, pieces[-1].stop_reason)

    def _piece(self, tokens: list[int], finish: str | None) -> Piece:
        piece = Piece(finish=finish)
        for token in tokens:
            piece.tokens.append(token)
            if token in self.request.stop_tokens:
                piece.stop_reason = None if token in self.end_tokens else token
                break
            piece.text += self.stops.add(self.detokenizer.add(token))
            if self.stops.matched:
                break
        if finish and not self.stops.matched:
            piece.text += self.stops.add(self.detokenizer.flush()) + self.stops.flush()
        if self.stops.matched:
            piece.finish, piece.stop_reason = "stop", self.stops.matched
        return piece
