"""An accepted request, and its answer as it arrives: tokens in, text out, until something stops it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from polystage.cluster.api.errors import ApiError
from polystage.cluster.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.encodings import Encodings, Run
from polystage.cluster.journal import TokenEntry
from polystage.cluster.station import Station
from polystage.engine.request import Request

_KEEP_ALIVE = 2.0  # seconds
_MOST_LOSSES = 4


@dataclass
class Piece:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None  # on the last piece: "stop" or "length"
    stop_reason: str | int | None = None  # the user's stop string or token, if one ended it


@dataclass
class Answer:
    station: Station
    request: Request
    detokenizer: Detokenizer
    stops: StopMatcher
    end_tokens: list[int]  # the model's own
    runs: list[Run]
    encodings: Encodings | None
    created: int = field(default_factory=lambda: int(time.time()))
    completion_tokens: int = 0
    cached_tokens: int = 0

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        """Work starts with the first read, and stops when the generator is closed. A wait gives empty pieces."""
        for _ in range(_MOST_LOSSES):
            async with contextlib.AsyncExitStack() as stack:
                if self.encodings and self.runs:
                    encoding = asyncio.ensure_future(stack.enter_async_context(self.encodings.of(self.runs)))
                    stack.callback(encoding.cancel)
                    while not (await asyncio.wait([encoding], timeout=_KEEP_ALIVE))[0]:
                        yield Piece()
                    self.request.embeddings = encoding.result()
                entry = stack.enter_context(self.station.submit(TokenEntry(self.request)))
                while True:
                    tokens = await entry.after(self.completion_tokens, _KEEP_ALIVE)
                    if entry.finish in ("error", "lost") and not tokens:
                        break
                    piece = self._piece(tokens, entry.finish if entry.finish in ("stop", "length") else None)
                    self.completion_tokens += len(piece.tokens)
                    self.cached_tokens = entry.cached or self.cached_tokens
                    yield piece
                    if piece.finish:
                        return
                if entry.error or not self.encodings:
                    break
                self.encodings.forget()
        raise entry.error or ApiError("The pictures' vectors do not reach the decoder. Check the nodes.", status=503)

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
