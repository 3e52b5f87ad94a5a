"""One choice of an accepted request, as it arrives: tokens in, text out, until something stops it."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.client.stage_client import StageClient
from polystage.cluster.core.errors import Unavailable
from polystage.cluster.tasks.generate.detokenizer import Detokenizer
from polystage.cluster.tasks.generate.encoder_cache import EncoderCache, MultimodalItem
from polystage.cluster.tasks.generate.output_parser import OutputParser, Said
from polystage.engine.request import Logprob, Request

_MOST_LOSSES = 4


@dataclass
class Delta(Said):
    index: int = 0  # of its choice
    tokens: list[int] = field(default_factory=list)
    scores: list[Logprob] = field(default_factory=list)
    prompt_scores: list[Logprob] = field(default_factory=list)  # on the first piece
    finish: str | None = None  # on the last piece: "stop", "length" or "tool_calls"
    stop_reason: str | int | None = None  # the user's stop string or token, if one ended it

    @property
    def says(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.scores or self.finish)

    def extend(self, later: "Delta") -> None:
        self.add(later)
        self.tokens += later.tokens
        self.scores += later.scores
        self.prompt_scores += later.prompt_scores
        self.finish, self.stop_reason = later.finish, later.stop_reason


@dataclass
class OutputProcessor:
    """One choice."""

    index: int
    stage_client: StageClient
    request: Request
    detokenizer: Detokenizer
    reader: OutputParser
    end_tokens: list[int]  # the model's own
    runs: list[MultimodalItem]
    encodings: EncoderCache | None
    echo: str = ""  # what its text is to begin with
    wanted: bool = True  # false if it runs only for its prompt's scores
    completion_tokens: int = 0
    cached_tokens: int = 0

    async def pieces(self) -> AsyncGenerator[Delta, None]:
        """Work starts with the first read, and stops when the generator is closed."""
        for _ in range(_MOST_LOSSES):
            async with contextlib.AsyncExitStack() as stack:
                if self.encodings and self.runs:
                    embeddings = self.encodings.of(self.request.group, self.runs)
                    self.request.embeddings = await stack.enter_async_context(embeddings)
                entry = stack.enter_context(self.stage_client.submit(TokenEntry(self.request)))
                before = self.completion_tokens
                while True:
                    tokens = await entry.after(done := self.completion_tokens)
                    if entry.finish in ("error", "lost") and not tokens:
                        break
                    piece = self._piece(tokens, entry.finish if entry.finish in ("stop", "length") else None)
                    piece.scores = entry.scores[done - before :][: len(piece.tokens)]
                    piece.prompt_scores = entry.prompt_scores if tokens and not done else []
                    self.completion_tokens += len(piece.tokens)
                    self.cached_tokens = entry.cached or self.cached_tokens
                    entry.verdict = piece.finish and piece.finish.replace("tool_calls", "stop")
                    yield piece
                    if piece.finish:
                        return
                if entry.error or not self.encodings:
                    break
                self.encodings.forget()
        raise entry.error or Unavailable("The request's data does not reach the model. Check the nodes.")

    def _piece(self, tokens: list[int], finish: str | None) -> Delta:
        if not self.wanted:
            return Delta(index=self.index, finish=finish and "length")
        piece, reader = Delta(index=self.index, finish=finish), self.reader
        early = self.request.sampling.min_tokens - self.completion_tokens
        for token in tokens:
            piece.tokens.append(token)
            if token in self.request.stop_tokens:
                piece.stop_reason = None if token in self.end_tokens else token
                break
            piece.add(reader.add(self.detokenizer.add(token), last=False, may_stop=len(piece.tokens) > early))
            if reader.finished:
                piece.finish = "stop"
                break
        if piece.finish:
            piece.add(reader.add(self.detokenizer.flush(), last=True))
        if reader.stop_string:
            piece.finish, piece.stop_reason = "stop", reader.stop_string
        if piece.finish == "stop" and reader.calls:
            piece.finish = "tool_calls"
        return piece
